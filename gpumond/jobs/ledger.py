"""Each job's account on this node. A pure fold over frames, with bounded state."""

from collections.abc import Mapping
from typing import NamedTuple

from gpumond.model.finding import Verdict
from gpumond.model.gpu import Gpu, MigInstance
from gpumond.model.job import Allocation, Job, Usage
from gpumond.model.snapshot import Frame

LINGER_SECONDS = 120.0  # a finished job stays for a last scrape
MAX_FINISHED = 64
IDLE_ACTIVITY = 0.02  # of a MIG instance, which has no state of its own


class _Split(NamedTuple):
    """Shares of a moment. What they leave over is the gaps between kernels."""

    idle: float
    waiting: float
    working: float


class _Node(NamedTuple):
    gpus: Mapping[str, Gpu]  # by Card.key
    sharers: Mapping[str, int]  # how many jobs hold each
    allocation: Allocation
    verdict: Verdict


class Ledger:
    def __init__(self) -> None:
        self._accounts: dict[str, Usage] = {}
        self._time = 0.0

    def update(self, frame: Frame, verdict: Verdict) -> tuple[Usage, ...]:
        """One for each job id: the running jobs that hold a GPU, and those just finished."""
        seconds, self._time = max(0.0, frame.time - self._time), frame.time
        self._forget(frame.time)
        jobs = {job.id: job for job in frame.allocation.jobs}
        sharers = {key: len(held) for key, held in frame.allocation.holders_by_gpu().items()}
        node = _Node({gpu.card.key: gpu for gpu in frame.gpus}, sharers, frame.allocation, verdict)
        for job_id, known in self._accounts.items():
            job = jobs.pop(job_id, None) if known.end is None else None
            if job and job.run == known.job.run:
                known = known._replace(job=job) if job.holds else known
                self._accounts[job_id] = _charge(known, job, seconds, node)
            elif known.end is None:  # its next run, if any, opens an account with the next frame
                self._accounts[job_id] = _note(known._replace(end=frame.time), verdict)
        for job in jobs.values():
            if job.holds:
                usage = self._open(job, frame.time)
                self._accounts[job.id] = _charge(usage, job, 0, node)
        return tuple(self._accounts.values())

    def _open(self, job: Job, now: float) -> Usage:
        """A job that had no step here for a moment carries on. A requeued one starts again."""
        known = self._accounts.get(job.id)
        if known and known.job.run == job.run:
            return known._replace(job=job, end=None)
        return Usage(job, now)

    def _forget(self, now: float) -> None:
        ends = [(usage.end, id) for id, usage in self._accounts.items() if usage.end is not None]
        for rank, (end, job_id) in enumerate(sorted(ends, reverse=True)):
            if rank >= MAX_FINISHED or now - end > LINGER_SECONDS:
                del self._accounts[job_id]


def _charge(usage: Usage, job: Job, seconds: float, node: _Node) -> Usage:
    gpus, sharers, allocation, seen = node
    allocated, energy, peak = usage.allocated_seconds, usage.energy_joules, usage.peak_memory_bytes
    idle, waiting, working = usage.idle_seconds, usage.waiting_seconds, usage.working_seconds
    held = dict.fromkeys(hold.gpu for hold in job.holds)
    allocated += sum(seconds / sharers[key] for key in held)
    for gpu in (gpus[key] for key in held if key in gpus):
        share = seconds / sharers[gpu.card.key]
        instances = [mig for mig in gpu.instances if (gpu.card.key, mig.uuid) in job.holds]
        if (watts := gpu.values.get("power_watts")) is not None:
            energy = (energy or 0) + watts * share
        alone = sharers[gpu.card.key] == 1
        if (memory := _memory(job, gpu, instances, alone, allocation)) is not None:
            peak = max(peak or 0, memory)
        if not job.suspended and (split := _split(gpu, instances, seen)):
            idle = (idle or 0) + share * split.idle
            waiting = (waiting or 0) + share * split.waiting
            working = (working or 0) + share * split.working
    usage = usage._replace(
        allocated_seconds=allocated,
        idle_seconds=idle,
        waiting_seconds=waiting,
        working_seconds=working,
        energy_joules=energy,
        peak_memory_bytes=peak,
    )
    return _note(usage, seen)


def _split(gpu: Gpu, instances: list[MigInstance], verdict: Verdict) -> _Split | None:
    if instances:
        known = [a for instance in instances if (a := _activity(gpu, instance)) is not None]
        if len(known) < len(instances):
            return None
        busy = [activity for activity in known if activity >= IDLE_ACTIVITY]
        return _Split(1 - len(busy) / len(known), 0, sum(busy) / len(known))
    state = verdict.states.get(gpu.card.key, "unknown")
    if state == "unknown":
        return None
    if state == "idle":
        return _Split(1, 0, 0)
    waiting = min(1, verdict.waiting.get(gpu.card.key, state == "waiting"))
    return _Split(0, waiting, gpu.values.get("utilization_ratio", 1) * (1 - waiting))


def _activity(gpu: Gpu, instance: MigInstance) -> float | None:
    for name in "graphics_activity_ratio", "sm_activity_ratio":
        if name in instance.values:
            return instance.values[name]
    # Before Hopper an instance has no activity, and all that can be told is that nothing runs.
    if gpu.processes is None or any(p.gpu_instance == instance.gpu_instance for p in gpu.processes):
        return None
    return 0


def _memory(
    job: Job, gpu: Gpu, instances: list[MigInstance], alone: bool, allocation: Allocation
) -> float | None:
    if instances:
        used = [m.values["memory_used_bytes"] for m in instances if "memory_used_bytes" in m.values]
        return max(used, default=None)
    if alone:
        return gpu.values.get("memory_used_bytes")
    own = [
        process.memory_bytes
        for process in gpu.processes or ()
        if (owner := allocation.owners.get(process.pid)) and owner.job_id == job.id
        if process.memory_bytes is not None
    ]
    return sum(own) if own else None


def _note(usage: Usage, verdict: Verdict) -> Usage:
    new = [f for f in (*verdict.ended, *verdict.findings) if f.job_id == usage.job.id]
    if not new:
        return usage
    latest = {finding.kind: finding for finding in (*usage.findings, *new)}
    return usage._replace(findings=tuple(latest.values()))
