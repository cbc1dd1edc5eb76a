"""Adds to a frame what /proc and the cgroups say: its ranks, and each job's CPU and memory."""

import math
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Generic, TypeVar

from gpumond.daemon.stops import StopClock, StopReader
from gpumond.host.procfs import Procfs
from gpumond.host.sampler import RankSampler
from gpumond.jobs.meter import Meter
from gpumond.jobs.settings import SlurmSettings
from gpumond.model.finding import HELD_UP, SPINS, Unchecked, Verdict
from gpumond.model.job import HostUsage, RunKey
from gpumond.model.rank import RankSample
from gpumond.model.snapshot import Frame
from gpumond.model.stop import Stop

T = TypeVar("T")

STALE_SECONDS = 60.0  # twice the meter's longest interval
WAIT_SECONDS = 0.05  # for a read, which must never hold up the poll
# How often ranks are sampled.
HELD_UP_SECONDS = 0.9  # with every poll, but about once a second at most
SHARED_WAIT_SECONDS = 10.0  # all ranks here wait, which can last for the whole job
QUIET_SECONDS = 60.0  # enough to name the ranks of any other finding, which can last for days
_MAY_BE_HELD_UP = *SPINS, "spin_or_work", "stall_or_cap"


class _Background(Generic[T]):
    """Runs one read at a time, so that one that is stuck for good costs one thread."""

    def __init__(self, name: str, failures: dict[str, Unchecked]) -> None:
        self._name, self._failures = name, failures
        self.pending: Future[T] | None = None

    def call(self, read: Callable[[], T]) -> T | None:
        """None if the read fails, or while it is late. A later call then gives its result."""
        try:
            future = self.pending or _start(read)
            self.pending = None if future.done() else future
            if self.pending:
                return None
            self._failures.pop(self._name, None)
            return future.result()
        except Exception as error:
            self._failures[self._name] = Unchecked.of_failed_check(self._name, error)
            return None


def _start(read: Callable[[], T]) -> Future[T]:
    def run() -> None:
        try:
            future.set_result(read())
        except Exception as error:
            future.set_exception(error)

    future: Future[T] = Future()
    thread = threading.Thread(target=run, name="host", daemon=True)
    thread.start()
    thread.join(WAIT_SECONDS)
    return future


class HostWatch:
    def __init__(self, settings: SlurmSettings) -> None:
        procfs = Procfs(settings.procfs)
        self._sampler, self._meter = RankSampler(procfs, settings.cgroupfs), Meter(procfs)
        self.failures: dict[str, Unchecked] = {}  # of the latest reads, by their names
        self._sampling = _Background[tuple[RankSample, ...]]("rank_samples", self.failures)
        self._metering = _Background[Mapping[RunKey, HostUsage]]("host_usage", self.failures)
        self._sampled: dict[int, tuple[str, ...]] = {}
        self._sampled_at = self._metered_at = -math.inf
        self._usage: Mapping[RunKey, HostUsage] = {}
        self._clock, self._reader = StopClock(), StopReader(procfs, self._meter.pids)
        self._checking = _Background[Mapping[RunKey, Stop]]("stopped_jobs", self.failures)
        self._stops: Mapping[RunKey, Stop] = {}

    def add_to(self, frame: Frame, verdict: Verdict) -> Frame:
        """`verdict` is the one before this frame."""
        frame = frame._replace(ranks=self._ranks(frame, verdict), host_usage=self._used(frame))
        if verdict.buckets or self._clock.since:  # a stop begins only with a bucket
            self._check_stops(frame, verdict)
        return frame._replace(stops=self._stops) if self._stops else frame

    def _check_stops(self, frame: Frame, verdict: Verdict) -> None:
        self._clock.update(frame, verdict)
        since, read = self._clock.since, None
        if since and (verdict.buckets or self._checking.pending):
            read = self._checking.call(lambda: self._reader.read(since, frame, verdict))
        stops = (self._stops if read is None else read).items()
        self._stops = {run: stop for run, stop in stops if since.get(run) == stop.since}

    def _ranks(self, frame: Frame, verdict: Verdict) -> tuple[RankSample, ...]:
        pids = gpus_by_pid(frame)
        # A new process is sampled once, since its rank cannot be read after it has died.
        due = pids != self._sampled
        due |= bool(pids) and frame.time - self._sampled_at >= seconds_between_samples(verdict)
        if not self._sampling.pending:
            if not due:
                return ()
            self._sampled, self._sampled_at = pids, frame.time
        return self._sampling.call(lambda: self._sampler.sample(pids)) or ()

    def _used(self, frame: Frame) -> Mapping[RunKey, HostUsage]:
        allocation, now = frame.allocation, frame.time
        if self._metering.pending or self._meter.is_due(allocation, now):
            usage = self._metering.call(lambda: self._meter.read(allocation, now))
            if usage is not None:
                self._usage, self._metered_at = usage, now
        return self._usage if now - self._metered_at < STALE_SECONDS else {}


def gpus_by_pid(frame: Frame) -> dict[int, tuple[str, ...]]:
    """Of users' processes. A pid that /proc does not show has no owner, and is left out."""
    keys: dict[int, tuple[str, ...]] = {}
    for gpu in frame.gpus:
        for pid in dict.fromkeys(process.pid for process in gpu.processes or ()):
            if (owner := frame.allocation.owners.get(pid)) and not owner.infrastructure:
                keys[pid] = *keys.get(pid, ()), gpu.card.key
    return keys


def seconds_between_samples(verdict: Verdict) -> float:
    """Sampling starts at the first sign of waiting, so that a finding has its cause when raised."""
    alike = {card.key for one in verdict.findings if one.kind == "waiting" for card in one.gpus}
    held_up = (
        any(state == "waiting" and key not in alike for key, state in verdict.states.items())
        or any(one.kind in HELD_UP and one.kind != "waiting" for one in verdict.findings)
        or any(one.reason in _MAY_BE_HELD_UP for one in verdict.unchecked)
    )
    return HELD_UP_SECONDS if held_up else SHARED_WAIT_SECONDS if alike else QUIET_SECONDS
