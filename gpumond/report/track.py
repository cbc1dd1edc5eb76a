"""What one GPU did in a run."""

from collections.abc import Mapping
from typing import NamedTuple

from gpumond.model.gpu import Values
from gpumond.report.course import Course
from gpumond.report.place import Place
from gpumond.report.tally import POWER, UTILIZATION, Tally, combined
from gpumond.report.timeline import Timeline

MAX_PIECE_SECONDS = 4
# A reading stands for the time since the one before, unless it comes far later than usual.
GAP_SECONDS, GAP_INTERVALS, LONGEST_FIRST_INTERVAL = 30, 5, 600


class Track(NamedTuple):
    """What one GPU did."""

    place: Place
    phases: Mapping[str | None, Course]
    total: Tally
    steady: Tally  # without start-up, pauses and winding down
    timelines: Mapping[str, Timeline]
    memory_total: float | None
    job: str | None  # the last that held it


class Tracker:
    """Gathers one GPU's readings into short pieces, which are cheaper to file than each reading."""

    def __init__(self, place: Place) -> None:
        self.last: float | None = None
        self._place = place
        self._interval: float | None = None
        self._piece, self._piece_end = Tally(), 0.0
        self._phase: str | None = None
        self._phases: dict[str | None, Course] = {}
        self._timelines = {UTILIZATION: Timeline(), POWER: Timeline()}
        self._memory_total: float | None = None

    def add(self, time: float, phase: str | None, values: Values, waiting: float | None) -> None:
        last, self.last = self.last, time
        if last is None or time <= last:
            return
        seconds = self._stands_for(time - last)
        if phase != self._phase or time - seconds > self._piece_end + 1e-3:
            self._file_piece()
        self._phase, self._piece_end = phase, time
        self._piece.add(values, waiting, seconds)
        self._memory_total = values.get("memory_total_bytes", self._memory_total)
        if self._piece.seconds >= min(self._timelines[UTILIZATION].width / 2, MAX_PIECE_SECONDS):
            self._file_piece()

    def track(self, job: str | None) -> Track:
        self._file_piece()
        total = combined(course.total for course in self._phases.values())
        steady = combined(course.steady() for course in self._phases.values())
        return Track(
            self._place, self._phases, total, steady, self._timelines, self._memory_total, job
        )

    def _stands_for(self, elapsed: float) -> float:
        usual, self._interval = self._interval, elapsed
        if usual is None:
            return min(elapsed, LONGEST_FIRST_INTERVAL)
        return usual if elapsed > max(GAP_SECONDS, GAP_INTERVALS * usual) else elapsed

    def _file_piece(self) -> None:
        piece, self._piece = self._piece, Tally()
        if not piece.seconds:
            return
        if self._phase not in self._phases:
            self._phases[self._phase] = Course()
        self._phases[self._phase].add(piece)
        for name, timeline in self._timelines.items():
            if (mean := piece.mean(name)) is not None:
                timeline.add(self._piece_end - piece.seconds, self._piece_end, mean)
