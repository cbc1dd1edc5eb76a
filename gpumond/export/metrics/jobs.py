"""Which jobs hold the GPUs, and their usage."""

from collections.abc import Iterable, Iterator

from gpumond.export.exposition import GPU, Family, Labelled, text
from gpumond.model.job import Hold
from gpumond.model.snapshot import Snapshot

_JOB = "job_id", "user", "account"
_MIG = "gpu_instance", "mig_uuid"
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
    allocation = snapshot.frame.allocation

    def held(holds: Iterable[tuple[Hold, tuple[str, ...]]]) -> list[tuple[tuple[str, ...], int]]:
        series = []
        for (key, mig_uuid), about in holds:
            if key in by_key:
                labels, gpu = by_key[key]
                number = {one.uuid: one.gpu_instance for one in gpu.instances}.get(text(mig_uuid))
                series.append((*labels, *about, text(number), text(mig_uuid)))
        return [(labels, 1) for labels in dict.fromkeys(series)]

    yield Family(
        "gpumond_gpu_job_info",
        "1 while the job holds the GPU, or a MIG instance of it.",
        (*GPU, *_JOB, "partition", *_MIG),
        held(
            (hold, (job.id, job.user, job.account, job.partition))
            for job in allocation.jobs
            for hold in job.holds
        ),
    )
    yield Family(
        "gpumond_gpu_pod_info",
        "1 while the pod's container holds the GPU, or a MIG instance of it.",
        (*GPU, "job_id", "namespace", "pod", "container", *_MIG),
        held((p.hold, (text(p.job_id), p.namespace, p.pod, p.container)) for p in allocation.pods),
    )
    runs, offset = snapshot.usage, snapshot.clock_offset
    latest = {run.job.id: run.job for run in sorted(runs, key=lambda run: run.start)}
    yield Family(
        "gpumond_job_info",
        "1 for each job on the node, until two minutes after its end. Join it for the partition.",
        (*_JOB, "partition"),
        [((job.id, job.user, job.account, job.partition), 1) for job in latest.values()],
    )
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


def stops(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
    """What `gpumond reclaim` goes by. A job whose GPUs work has none of these."""
    found, offset = snapshot.frame.stops.items(), snapshot.clock_offset
    yield Family(
        "gpumond_job_stop_timestamp_seconds",
        "Since when the job's GPUs here have all been seen hung or idle, without a break.",
        ("job_id",),
        [((job,), round(stop.since + offset)) for (job, _), stop in found],
    )
    yield Family(
        "gpumond_job_stop_check_timestamp_seconds",
        "When the stopped job was last checked. A hang's stacks are pending, saved or failed.",
        ("job_id", "stacks"),
        [((job, text(stop.stacks)), round(stop.checked + offset)) for (job, _), stop in found],
    )
    yield Family(
        "gpumond_job_quiet_timestamp_seconds",
        "Since when the stopped job has shown no sign of writing a checkpoint, and its last sign.",
        ("job_id", "sign"),
        [((job, text(stop.sign)), round(stop.quiet_since + offset)) for (job, _), stop in found],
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
