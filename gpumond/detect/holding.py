"""`idle_allocation` and `stray_process`: GPUs held and not used, or used and not held."""

from collections.abc import Collection, Iterator, Mapping
from math import inf

from gpumond.detect.register import Sign
from gpumond.detect.track import IDLE, LOADED, Track, instance_activity
from gpumond.detect.wording import cards, names
from gpumond.model.gpu import Card, Gpu, Process
from gpumond.model.job import Allocation, Hold, Job, Owner
from gpumond.model.words import printable, size, span

_STRAY_SECONDS = 30  # two refreshes of the process list, so that a job's start and end are none
_SHOWN_PROCESSES = 3


class IdleWatch:
    """One job's unused GPUs."""

    def __init__(self, idle_after: float) -> None:
        self._idle_after = idle_after
        self._began = inf
        self._instances: dict[Hold, float] = {}  # since when each MIG instance has been unused

    def signs(
        self, job: Job, tracks: Mapping[str, Track], excused: Collection[Card], now: float
    ) -> Iterator[Sign]:
        """`excused` are the GPUs that are idle because the job is held up."""
        self._began = min(self._began, now)
        idle = {}
        for hold in job.holds:
            if track := tracks.get(hold.gpu):
                since = (
                    self._instance_since(hold, track, now) if hold.mig_uuid else track.rest_began
                )
                if now - since >= self._idle_after and track.card not in excused:
                    idle[track] = max(since, self._began)
        idle = {track: since for track, since in idle.items() if now - since >= self._idle_after}
        if not idle:
            return
        what = f"{'a MIG instance of ' if self._instances else ''}{names(idle)}"
        evidence = f"The job has not used {what} for {span(now - max(idle.values()))}"
        evidence += (
            f", {len(idle)} of the {len({hold.gpu for hold in job.holds})} that it holds here"
        )
        held = sum(track.memory_used or 0 for track in idle)
        if loaded := held >= LOADED * len(idle) and not self._instances:
            evidence += f", with {size(held)} of memory in use"
        advice = (
            "A process is loaded and runs nothing. See whether it has finished, waits for input "
            "or is stuck on the host (`py-spy dump`), and end it if it is done."
            if loaded
            else "Ask for fewer GPUs, or check that the launcher starts a process on each "
            "(--nproc-per-node, CUDA_VISIBLE_DEVICES). Do long CPU stages in a job of their own."
        )
        yield Sign(
            "idle_allocation", self, "info", None, cards(idle), evidence + ".", advice,
            job.id or None, start=min(idle.values()), lingers=False,
        )  # fmt: skip

    def _instance_since(self, hold: Hold, track: Track, now: float) -> float:
        instance = next((i for i in track.gpu.instances if i.uuid == hold.mig_uuid), None)
        activity = instance and instance_activity(instance.values)
        if activity is None or activity > IDLE:
            self._instances.pop(hold, None)
            return inf
        return self._instances.setdefault(hold, now)


def stray_processes(gpu: Gpu, holders: Collection[str], allocation: Allocation) -> Iterator[Sign]:
    strays: dict[str | None, list[tuple[Process, Owner]]] = {}
    for process in gpu.processes or ():
        owner = allocation.owners.get(process.pid)
        if owner and not owner.infrastructure and _is_stray(owner, holders, allocation):
            strays.setdefault(owner.job_id, []).append((process, owner))
    for job_id, found in strays.items():
        who = ", ".join(
            f"{printable(owner.name)} (pid {process.pid}, user {printable(owner.user)})"
            for process, owner in found[:_SHOWN_PROCESSES]
        )
        if len(found) > _SHOWN_PROCESSES:
            who += f" and {len(found) - _SHOWN_PROCESSES} more"
        if any(job.id == job_id for job in allocation.jobs):
            cause, whose = "wrong_gpu", f"job {printable(job_id or '')}, which does not hold it"
            advice = (
                "See whether the job overrides CUDA_VISIBLE_DEVICES. ConstrainDevices=yes in "
                "cgroup.conf keeps every job to its own GPUs."
            )
        else:
            cause, whose = "no_job", "no running job"
            advice = (
                "It was left by a job that has ended, or started outside Slurm. Ask its user, "
                "then end it; pam_slurm_adopt keeps logins inside their jobs."
            )
        yield Sign(
            "stray_process", (gpu.card.key, job_id), "warning", cause, (gpu.card,),
            f"GPU {gpu.card.index} is used by {who}, of {whose}.", advice, job_id,
            must_last=_STRAY_SECONDS, read_at=gpu.read_at, lingers=False,
        )  # fmt: skip


def _is_stray(owner: Owner, holders: Collection[str], allocation: Allocation) -> bool:
    if allocation.scheduler != "slurm" or owner.job_id in holders:
        return False
    job = next((job for job in allocation.jobs if job.id == owner.job_id), None)
    if job is None:
        return allocation.complete
    known = allocation.complete or job.source in ("scontrol", "file")
    return known and not job.suspended
