"""Joins the sampling thread to the polling loop, which never waits for it."""

import math
import time

from gpumond.daemon.ranks import gpus_by_pid
from gpumond.detect.ranks import RankHistory
from gpumond.model.finding import HELD_UP, Finding, Verdict
from gpumond.model.rank import RankSample, Refusal
from gpumond.model.snapshot import Frame
from gpumond.profile.hangs import Alarm
from gpumond.profile.sampling import HANG_SECONDS, Sampling, Users
from gpumond.profile.scope import in_use

_PATIENCE = HANG_SECONDS + 5  # a read of /proc can block for as long as the rank hangs


class Watch:
    def __init__(self, sampling: Sampling, alarm: Alarm) -> None:
        self._sampling, self._alarm = sampling, alarm
        self._history = RankHistory()
        self._last_raised = -math.inf  # when the latest hang was raised
        self._hang: Finding | None = None  # that waits for its stacks
        self._deadline = math.inf
        self._whole: tuple[RankSample, ...] | None = None
        self._job_id: str | None = None
        self._refusal: Refusal | None = None
        self._stacked = False

    @property
    def refusal(self) -> Refusal | None:
        """Why there was never a stack, if the user can fix that."""
        return None if self._stacked else self._refusal

    def with_ranks(self, frame: Frame) -> Frame:
        self._job_id = frame.allocation.own_job
        self._sampling.users = Users(gpus_by_pid(frame), _anonymous(frame), bool(self._job_id))
        samples, whole = self._sampling.take()
        self._history.add(frame.time, samples)
        if whole and self._hang:
            self._whole = samples
        for sample in samples:
            self._stacked |= bool(sample.main.stack)
            if sample.main.refusal in ("yama", "permission", "no_py_spy"):
                self._refusal = sample.main.refusal
        return frame._replace(ranks=samples)

    def see(self, verdict: Verdict) -> None:
        self._sampling.suspects = _suspects(verdict)
        for finding in verdict.findings:
            if finding.kind == "hang" and finding.raised > self._last_raised and not self._hang:
                self._hang, self._last_raised = finding, finding.raised
                self._deadline = time.monotonic() + _PATIENCE
                self._sampling.ask_for_all()

    @property
    def alarm_is_due(self) -> bool:
        return self._whole is not None or time.monotonic() >= self._deadline

    def sound_alarm(self) -> None:
        if self._hang:
            hang = self._history.explain(self._hang._replace(processes=()))
            ranks = hang.processes or self._history.diagnose(hang.start) or self._hang.processes
            self._alarm.sound(hang._replace(processes=ranks), self._whole or (), self._job_id)
        self._hang, self._whole, self._deadline = None, None, math.inf


def _anonymous(frame: Frame) -> tuple[str, ...]:
    """The program's GPUs whose users are not known, as where NVML gives the host's pids."""
    allocation = frame.allocation
    return tuple(
        gpu.card.key
        for gpu in frame.gpus
        if allocation.holders(gpu.card.key)
        and in_use(gpu)
        and not any(process.pid in allocation.owners for process in gpu.processes or ())
    )


def _suspects(verdict: Verdict) -> set[str]:
    """The findings' suspects, or before there are any, the GPUs that the others wait for."""
    held_up = [finding for finding in verdict.findings if finding.kind in HELD_UP]
    named = {card.key for finding in held_up for card in finding.suspects}
    named |= {p.gpu.key for f in held_up for p in f.processes if p.suspect and p.gpu}
    if named or "waiting" not in verdict.states.values():
        return named
    return {key for key, state in verdict.states.items() if state != "waiting"}
