"""A snapshot as the JSON of /api/v1/status and `gpumond status --json`."""

from collections.abc import Iterable
from typing import cast

from gpumond import __version__
from gpumond.export.status_schema import (
    CardFields,
    GpuProcessJson,
    LiveGpuJson,
    LiveJobJson,
    NvlinkJson,
    RecentXidJson,
    StatusJson,
    UsageFields,
)
from gpumond.model.finding import Finding
from gpumond.model.gpu import Gpu, Process
from gpumond.model.job import Allocation, Usage
from gpumond.model.poll import XidWatch
from gpumond.model.shares import TimeSplitJson, split_json
from gpumond.model.snapshot import RecentXid, Snapshot
from gpumond.model.split import TimeSplit
from gpumond.model.xids import explain
from gpumond.wording.findings import FindingJson, finding_json, gravest_first
from gpumond.wording.unchecked import sentence


def status(snapshot: Snapshot) -> StatusJson:
    frame, driver, earlier = snapshot.frame, snapshot.driver, snapshot.faults_before_pause
    fault = snapshot.driver_fault
    findings = tuple(one for one in snapshot.verdict.findings if one not in earlier)
    return {
        "schema_version": 1,
        "version": __version__,
        "node": snapshot.node,
        "source": snapshot.source,
        "time": frame.time + snapshot.clock_offset,
        "paused_until": _wall(snapshot, snapshot.paused_until),
        "nvml": {
            "up": driver.up,
            "problem": driver.problem,
            "driver_version": driver.version,
            "fault": fault.kind if fault else None,
            "fault_since": _wall(snapshot, fault.since if fault else None),
        },
        "expected_gpus": snapshot.expected_gpus,
        "reload_problem": snapshot.reload_problem,
        "state_problem": snapshot.state_problem,
        "state_lost": snapshot.state_lost,
        "scheduler": frame.allocation.scheduler,
        "attribution_mismatches": [one.text for one in frame.allocation.mismatches],
        "attribution_mismatch_kinds": [one.kind for one in frame.allocation.mismatches],
        "gpus": [_gpu(snapshot, gpu) for gpu in frame.gpus],
        "jobs": [_job(snapshot, usage) for usage in snapshot.usage],
        "findings": _findings(snapshot, findings),
        "unchecked": list(map(sentence, snapshot.verdict.unchecked)),
        "unchecked_reasons": sorted({one.reason for one in snapshot.verdict.unchecked}),
        "faults_before_pause": _findings(snapshot, earlier),
        "failing_checks": list(snapshot.failing_checks()),
    }


def _findings(
    snapshot: Snapshot, findings: Iterable[Finding], owner: bool = False
) -> list[FindingJson]:
    node, offset = snapshot.node, snapshot.clock_offset
    return gravest_first(finding_json(one, node, offset, owner) for one in findings)


def _wall(snapshot: Snapshot, time: float | None) -> float | None:
    return None if time is None else time + snapshot.clock_offset


def _gpu(snapshot: Snapshot, gpu: Gpu) -> LiveGpuJson:
    card, key, allocation = gpu.card, gpu.card.key, snapshot.frame.allocation
    watch = snapshot.xid_watches.get(key, XidWatch())
    recent = snapshot.recent_split(gpu)
    unchecked = [one for one in snapshot.verdict.unchecked if card in one.gpus]
    processes = [_process(allocation, process) for process in gpu.processes or ()]
    return {
        **cast(CardFields, card._asdict()),
        "up": gpu.read_at is not None,
        "fault": gpu.fault,
        "fault_since": _wall(snapshot, gpu.fault_since),
        "read_at": _wall(snapshot, snapshot.last_reads.get(key)),
        "interval_seconds": snapshot.intervals.get(key),
        "state": snapshot.verdict.states.get(key, "unknown"),
        "waiting_ratio": snapshot.waiting_ratio(gpu),
        **cast(TimeSplitJson, snapshot.verdict.totals.get(key, TimeSplit()).as_json()),
        "recent": split_json(recent, recent.working * (key in snapshot.verdict.unsplit)),
        "unchecked": list(map(sentence, unchecked)),
        "links_training": any(one.reason == "training" for one in unchecked),
        "free": allocation.is_free(gpu),
        "job_ids": [job.id for job in allocation.holders(key)],
        "readings": gpu.values,
        "xids": {str(code): count for code, count in snapshot.xid_counts.get(key, {}).items()},
        "recent_xids": [_xid(snapshot, xid) for xid in snapshot.recent_xids.get(key, ())],
        "xids_watched": watch.watched,
        "xids_supported": watch.supported,
        "xid_gap_seconds": watch.recent_gap,
        "processes": None if gpu.processes is None else processes,
        "links": [cast(NvlinkJson, link._asdict()) for link in gpu.links],
        "mig": [
            {
                "gpu_instance": instance.gpu_instance,
                "compute_instance": instance.compute_instance,
                "uuid": instance.uuid,
                "profile": instance.profile,
                "job_ids": [job.id for job in allocation.jobs if (key, instance.uuid) in job.holds],
                "readings": instance.values,
            }
            for instance in gpu.instances
        ],
    }


def _xid(snapshot: Snapshot, xid: RecentXid) -> RecentXidJson:
    meaning = explain(xid.code)
    return {
        "code": xid.code,
        "count": xid.times,
        "last_at": _wall(snapshot, xid.last),
        "meaning": meaning.meaning,
        "origin": meaning.origin,
        "is_fault": xid.is_fault,
        "needs_reset": xid.needs_reset,
    }


def _process(allocation: Allocation, process: Process) -> GpuProcessJson:
    owner = allocation.owners.get(process.pid)
    return {
        **cast(GpuProcessJson, process._asdict()),
        "name": owner.name if owner else None,
        "user": owner.user if owner else None,
        "job_id": owner.job_id if owner else None,
    }


def _job(snapshot: Snapshot, usage: Usage) -> LiveJobJson:
    job = usage.job
    held = {hold.gpu for hold in job.holds}
    # The accounts do not keep which seconds were unsplit, so all count while any GPU is.
    unsplit = any(one.reason in ("unsplit", "light_work") for one in usage.unchecked) or (
        usage.end is None and not held.isdisjoint(snapshot.verdict.unsplit)
    )
    split = split_json(usage.split, usage.split.working * unsplit)
    return {
        "job_id": job.id,
        "user": job.user,
        "account": job.account,
        "partition": job.partition,
        "attributed_by": job.source,
        "suspended": job.suspended,
        "gpus": [gpu.card.index for gpu in snapshot.frame.gpus if gpu.card.key in held],
        "start": usage.start + snapshot.clock_offset,
        "end": _wall(snapshot, usage.end),
        "partial": usage.partial,
        **cast(UsageFields, usage.figures()),
        "unsplit_seconds": split["unsplit_seconds"],
        "host_memory_source": usage.host.memory_source,
        "findings": _findings(snapshot, usage.findings, owner=True),
        "unchecked": list(map(sentence, usage.unchecked)),
    }
