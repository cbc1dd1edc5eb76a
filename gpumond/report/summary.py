"""Folds a node's frames into a summary, in memory that does not grow with the run."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpumond.model.finding import Finding, Verdict
from gpumond.model.gpu import Values
from gpumond.model.snapshot import Frame, Origin
from gpumond.report.course import Course
from gpumond.report.history import FindingLog, Holdup
from gpumond.report.place import Place
from gpumond.report.tally import POWER, UTILIZATION, Tally, combined
from gpumond.report.timeline import Timeline

MAX_PHASES, OTHER_PHASES = 100, "(other phases)"
MAX_SPANS = 1000  # of phases, for the charts; beyond that, the longest are kept
MAX_PIECE_SECONDS = 4
# A reading stands for the time since the one before, unless it comes far later than usual.
GAP_SECONDS, GAP_INTERVALS, LONGEST_FIRST_INTERVAL = 30, 5, 600


class Track(NamedTuple):
    """What one GPU did."""

    place: Place
    phases: Mapping[str | None, Course]
    total: Tally
    timelines: Mapping[str, Timeline]
    memory_total: float | None


class Span(NamedTuple):
    phase: str
    start: float
    end: float


class Summary(NamedTuple):
    origins: tuple[Origin, ...] = ()  # one for each node
    start: float | None = None
    end: float | None = None
    tracks: tuple[Track, ...] = ()
    spans: tuple[Span, ...] = ()
    findings: tuple[tuple[str | None, Finding], ...] = ()  # each with its node
    findings_left_out: int = 0
    holdups: tuple[Holdup, ...] = ()


class Summarizer:
    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._start: float | None = None
        self._end: float | None = None
        self._gpus: dict[str, _Tracker] = {}
        self._phases: set[str | None] = {None}
        self._phase: str | None = None
        self._spans: list[Span] = []
        self._log = FindingLog()

    def add(self, frame: Frame, verdict: Verdict) -> None:
        """A frame with no GPU marks a break: the time until the next one is nobody's."""
        self._log.add(frame.time, verdict)
        phase = self._enter(frame)
        if not frame.gpus:
            for tracker in self._gpus.values():
                tracker.last = None
        for gpu in frame.gpus:
            key = gpu.card.key
            if key not in self._gpus:
                self._gpus[key] = _Tracker(Place(self._origin.node, gpu.card))
            self._gpus[key].add(frame.time, phase, gpu.values, _waiting(verdict, key))

    def result(self) -> Summary:
        node = self._origin.node
        tracks = sorted((t.track() for t in self._gpus.values()), key=lambda t: t.place.card.index)
        return Summary(
            (self._origin,),
            self._start,
            self._end,
            tuple(tracks),
            tuple(self._spans),
            tuple((node, finding) for finding in self._log.findings()),
            self._log.left_out,
            self._log.holdups(lambda card: Place(node, card)),
        )

    def _enter(self, frame: Frame) -> str | None:
        """Moves on to the frame's time, and says which phase to count it under."""
        phase = frame.phase
        if phase not in self._phases and len(self._phases) > MAX_PHASES:
            phase = OTHER_PHASES
        self._phases.add(phase)
        if self._end is None:
            self._start = self._end = frame.time
        if phase is not None and phase == self._phase:
            self._spans[-1] = Span(phase, self._spans[-1].start, frame.time)
        elif phase is not None:
            if len(self._spans) == MAX_SPANS:
                self._spans.sort(key=lambda span: span.start - span.end)
                del self._spans[MAX_SPANS // 2 :]
            self._spans.append(Span(phase, self._end, frame.time))
        self._phase, self._end = phase, frame.time
        return phase


def joined(summaries: Sequence[Summary], across: Sequence[Holdup]) -> Summary:
    """The summaries of many nodes as one. The first node with phases gives their times."""
    findings = [pair for each in summaries for pair in each.findings]
    return Summary(
        tuple(origin for each in summaries for origin in each.origins),
        min((each.start for each in summaries if each.start is not None), default=None),
        max((each.end for each in summaries if each.end is not None), default=None),
        tuple(track for each in summaries for track in each.tracks),
        next((each.spans for each in summaries if each.spans), ()),
        tuple(sorted(findings, key=lambda pair: pair[1].start)),
        sum(each.findings_left_out for each in summaries),
        (*across, *(h for each in summaries for h in each.holdups if not _within(h, across))),
    )


def _within(local: Holdup, across: Sequence[Holdup]) -> bool:
    return any(
        wide.start < local.end and local.start < wide.end and {*wide.suspects} & {*local.suspects}
        for wide in across
    )


def _waiting(verdict: Verdict, key: str) -> float | None:
    if key in verdict.waiting:
        return verdict.waiting[key]
    return {"waiting": 1.0, "working": 0.0, "idle": 0.0}.get(verdict.states.get(key, "unknown"))


class _Tracker:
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

    def track(self) -> Track:
        self._file_piece()
        total = combined(course.total for course in self._phases.values())
        return Track(self._place, self._phases, total, self._timelines, self._memory_total)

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
