"""What one GPU did in a run."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from math import ceil

from gpumond.analysis.run.names import GpuRef
from gpumond.analysis.run.pace import Pace
from gpumond.analysis.run.stats import GpuStats, apportion, combined
from gpumond.analysis.run.steady import PAUSE_READINGS, SHORT_SECONDS, SteadyWork
from gpumond.analysis.run.timeline import Timeline
from gpumond.model.columns import chained, column_of, column_with
from gpumond.model.gpu import Values
from gpumond.model.readings import FLOPS, POWER, STEP, UTILIZATION
from gpumond.model.split import Bucket

MAX_HELD_SECONDS = 256
LOOK_BACK_SECONDS = 30  # step time and FLOP utilization are of about this much of the past
_ROUNDING = 1e-3  # seconds
_KEPT_STAYS = 16  # the longest times in one phase; a hang is among them
# In one byte for each reading, 0 where the GPU rested: the rests that may be part of a pause.
_RESTS = re.compile(rb"\A\0+|\0{%d,}|\0+\Z" % PAUSE_READINGS)

PhaseAt = Callable[[float], str | None]


@dataclass(slots=True)
class _Slice:
    phase: str | None
    start: float
    end: float
    readings: Sequence[Values] = ()
    spans: Sequence[float] = ()


class GpuSummary:
    """Sums one GPU's buckets in slices, which grow longer as the run goes on.

    A slice ends where a phase, a gap or a pause begins or ends, so that these keep their edges.
    """

    def __init__(self, ref: GpuRef) -> None:
        self.ref = ref
        self.phases: dict[str | None, SteadyWork] = defaultdict(SteadyWork)
        self.timelines = {UTILIZATION: Timeline(), POWER: Timeline()}
        self.pace = Pace()
        self.memory_total: float | None = None
        self._stays: list[_Slice] = []  # the latest comes last
        self._held: list[Bucket] = []  # of one phase and with no gap, to be summed together
        self._held_phase: str | None = None
        self._held_until = 0.0
        self._between_phases = GpuStats()  # readings that belong to the run, but to no one phase

    def add(self, time: float, bucket: Bucket, phase_at: PhaseAt, one_phase: bool) -> None:
        """`time` is when the bucket was closed."""
        if not (seconds := bucket.split.total):
            return
        phase, held = phase_at(time), self._held
        unbroken = one_phase and bucket.spans and seconds - sum(bucket.spans) <= _ROUNDING
        start = bucket.times[0] - bucket.spans[0] if unbroken else time
        follows = held and phase == self._held_phase and start <= held[-1].times[-1] + _ROUNDING
        if not (unbroken and follows):
            self._count_held()
            if not unbroken:
                self._count_buckets([bucket], time, phase_at)
                return
            settled = self._stays and self._stays[-1].phase == phase and not self._looks_back(start)
            hold = min(self.phases[phase].resolution, MAX_HELD_SECONDS) if settled else 0
            self._held_phase, self._held_until = phase, start + hold
        self._held.append(bucket)
        if time >= self._held_until:
            self._count_held()

    def finish(self, job: str | None) -> "GpuSummary":
        """`job` is the last that held it. `steady` leaves out start-up, pauses and winding down."""
        self._count_held()
        self.job = job
        self.total = combined(work.total for work in self.phases.values())
        self.total.add(self._between_phases)
        self.steady = combined(work.steady() for work in self.phases.values())
        return self

    def phase_during(self, start: float, end: float) -> str | None:
        """The phase that it stayed in for most of this time without a break, if any."""
        for stay in self._stays:
            if min(stay.end, end) - max(stay.start, start) > (end - start) / 2:
                return stay.phase
        return None

    def _count_held(self) -> None:
        if held := self._held:
            self._held = []
            self._count_buckets(held, held[-1].times[-1], None)

    def _count_buckets(self, buckets: list[Bucket], time: float, phase_at: PhaseAt | None) -> None:
        """`phase_at` is None for the held buckets, which have one phase and no gap."""
        times: list[float] = []
        spans: list[float] = []
        readings = chained([bucket.readings for bucket in buckets])
        for bucket in buckets:
            times += bucket.times
            spans += bucket.spans
        if not all(spans):  # a GPU's first reading stands for no time
            times, readings = list(compress(times, spans)), list(compress(readings, spans))
            spans = list(filter(None, spans))
        fewest = min(len(bucket.times) for bucket in buckets)
        slices = self._slices(times, spans, readings, phase_at, fewest) if readings else []
        if phase_at and ((gap := buckets[0].split.total - sum(spans)) > _ROUNDING or not slices):
            end = slices[0].start if slices else time
            slices.insert(0, _Slice(phase_at(end), end - gap, end))
        all_stats = [GpuStats.of(each.readings, each.spans) for each in slices]
        apportion(buckets, all_stats, [each.end - each.start for each in slices])
        for each, stats in zip(slices, all_stats, strict=True):
            self._count(each, stats)
        for name, timeline in self.timelines.items():
            timeline.extend(*column_with(name, readings, times, spans))
        if readings:
            self.memory_total = readings[-1].get("memory_total_bytes", self.memory_total)

    def _slices(
        self,
        times: list[float],
        spans: list[float],
        readings: Sequence[Values],
        phase_at: PhaseAt | None,
        in_bucket: int,
    ) -> list[_Slice]:
        count = len(times)
        phases = list(map(phase_at, times)) if phase_at else [self._held_phase] * count
        work, cuts = self.phases.get(phases[0]) or SteadyWork(), {0, count}
        for n in range(1, count) if phase_at else ():
            if phases[n] != phases[n - 1] or times[n] - spans[n] > times[n - 1] + _ROUNDING:
                cuts.add(n)
        resting = work.resting_utilization
        if len(busy := column_of(UTILIZATION, readings)) < count:
            busy = [values.get(UTILIZATION, 0) for values in readings]
        ran = bytes([level > resting for level in busy])
        for rest in _RESTS.finditer(ran):
            cuts.update(rest.span())
        step = ceil(work.bin_seconds * count / sum(spans) - _ROUNDING) or 1
        if work.total.split.total > SHORT_SECONDS:  # only a short run's last seconds matter
            step = max(step, in_bucket)
        cuts.update(n for n in range(step, count - step // 2, step) if ran[n] or ran[n - 1])
        return [
            _Slice(phases[a], times[a] - spans[a], times[b - 1], readings[a:b], spans[a:b])
            for a, b in pairwise(sorted(cuts))
        ]

    def _looks_back(self, time: float) -> bool:
        return len(self._stays) > 1 and time - self._stays[-1].start < LOOK_BACK_SECONDS

    def _count(self, latest: _Slice, stats: GpuStats) -> None:
        self._note_stay(latest)
        if stats.steps:
            time = latest.start
            for values, span in zip(latest.readings, latest.spans, strict=True):
                time += span
                if STEP in values:
                    self.pace.add(time, values[STEP])
        if self._looks_back(latest.start):
            self._set_aside(stats)
        self.phases[latest.phase].add(stats, len(latest.readings))

    def _set_aside(self, stats: GpuStats) -> None:
        """Takes out the readings that still tell of the phase before."""
        if stats.steps or FLOPS in stats.sums:
            flops = {FLOPS: stats.sums.pop(FLOPS)} if FLOPS in stats.sums else {}
            self._between_phases.add(GpuStats(sums=flops, steps=stats.steps))
            stats.steps = {}

    def _note_stay(self, latest: _Slice) -> None:
        stays = self._stays
        if stays and stays[-1].phase == latest.phase:
            stays[-1].end = latest.end
            return
        if len(stays) > _KEPT_STAYS:
            stays.remove(min(stays, key=lambda stay: stay.end - stay.start))
        stays.append(_Slice(latest.phase, latest.start, latest.end))
