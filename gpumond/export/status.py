"""A snapshot as the JSON of /api/v1/status and `gpumond status --json`."""

from collections.abc import Iterable

from gpumond import __version__
from gpumond.model.finding import Finding, Verdict
from gpumond.model.gpu import Gpu, Process
from gpumond.model.job import Allocation, Usage
from gpumond.model.poll import XidWatch
from gpumond.model.snapshot import Json, RecentXid, Snapshot
from gpumond.model.split import TimeSplit
from gpumond.model.xids import explain
from gpumond.wording.findings import Advise, FindingJson, finding_json
from gpumond.wording.next_steps import next_step, owner_step
from gpumond.wording.symptoms import gravest_first
from gpumond.wording.unchecked import sentence


def status(snapshot: Snapshot) -> Json:
    frame, driver, earlier = snapshot.frame, snapshot.driver, snapshot.faults_before_pause
    findings = tuple(one for one in snapshot.verdict.findings if one not in earlier)
    return {
        "schema_version": 1,
        "version": __version__,
        "node": snapshot.node,
        "source": snapshot.source,
        "time": _wall(snapshot, frame.time),
        "paused_until": _wall(snapshot, snapshot.paused_until),
        "nvml": {"up": driver.up, "problem": driver.problem, "driver_version": driver.version},
        "reload_problem": snapshot.reload_problem,
        "state_problem": snapshot.state_problem,
        "state_lost": snapshot.state_lost,
        "scheduler": frame.allocation.scheduler,
        "attribution_mismatches": list(frame.allocation.mismatches),
        "gpus": [_gpu(snapshot, gpu) for gpu in frame.gpus],
        "jobs": [_job(snapshot, usage) for usage in snapshot.usage],
        **_conclusions(snapshot, snapshot.verdict._replace(findings=findings)),
        "faults_before_pause": _findings(snapshot, earlier),
        "failing_checks": list(snapshot.failing_checks()),
    }


def _conclusions(snapshot: Snapshot, judged: Verdict | Usage, advise: Advise = next_step) -> Json:
    return {
        "findings": _findings(snapshot, judged.findings, advise),
        "unchecked": list(map(sentence, judged.unchecked)),
    }


def _findings(
    snapshot: Snapshot, findings: Iterable[Finding], advise: Advise = next_step
) -> list[FindingJson]:
    node, offset = snapshot.node, snapshot.clock_offset
    return gravest_first(finding_json(one, node, offset, advise) for one in findings)


def _wall(snapshot: Snapshot, time: float | None) -> float | None:
    return None if time is None else time + snapshot.clock_offset


def _gpu(snapshot: Snapshot, gpu: Gpu) -> Json:
    card, key, allocation = gpu.card, gpu.card.key, snapshot.frame.allocation
    watch = snapshot.xid_watches.get(key, XidWatch())
    recent = snapshot.recent_split(gpu)
    processes = gpu.processes and [_process(allocation, process) for process in gpu.processes]
    return {
        **card._asdict(),
        "up": gpu.read_at is not None,
        "fault": gpu.fault,
        "fault_since": _wall(snapshot, gpu.fault_since),
        "read_at": _wall(snapshot, snapshot.last_reads.get(key)),
        "interval_seconds": snapshot.intervals.get(key),
        "state": snapshot.verdict.states.get(key, "unknown"),
        "waiting_ratio": snapshot.waiting_ratio(gpu),
        **snapshot.verdict.totals.get(key, TimeSplit()).as_json(),
        "recent": recent.as_json() | _unsplit(recent, key in snapshot.verdict.unsplit),
        "unchecked": [sentence(one) for one in snapshot.verdict.unchecked if card in one.gpus],
        "links_training": any(
            one.reason == "training" and card in one.gpus for one in snapshot.verdict.unchecked
        ),
        "free": allocation.is_free(gpu),
        "job_ids": [job.id for job in allocation.holders(key)],
        "readings": gpu.values,
        "xids": {str(code): count for code, count in snapshot.xid_counts.get(key, {}).items()},
        "recent_xids": [_xid(snapshot, xid) for xid in snapshot.recent_xids.get(key, ())],
        "xids_watched": watch.watched,
        "xids_supported": watch.supported,
        "xid_gap_seconds": watch.recent_gap,
        "processes": processes,
        "links": [link._asdict() for link in gpu.links],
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


def _unsplit(split: TimeSplit, unsplit: bool) -> Json:
    return {"unsplit_seconds": round(split.working * unsplit, 3) if split.observed else None}


def _xid(snapshot: Snapshot, xid: RecentXid) -> Json:
    meaning = explain(xid.code)
    return {
        "code": xid.code,
        "count": xid.times,
        "last_at": _wall(snapshot, xid.last),
        "meaning": meaning.meaning,
        "origin": meaning.origin,
        "needs_reset": meaning.needs_reset,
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
    # The accounts do not keep which seconds were unsplit, so all count while any GPU is.
    unsplit = any(one.reason in ("unsplit", "light_work") for one in usage.unchecked) or (
        usage.end is None and not held.isdisjoint(snapshot.verdict.unsplit)
    )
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
        "partial": usage.partial,
        **usage.figures(),
        **_unsplit(usage.split, unsplit),
        "host_memory_source": usage.host.memory_source,
        **_conclusions(snapshot, usage, owner_step),
    }
