"""Adds to a frame what /proc and the cgroups say: its ranks, and each job's CPU and memory."""

import math
from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

from gpumond.daemon.background import Background
from gpumond.daemon.ranks import gpus_by_pid, seconds_between_samples
from gpumond.host.procfs import Procfs
from gpumond.host.sampler import RankSampler
from gpumond.jobs.meter import Meter
from gpumond.jobs.settings import SlurmSettings
from gpumond.model.finding import Unchecked, Verdict
from gpumond.model.job import HostUsage, RunKey
from gpumond.model.rank import RankSample
from gpumond.model.snapshot import Frame

T = TypeVar("T")

STALE_SECONDS = 60.0  # twice the meter's longest interval


class Host(Protocol):
    @property
    def failures(self) -> Mapping[str, Unchecked]:
        """Of the latest reads, by their names."""

    def add_to(self, frame: Frame, verdict: Verdict) -> Frame:
        """`verdict` is the one before this frame."""


class HostWatch:
    def __init__(self, settings: SlurmSettings) -> None:
        procfs = Procfs(settings.procfs)
        self._sampler, self._meter = RankSampler(procfs, settings.cgroupfs), Meter(procfs)
        self._sampling: Background[tuple[RankSample, ...]] = Background()
        self._metering: Background[Mapping[RunKey, HostUsage]] = Background()
        self._sampled: dict[int, tuple[str, ...]] = {}
        self._sampled_at = self._metered_at = -math.inf
        self._usage: Mapping[RunKey, HostUsage] = {}
        self.failures: dict[str, Unchecked] = {}

    def add_to(self, frame: Frame, verdict: Verdict) -> Frame:
        return frame._replace(ranks=self._ranks(frame, verdict), host_usage=self._used(frame))

    def _ranks(self, frame: Frame, verdict: Verdict) -> tuple[RankSample, ...]:
        pids = gpus_by_pid(frame)
        # A new process is sampled once, since its rank cannot be read after it has died.
        due = pids != self._sampled
        due |= bool(pids) and frame.time - self._sampled_at >= seconds_between_samples(verdict)
        if not self._sampling.pending:
            if not due:
                return ()
            self._sampled, self._sampled_at = pids, frame.time
        return self._read("rank_samples", self._sampling, lambda: self._sampler.sample(pids)) or ()

    def _used(self, frame: Frame) -> Mapping[RunKey, HostUsage]:
        allocation, now = frame.allocation, frame.time
        if self._metering.pending or self._meter.is_due(allocation, now):
            usage = self._read(
                "host_usage", self._metering, lambda: self._meter.read(allocation, now)
            )
            if usage is not None:
                self._usage, self._metered_at = usage, now
        return self._usage if now - self._metered_at < STALE_SECONDS else {}

    def _read(self, name: str, background: Background[T], read: Callable[[], T]) -> T | None:
        try:
            result = background.call(read)
        except Exception as error:
            self.failures[name] = Unchecked("check_failed", detail=f"{name}: {error!r}"[:200])
            return None
        if result is not None:
            self.failures.pop(name, None)
        return result
