"""Follows the jobs whose GPUs have stopped, for `gpumond reclaim`. Other jobs cost no reads."""

import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from gpumond.daemon import state_dir
from gpumond.host import writing
from gpumond.host.procfs import Procfs
from gpumond.model.finding import Finding, Verdict
from gpumond.model.job import HostUsage, Job, RunKey
from gpumond.model.snapshot import Frame
from gpumond.model.stop import Stacks, Stop

BRIEF_SECONDS = 60.0  # most jobs are idle this long as they start, which is not worth the reads
GAP_SECONDS = 60.0  # with no verdict or no look for this long, the job may have done anything


class StopClock:
    """Since when each job has been seen to do no work. Any doubt starts it again."""

    def __init__(self) -> None:
        self.since: dict[RunKey, float] = {}
        self._time = 0.0

    def update(self, frame: Frame, verdict: Verdict) -> None:
        known = self.since if frame.time - self._time < GAP_SECONDS else {}
        read = {gpu.card.key for gpu in frame.gpus if gpu.read_at is not None and not gpu.fault}
        runs = ((j.id, j.run) for j in frame.allocation.jobs if _is_stopped(j, read, verdict))
        self.since, self._time = {run: known.get(run, frame.time) for run in runs}, frame.time


def _is_stopped(job: Job, read: set[str], verdict: Verdict) -> bool:
    keys = [hold.gpu for hold in job.holds]
    if job.suspended or not job.scheduled or not keys or not read.issuperset(keys):
        return False
    states = {verdict.states.get(key) for key in keys}
    if any(hold.mig_uuid for hold in job.holds):
        # A finding names the GPU, and so cannot vouch for two instances of it.
        idle = [f for f in verdict.findings if (f.kind, f.job_id) == ("idle_allocation", job.id)]
        return sorted(keys) == sorted({card.key for one in idle for card in one.suspects})
    return states == {"idle"} or (states <= {"idle", "waiting"} and bool(_hang(job.id, verdict)))


def _hang(job_id: str, verdict: Verdict) -> Finding | None:
    return next((f for f in verdict.findings if (f.kind, f.job_id) == ("hang", job_id)), None)


class StopReader:
    def __init__(
        self, procfs: Procfs, pids: Callable[[RunKey, Collection[str]], Collection[int]]
    ) -> None:
        self._procfs, self._pids = procfs, pids
        self._last: dict[RunKey, tuple[Stop, writing.WriteSample]] = {}

    def read(
        self, since: Mapping[RunKey, float], frame: Frame, verdict: Verdict
    ) -> dict[RunKey, Stop]:
        last, now = self._last, frame.time
        self._last = {}
        for run, start in since.items():
            if now - start < BRIEF_SECONDS and all(f.job_id != run[0] for f in verdict.findings):
                continue
            folders = frame.allocation.cgroups.get(run[0], ())
            memory = frame.host_usage.get(run, HostUsage()).memory_bytes
            sample = writing.sample(self._procfs, folders, self._pids(run, folders), memory, now)
            stop, before = last.get(run, (None, sample))
            if not stop or stop.since != start or now - stop.checked >= GAP_SECONDS:
                stop, before = Stop(start, now, now), sample
            if sign := writing.sign_of_writing(before, sample):
                stop = stop._replace(quiet_since=now, sign=sign)
            hang = _hang(run[0], verdict)
            stacks = _stacks(state_dir.STACKS, run[0], now - hang.raised) if hang else None
            self._last[run] = stop._replace(checked=now, stacks=stacks), sample
        return {run: stop for run, (stop, _) in self._last.items()}


def _stacks(folder: Path, job_id: str, hang_age: float) -> Stacks | None:
    """By the file's mode, as we may not read it: stacks are private, and a failure is public."""
    try:
        file = state_dir.stacks_file(folder, job_id).stat()
    except OSError:
        return "pending" if folder.exists() else None
    if time.time() - file.st_mtime > hang_age:
        return "pending"
    return "failed" if file.st_mode & 0o004 else "saved"
