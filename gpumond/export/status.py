"""A snapshot as the JSON of /api/v1/status and `gpumond status --json`."""

from typing import Any

from gpumond import __version__
from gpumond.model.gpu import Gpu, Process
from gpumond.model.job import Allocation, Usage
from gpumond.model.snapshot import Snapshot

Json = dict[str, Any]


def status(snapshot: Snapshot) -> Json:
    frame, driver = snapshot.frame, snapshot.driver
    return {
        "schema_version": 1,
        "version": __version__,
        "node": snapshot.node,
        "source": snapshot.source,
        "time": _wall(snapshot, frame.time),
        "paused_until": _wall(snapshot, snapshot.paused_until),
        "nvml": {"up": driver.up, "problem": driver.problem, "driver_version": driver.version},
        "scheduler": frame.allocation.scheduler,
        "gpus": [_gpu(snapshot, gpu) for gpu in frame.gpus],
        "jobs": [_job(snapshot, usage) for usage in snapshot.usage],
        "findings": [
            finding.as_json(snapshot.node, snapshot.clock_offset)
            for finding in snapshot.verdict.findings
        ],
    }


def _wall(snapshot: Snapshot, time: float | None) -> float | None:
    return None if time is None else time + snapshot.clock_offset


def _gpu(snapshot: Snapshot, gpu: Gpu) -> Json:
    card, key, allocation = gpu.card, gpu.card.key, snapshot.frame.allocation
    processes = gpu.processes and [_process(allocation, process) for process in gpu.processes]
    return {
        "index": card.index,
        "uuid": card.uuid,
        "model": card.model,
        "minor": card.minor,
        "pci_bus_id": card.pci_bus_id,
        "up": gpu.read_at is not None,
        "fault": gpu.fault,
        "fault_since": _wall(snapshot, gpu.fault_since),
        "read_at": _wall(snapshot, snapshot.last_reads.get(key)),
        "interval_seconds": snapshot.intervals.get(key),
        "state": snapshot.verdict.states.get(key, "unknown"),
        "waiting_ratio": snapshot.verdict.waiting.get(key),
        "free": allocation.is_free(gpu),
        "job_ids": [job.id for job in allocation.holders(key)],
        "readings": gpu.values,
        "xids": {str(code): count for code, count in snapshot.xid_counts.get(key, {}).items()},
        "processes": processes,
        "links": [link._asdict() for link in gpu.links],
        "mig": [
            {
                "gpu_instance": instance.gpu_instance,
                "uuid": instance.uuid,
                "profile": instance.profile,
                "job_ids": [job.id for job in allocation.jobs if (key, instance.uuid) in job.holds],
                "readings": instance.values,
            }
            for instance in gpu.instances
        ],
    }


def _process(allocation: Allocation, process: Process) -> Json:
    owner = allocation.owners.get(process.pid)
    return process._asdict() | {
        "name": owner and owner.name,
        "user": owner and owner.user,
        "job_id": owner and owner.job_id,
    }


def _job(snapshot: Snapshot, usage: Usage) -> Json:
    job = usage.job
    held = {hold.gpu for hold in job.holds}
    return {
        "job_id": job.id,
        "user": job.user,
        "account": job.account,
        "partition": job.partition,
        "attributed_by": job.source,
        "suspended": job.suspended,
        "gpus": [gpu.card.index for gpu in snapshot.frame.gpus if gpu.card.key in held],
        "start": _wall(snapshot, usage.start),
        "end": _wall(snapshot, usage.end),
        "allocated_seconds": usage.allocated_seconds,
        "working_seconds": usage.working_seconds,
        "idle_seconds": usage.idle_seconds,
        "waiting_seconds": usage.waiting_seconds,
        "energy_joules": usage.energy_joules,
        "peak_memory_bytes": usage.peak_memory_bytes,
        "findings": [f.as_json(snapshot.node, snapshot.clock_offset) for f in usage.findings],
    }
