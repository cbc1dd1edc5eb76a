"""`idle_allocation` and `stray_process`: GPUs held and not used, or used and not held."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from math import inf

from gpumond.detect import constants as c
from gpumond.detect.conditions import Condition
from gpumond.detect.gpu_state import GpuState, cards
from gpumond.detect.node import Node
from gpumond.model.evidence import StrayProcess, Strays, Unused
from gpumond.model.job import NO_SCHEDULER, Allocation, Hold, Job, Owner
from gpumond.model.mig import activity


class IdleCheck:
    def __init__(self) -> None:
        self._instances: dict[Hashable, float] = {}  # since when each MIG instance has been unused

    def conditions(self, node: Node, now: float) -> Iterator[Condition]:
        before, self._instances = self._instances, {}
        idle_after = node.thresholds.idle_after
        for job in node.allocation.jobs:
            idle, mig = {}, False
            for hold in () if job.suspended else job.holds:
                if not (gpu := node.gpus.get(hold.gpu)):
                    continue
                since = inf if hold.mig_uuid else gpu.unused_since
                if hold.mig_uuid and is_unused(gpu, hold):
                    key, mig = (job.id, job.run, hold), True
                    since = self._instances[key] = before.get(key, now)
                if now - since >= idle_after and (mig or not _is_excused(gpu, node)):
                    idle[gpu] = since
            # GPUs that fell idle at quite different times are different findings.
            while idle:
                until = min(idle.values()) + idle_after
                together = {gpu: idle.pop(gpu) for gpu in list(idle) if idle[gpu] <= until}
                yield _condition(job, together, mig, now)


def _condition(job: Job, idle: Mapping[GpuState, float], mig: bool, now: float) -> Condition:
    memory, held = sum(gpu.memory_used or 0 for gpu in idle), len({hold.gpu for hold in job.holds})
    loaded = memory >= c.LOADED_BYTES * len(idle) and not mig
    evidence = Unused(now - max(idle.values()), held, memory if loaded else None, mig)
    subject = job.id, job.run, min(idle, key=idle.__getitem__).card.key
    return Condition(
        "idle_allocation", subject, "info", None, cards(idle), evidence, job.id or None,
        start=min(idle.values()), lingers=False,
    )  # fmt: skip


def is_unused(gpu: GpuState, hold: Hold) -> bool | None:
    """Of a whole GPU or a MIG instance; None where the readings do not say."""
    if not hold.mig_uuid:
        return None if gpu.mode == "unknown" else gpu.is_unused
    own = (one for one in gpu.gpu.instances if one.uuid == hold.mig_uuid)
    level = next((activity(gpu.gpu, one) for one in own), None)
    return None if level is None else level <= c.IDLE


def _is_excused(gpu: GpuState, node: Node) -> bool:
    """Its job is held up, or its readings are so few that a stall may explain their zeros."""
    loaded = gpu.has_worked or (gpu.memory_used or 0) >= c.LOADED_BYTES
    findings = [group.hang.finding or group.imbalance.finding for group in node.groups.values()]
    held_up = any(finding and gpu.card in finding.gpus for finding in findings)
    return held_up or (loaded and gpu.mode_samples < c.RECENT_SAMPLES)


def stray_processes(node: Node, now: float) -> Iterator[Condition]:
    strays: dict[tuple[GpuState, str | None], list[StrayProcess]] = {}
    allocation = node.allocation
    for gpu in node.gpus.values():
        for process in gpu.gpu.processes or ():
            owner = allocation.owners.get(process.pid)
            if owner and not owner.infrastructure and _is_stray(owner, gpu.job_ids, allocation):
                stray = StrayProcess(process.pid, owner.name, owner.user)
                strays.setdefault((gpu, owner.job_id), []).append(stray)
    for (gpu, job_id), found in strays.items():
        cause = "wrong_gpu" if any(job.id == job_id for job in allocation.jobs) else "no_job"
        yield Condition(
            "stray_process", (gpu.card.key, job_id), "warning", cause, (gpu.card,),
            Strays(tuple(found)), job_id, must_last=c.STRAY_SECONDS, read_at=gpu.gpu.read_at,
            lingers=False,
        )  # fmt: skip


def _is_stray(owner: Owner, holders: Collection[str], allocation: Allocation) -> bool:
    if allocation.scheduler == NO_SCHEDULER or owner.job_id in holders:
        return False
    job = next((job for job in allocation.jobs if job.id == owner.job_id), None)
    if job is None:
        return allocation.complete
    return (allocation.complete or job.listed) and not job.suspended
