"""What one GPU did in a run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gpumond.model.gpu import Values
from gpumond.model.readings import POWER, UTILIZATION
from gpumond.model.split import Bucket
from gpumond.report.names import GpuRef
from gpumond.report.stats import GpuStats, apportion, combined
from gpumond.report.steady import SteadyWork
from gpumond.report.timeline import Timeline

MAX_SLICE_SECONDS = 5  # half of a bucket
_ROUNDING = 1e-3  # seconds

PhaseAt = Callable[[float], str | None]


class GpuSummary(NamedTuple):
    ref: GpuRef
    phases: Mapping[str | None, SteadyWork]
    total: GpuStats
    steady: GpuStats  # without start-up, pauses and winding down
    timelines: Mapping[str, Timeline]
    memory_total: float | None
    job: str | None  # the last that held it


@dataclass(slots=True)
class _Slice:
    phase: str | None
    start: float
    end: float
    readings: list[Values] = field(default_factory=list)
    spans: list[float] = field(default_factory=list)


class GpuSummarizer:
    """Splits one GPU's buckets into slices that are short enough for phases and timelines."""

    def __init__(self, ref: GpuRef) -> None:
        self._ref = ref
        self._phases: dict[str | None, SteadyWork] = {}
        self._timelines = {UTILIZATION: Timeline(), POWER: Timeline()}
        self._memory_total: float | None = None

    def add(self, time: float, bucket: Bucket, phase_at: PhaseAt) -> None:
        """`time` is when the bucket was closed."""
        if not bucket.split.total:
            return
        slices = self._slices(bucket, phase_at)
        gap = bucket.split.total - sum(bucket.spans)
        if gap > _ROUNDING or not slices:
            end = slices[0].start if slices else time
            slices.insert(0, _Slice(phase_at(end), end - gap, end))
        all_stats = [GpuStats.of(each.readings, each.spans) for each in slices]
        apportion(bucket, all_stats, [each.end - each.start for each in slices])
        for each, stats in zip(slices, all_stats, strict=True):
            self._record(each, stats)
        if bucket.readings:
            self._memory_total = bucket.readings[-1].get("memory_total_bytes", self._memory_total)

    def result(self, job: str | None) -> GpuSummary:
        total = combined(work.total for work in self._phases.values())
        steady = combined(work.steady() for work in self._phases.values())
        return GpuSummary(
            self._ref, self._phases, total, steady, self._timelines, self._memory_total, job
        )

    def _slices(self, bucket: Bucket, phase_at: PhaseAt) -> list[_Slice]:
        longest = min(self._timelines[UTILIZATION].width / 2, MAX_SLICE_SECONDS)
        slices: list[_Slice] = []
        current = None
        for time, span, values in zip(bucket.times, bucket.spans, bucket.readings, strict=True):
            if not span:
                continue
            phase, start = phase_at(time), time - span
            if (
                current is None
                or phase != current.phase
                or start > current.end + _ROUNDING
                or current.end - current.start >= longest
            ):
                slices.append(current := _Slice(phase, start, time))
            current.end = time
            current.readings.append(values)
            current.spans.append(span)
        return slices

    def _record(self, current: _Slice, stats: GpuStats) -> None:
        if current.phase not in self._phases:
            self._phases[current.phase] = SteadyWork()
        self._phases[current.phase].add(stats)
        for name, timeline in self._timelines.items():
            if (mean := stats.mean(name)) is not None:
                timeline.add(current.start, current.end, mean)
