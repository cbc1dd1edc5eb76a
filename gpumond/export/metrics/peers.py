"""What the recording rules compare among the GPUs of a job that spans nodes."""

from collections.abc import Iterator

from gpumond.export.family import GPU, Family, Labelled, text
from gpumond.model.snapshot import Snapshot

_MEASURES = {
    "busy": ("busy_ratio", "Working and waiting time of a job's GPU, as a share of 2 minutes."),
    "watts": ("power_watts", "Its mean power in that time."),
    "memory": ("memory_activity_ratio", "Its mean memory activity in that time."),
    "clock": ("clock_hertz", "Its mean SM clock in that time."),
    "most_waiting": ("most_waiting_ratio", "If it may be waiting: for at most this share."),
    "floor": ("floor_watts", "If it may be waiting: what it draws when it does no work."),
    "paused": ("paused_ratio", "If it may be waiting: the share in pauses, as for checkpoints."),
    "recurring": ("recurring_pauses_ratio", "If pauses recur: their share of 10 minutes."),
    "waiting": ("waiting_ratio", "If its own signals measure it: the share in which it waited."),
}


def peers(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
    # A launcher's pid means nothing on another node.
    scheduled = {job.id for job in snapshot.frame.allocation.jobs if job.scheduled}
    found = [
        ((*labels, standing.job_id, text(gpu.card.model)), standing)
        for labels, gpu in gpus
        if (standing := snapshot.verdict.standings.get(gpu.card.key))
        and standing.job_id in scheduled
        and gpu.read_at is not None
    ]
    for field, (name, help) in _MEASURES.items():
        values = ((labels, getattr(standing, field)) for labels, standing in found)
        samples = [(labels, round(value, 3)) for labels, value in values if value is not None]
        yield Family(f"gpumond_peer_{name}", help, (*GPU, "job_id", "model"), samples)
