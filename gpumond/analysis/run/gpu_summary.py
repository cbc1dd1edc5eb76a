"""What one GPU did in a run."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from gpumond.analysis.run.names import GpuRef
from gpumond.analysis.run.pace import Pace
from gpumond.analysis.run.stats import GpuStats, apportion, combined
from gpumond.analysis.run.steady import SteadyWork
from gpumond.analysis.run.timeline import Timeline
from gpumond.model.gpu import Values
from gpumond.model.readings import FLOPS, POWER, STEP, UTILIZATION
from gpumond.model.split import Bucket

MAX_SLICE_SECONDS = 5  # half of a bucket
MAX_JOINED_SECONDS = 256
LOOK_BACK_SECONDS = 30  # step time and FLOP utilization are of about this much of the past
_ROUNDING = 1e-3  # seconds
_KEPT_STAYS = 16  # the longest times in one phase; a hang is among them

PhaseAt = Callable[[float], str | None]


@dataclass(slots=True)
class _Slice:
    phase: str | None
    start: float
    end: float
    readings: list[Values] = field(default_factory=list)
    spans: list[float] = field(default_factory=list)
    buckets: GpuStats = field(default_factory=GpuStats)  # the time and energy of those it joins


class GpuSummary:
    """Cuts one GPU's buckets into slices that are short enough for phases and timelines.

    Once a timeline's points are longer than a bucket, buckets are joined instead, though never
    an idle one with a busy one, so that pauses keep their edges.
    """

    def __init__(self, ref: GpuRef) -> None:
        self.ref = ref
        self.phases: dict[str | None, SteadyWork] = defaultdict(SteadyWork)
        self.timelines = {UTILIZATION: Timeline(), POWER: Timeline()}
        self.pace = Pace()
        self.memory_total: float | None = None
        self._stays: list[_Slice] = []  # the latest comes last
        self._joined: _Slice | None = None
        self._between_phases = GpuStats()  # readings that belong to the run, but to no one phase

    def add(self, time: float, bucket: Bucket, phase_at: PhaseAt, one_phase: bool) -> None:
        """`time` is when the bucket was closed."""
        if not (seconds := bucket.split.total):
            return
        if bucket.readings:
            self.memory_total = bucket.readings[-1].get("memory_total_bytes", self.memory_total)
        width = min(self.timelines[UTILIZATION].width, MAX_JOINED_SECONDS)
        gap = seconds - sum(bucket.spans)
        small = max(seconds, 2 * MAX_SLICE_SECONDS) < width
        if small and one_phase and gap <= _ROUNDING and _is_even(bucket):
            self._join(bucket, phase_at(time), width)
            return
        self._end_joined()
        slices = self._slices(bucket, phase_at)
        if gap > _ROUNDING or not slices:
            end = slices[0].start if slices else time
            slices.insert(0, _Slice(phase_at(end), end - gap, end))
        all_stats = [GpuStats.of(each.readings, each.spans) for each in slices]
        apportion(bucket, all_stats, [each.end - each.start for each in slices])
        for each, stats in zip(slices, all_stats, strict=True):
            self._count(each, stats)

    def finish(self, job: str | None) -> "GpuSummary":
        """`job` is the last that held it. `steady` leaves out start-up, pauses and winding down."""
        self._end_joined()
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

    def _join(self, bucket: Bucket, phase: str | None, width: float) -> None:
        start, end, last = bucket.times[0] - bucket.spans[0], bucket.times[-1], self._joined
        alike = last and (phase, not bucket.split.busy) == (last.phase, not last.buckets.busy)
        if last and (not alike or start > last.end + _ROUNDING):
            self._end_joined()
        joined = self._joined = self._joined or _Slice(phase, start, end)
        joined.end = end
        joined.readings += bucket.readings
        joined.spans += bucket.spans
        unsplit = bucket.split.working if bucket.unsplit else 0
        joined.buckets.add(GpuStats(bucket.split, bucket.energy_joules, unsplit=unsplit))
        if end // width > joined.start // width:
            self._end_joined()

    def _end_joined(self) -> None:
        if joined := self._joined:
            stats = GpuStats.of(joined.readings, joined.spans)
            stats.add(joined.buckets)
            self._count(joined, stats)
            self._joined = None

    def _count(self, latest: _Slice, stats: GpuStats) -> None:
        self._note_stay(latest)
        if stats.steps:
            time = latest.start
            for values, span in zip(latest.readings, latest.spans, strict=True):
                time += span
                if STEP in values:
                    self.pace.add(time, values[STEP])
        if len(self._stays) > 1 and latest.start - self._stays[-1].start < LOOK_BACK_SECONDS:
            self._set_aside(stats)
        self.phases[latest.phase].add(stats, len(latest.readings))
        for name, timeline in self.timelines.items():
            if (mean := stats.mean(name)) is not None:
                timeline.add(latest.start, latest.end, mean)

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

    def _slices(self, bucket: Bucket, phase_at: PhaseAt) -> list[_Slice]:
        longest = min(self.timelines[UTILIZATION].width / 2, MAX_SLICE_SECONDS)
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


def _is_even(bucket: Bucket) -> bool:
    """Whether all its readings count, and no pause begins or ends with one of its halves."""
    ran = [values.get(UTILIZATION) for values in bucket.readings]
    half = len(ran) // 2
    return bool(ran) and all(bucket.spans) and (not half or any(ran[:half]) == any(ran[half:]))
