"""`idle_allocation` and `stray_process`: GPUs held and not used, or used and not held."""

from collections.abc import Collection, Iterator, Mapping
from math import inf

from gpumond.detect import constants as c
from gpumond.detect.conditions import Condition
from gpumond.detect.gpu_state import GpuState, cards
from gpumond.detect.modes import instance_activity
from gpumond.model.evidence import StrayProcess, Strays, Unused
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation, Hold, Job, Owner


class IdleCheck:
    """One job's unused GPUs."""

    def __init__(self, idle_after: float) -> None:
        self._idle_after = idle_after
        self._began = inf
        self._instances: dict[Hold, float] = {}  # since when each MIG instance has been unused

    def conditions(
        self, job: Job, gpus: Mapping[str, GpuState], excused: Collection[Card], now: float
    ) -> Iterator[Condition]:
        """`excused` are the GPUs that are idle because the job is held up."""
        self._began = min(self._began, now)
        idle = {}
        for hold in job.holds:
            if gpu := gpus.get(hold.gpu):
                since = self._instance_since(hold, gpu, now) if hold.mig_uuid else _since(gpu)
                since = max(since, self._began)
                if now - since >= self._idle_after and gpu.card not in excused:
                    idle[gpu] = since
        if not idle:
            return
        memory, mig = sum(gpu.memory_used or 0 for gpu in idle), bool(self._instances)
        evidence = Unused(
            now - max(idle.values()),
            len({hold.gpu for hold in job.holds}),
            memory if memory >= c.LOADED_BYTES * len(idle) and not mig else None,
            mig,
        )
        yield Condition(
            "idle_allocation", self, "info", None, cards(idle), evidence, job.id or None,
            start=min(idle.values()), lingers=False,
        )  # fmt: skip

    def _instance_since(self, hold: Hold, gpu: GpuState, now: float) -> float:
        instance = next((i for i in gpu.gpu.instances if i.uuid == hold.mig_uuid), None)
        activity = instance and instance_activity(instance.values)
        if activity is None or activity > c.IDLE:
            self._instances.pop(hold, None)
            return inf
        return self._instances.setdefault(hold, now)


def _since(gpu: GpuState) -> float:
    """A few sparse readings of a stall may all be zero."""
    loaded = gpu.has_worked or (gpu.memory_used or 0) >= c.LOADED_BYTES
    return inf if loaded and gpu.mode_samples < c.RECENT_SAMPLES else gpu.unused_since


def stray_processes(
    gpu: Gpu, holders: Collection[str], allocation: Allocation
) -> Iterator[Condition]:
    strays: dict[str | None, list[StrayProcess]] = {}
    for process in gpu.processes or ():
        owner = allocation.owners.get(process.pid)
        if owner and not owner.infrastructure and _is_stray(owner, holders, allocation):
            stray = StrayProcess(process.pid, owner.name, owner.user)
            strays.setdefault(owner.job_id, []).append(stray)
    for job_id, found in strays.items():
        cause = "wrong_gpu" if any(job.id == job_id for job in allocation.jobs) else "no_job"
        yield Condition(
            "stray_process", (gpu.card.key, job_id), "warning", cause, (gpu.card,),
            Strays(tuple(found)), job_id, must_last=c.STRAY_SECONDS, read_at=gpu.read_at,
            lingers=False,
        )  # fmt: skip


def _is_stray(owner: Owner, holders: Collection[str], allocation: Allocation) -> bool:
    if allocation.scheduler != "slurm" or owner.job_id in holders:
        return False
    job = next((job for job in allocation.jobs if job.id == owner.job_id), None)
    if job is None:
        return allocation.complete
    known = allocation.complete or job.source in ("scontrol", "file")
    return known and not job.suspended
