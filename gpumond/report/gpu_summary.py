"""What one GPU did in a run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gpumond.model.gpu import Values
from gpumond.model.readings import POWER, UTILIZATION
from gpumond.model.split import Bucket
from gpumond.report.place import Place
from gpumond.report.steady import SteadyWork
from gpumond.report.tally import Tally, combined, share_out
from gpumond.report.timeline import Timeline

MAX_PIECE_SECONDS = 5  # half of a bucket
_ROUNDING = 1e-3  # seconds

PhaseAt = Callable[[float], str | None]


class GpuSummary(NamedTuple):
    """What one GPU did."""

    place: Place
    phases: Mapping[str | None, SteadyWork]
    total: Tally
    steady: Tally  # without start-up, pauses and winding down
    timelines: Mapping[str, Timeline]
    memory_total: float | None
    job: str | None  # the last that held it


@dataclass(slots=True)
class _Piece:
    phase: str | None
    start: float
    end: float
    readings: list[Values] = field(default_factory=list)
    spans: list[float] = field(default_factory=list)


class GpuSummarizer:
    """Cuts one GPU's buckets into pieces short enough for phases and timelines, and files them."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._phases: dict[str | None, SteadyWork] = {}
        self._timelines = {UTILIZATION: Timeline(), POWER: Timeline()}
        self._memory_total: float | None = None

    def add(self, time: float, bucket: Bucket, phase_at: PhaseAt) -> None:
        """`time` is when the bucket was closed."""
        if not bucket.split.total:
            return
        pieces = self._cut(bucket, phase_at)
        gap = bucket.split.total - sum(bucket.spans)
        if gap > _ROUNDING or not pieces:
            end = pieces[0].start if pieces else time
            pieces.insert(0, _Piece(phase_at(end), end - gap, end))
        tallies = [Tally.of(piece.readings, piece.spans) for piece in pieces]
        share_out(bucket, tallies, [piece.end - piece.start for piece in pieces])
        for piece, tally in zip(pieces, tallies, strict=True):
            self._file(piece, tally)
        if bucket.readings:
            self._memory_total = bucket.readings[-1].get("memory_total_bytes", self._memory_total)

    def track(self, job: str | None) -> GpuSummary:
        total = combined(course.total for course in self._phases.values())
        steady = combined(course.steady() for course in self._phases.values())
        return GpuSummary(
            self._place, self._phases, total, steady, self._timelines, self._memory_total, job
        )

    def _cut(self, bucket: Bucket, phase_at: PhaseAt) -> list[_Piece]:
        longest = min(self._timelines[UTILIZATION].width / 2, MAX_PIECE_SECONDS)
        pieces: list[_Piece] = []
        piece = None
        for time, span, values in zip(bucket.times, bucket.spans, bucket.readings, strict=True):
            if not span:
                continue
            phase, start = phase_at(time), time - span
            if (
                piece is None
                or phase != piece.phase
                or start > piece.end + _ROUNDING
                or piece.end - piece.start >= longest
            ):
                pieces.append(piece := _Piece(phase, start, time))
            piece.end = time
            piece.readings.append(values)
            piece.spans.append(span)
        return pieces

    def _file(self, piece: _Piece, tally: Tally) -> None:
        if piece.phase not in self._phases:
            self._phases[piece.phase] = SteadyWork()
        self._phases[piece.phase].add(tally)
        for name, timeline in self._timelines.items():
            if (mean := tally.mean(name)) is not None:
                timeline.add(piece.start, piece.end, mean)
