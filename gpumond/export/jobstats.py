"""The nvidia_gpu_* series that Princeton's Jobstats queries."""

import re
from collections.abc import Iterator

from gpumond.export.family import Family, single, text
from gpumond.export.holders import HolderRow, rows
from gpumond.model.snapshot import Snapshot

# The same on every family, since Jobstats joins them with a bare `and`.
_LABELS = ("ordinal", "minor_number", "uuid", "name", "GPU_I_ID", "jobid", "userid")

_METRICS = (  # the name after nvidia_gpu_, its help, the reading and the scale
    ("memory_total_bytes", "Memory installed.", "memory_total_bytes", 1),
    ("memory_used_bytes", "Memory in use.", "memory_used_bytes", 1),
    ("duty_cycle", "Percent of time in which any kernel ran.", "utilization_ratio", 100),
    ("graphics_util_percent", "Compute engine activity, 0 to 1.", "graphics_activity_ratio", 1),
    ("power_usage_milliwatts", "Power draw of the card.", "power_watts", 1000),
    ("temperature_celsius", "Temperature of the GPU die.", "temperature_celsius", 1),
    ("jobId", "The id of the job that holds the GPU.", "job_id", 1),
    ("jobUid", "The uid of that job's user.", "uid", 1),
)


def families(snapshot: Snapshot) -> Iterator[Family]:
    labelled = [(_labels(row), {**row.values, **_job_values(row)}) for row in rows(snapshot.frame)]
    for name, help, reading, scale in _METRICS:
        samples = [
            (labels, round(values[reading] * scale, 6))
            for labels, values in labelled
            if reading in values
        ]
        if samples:
            yield Family(f"nvidia_gpu_{name}", help, _LABELS, samples)
    if snapshot.driver.up:
        yield single("nvidia_gpu_num_devices", "GPUs on this node.", len(snapshot.frame.gpus))


def _job_values(row: HolderRow) -> dict[str, float]:
    values: dict[str, float] = {}
    if row.job and re.fullmatch("[0-9]{1,15}", row.job.id):
        values["job_id"] = float(row.job.id)
    if row.job and row.job.uid is not None:
        values["uid"] = row.job.uid
    return values


def _labels(row: HolderRow) -> tuple[str, ...]:
    card, instance, job = row.gpu.card, row.instance, row.job
    return (
        str(card.index),
        text(card.minor),
        instance.uuid if instance else card.uuid or "",
        card.model or "",
        str(instance.gpu_instance) if instance else "",
        job.id if job else "",
        text(job and job.uid),
    )
