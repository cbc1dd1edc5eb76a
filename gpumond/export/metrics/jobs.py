"""Which jobs hold the GPUs, and their usage."""

from collections.abc import Iterator

from gpumond.export.family import GPU, Family, Labelled, text
from gpumond.model.snapshot import Snapshot

_JOB = "job_id", "user", "account"
_ACCOUNTS = {
    "allocated_seconds": ("gpu_allocated_seconds_total", "GPU time held here; MIG counts by size."),
    "working_seconds": ("gpu_working_seconds_total", "GPU time that read busy and did work."),
    "idle_seconds": ("gpu_idle_seconds_total", "GPU time in which no kernel of the job ran."),
    "waiting_seconds": ("gpu_waiting_seconds_total", "GPU time that read busy but was waiting."),
    "unknown_seconds": ("gpu_unknown_seconds_total", "GPU time not observed, or suspended."),
    "energy_joules": ("energy_joules_total", "Energy of the job's GPUs; a shared one is split."),
    "peak_memory_bytes": ("peak_memory_bytes", "The most memory that the job used on one GPU."),
    "cpu_seconds": ("cpu_seconds_total", "CPU time of the job on this node, user and system."),
    "cpus": ("cpus", "CPUs allocated to the job on this node."),
    "host_memory_used_bytes": ("host_memory_used_bytes", "Host memory in use, without page cache."),
    "host_memory_peak_bytes": ("host_memory_peak_bytes", "The most host memory seen in use."),
    "host_memory_limit_bytes": ("host_memory_limit_bytes", "The job's limit of host memory."),
}


def holders(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
    by_key = {gpu.card.key: (labels, gpu) for labels, gpu in gpus}
    series = []
    for job in snapshot.frame.allocation.jobs:
        for key, mig_uuid in job.holds:
            if key in by_key:
                labels, gpu = by_key[key]
                number = {one.uuid: one.gpu_instance for one in gpu.instances}.get(text(mig_uuid))
                about = job.id, job.user, job.account, job.partition, text(number), text(mig_uuid)
                series.append((*labels, *about))
    yield Family(
        "gpumond_gpu_job_info",
        "1 while the job holds the GPU, or a MIG instance of it.",
        (*GPU, *_JOB, "partition", "gpu_instance", "mig_uuid"),
        [(labels, 1) for labels in dict.fromkeys(series)],
    )
    runs, offset = snapshot.usage, snapshot.clock_offset
    yield Family(
        "gpumond_job_start_timestamp_seconds",
        "When this run of the job was first seen here. alias is an array task's name, such as 4_0.",
        ("job_id", "alias"),
        [((run.job.id, run.job.alias), round(run.start + offset)) for run in runs],
    )
    yield Family(
        "gpumond_job_end_timestamp_seconds",
        "When this run of the job ended here. It is served for two minutes.",
        ("job_id",),
        [((run.job.id,), round(run.end + offset)) for run in runs if run.end is not None],
    )


def accounts(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
    # A requeued job has several runs; only the latest is exported.
    latest = {
        (usage.job.id, usage.job.user, usage.job.account): usage.figures()
        for usage in sorted(snapshot.usage, key=lambda usage: usage.start)
    }
    for field, (name, help) in _ACCOUNTS.items():
        samples = [(job, round(n, 3)) for job, of in latest.items() if (n := of[field]) is not None]
        yield Family(f"gpumond_job_{name}", help, _JOB, samples)
