"""Folds a node's frames into a summary, in memory that does not grow with the run."""

from collections.abc import Sequence
from typing import NamedTuple

from gpumond.model.finding import Finding, Verdict
from gpumond.model.job import Allocation
from gpumond.model.snapshot import Frame, Origin
from gpumond.report.history import FindingLog, Holdup
from gpumond.report.place import Place, name_jobs
from gpumond.report.track import Track, Tracker

MAX_PHASES, OTHER_PHASES = 100, "(other phases)"
MAX_SPANS = 1000  # of phases, for the charts; beyond that, the longest are kept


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
    def __init__(self, origin: Origin, other_nodes: bool = False) -> None:
        self._origin, self._other_nodes = origin, other_nodes
        self._start: float | None = None
        self._end: float | None = None
        self._gpus: dict[str, Tracker] = {}
        self._phases: set[str | None] = {None}
        self._phase: str | None = None
        self._spans: list[Span] = []
        self._log = FindingLog()
        self._allocation = Allocation()
        self._jobs: dict[str, str] = {}  # by Card.key

    def add(self, frame: Frame, verdict: Verdict) -> None:
        """A frame with no GPU marks a break: the time until the next one is nobody's."""
        self._log.add(frame.time, verdict)
        phase = self._enter(frame)
        if not frame.gpus:
            for tracker in self._gpus.values():
                tracker.last = None
        if frame.allocation != self._allocation:
            self._allocation = frame.allocation
            for name, job in name_jobs(self._origin.node, frame.allocation):
                self._jobs.update((hold.gpu, name) for hold in job.holds)
        alone = len(frame.gpus) == 1 and not self._other_nodes
        for gpu in frame.gpus:
            key = gpu.card.key
            if key not in self._gpus:
                self._gpus[key] = Tracker(Place(self._origin.node, gpu.card))
            self._gpus[key].add(frame.time, phase, gpu.values, _waiting(verdict, key, alone))

    def result(self) -> Summary:
        node = self._origin.node
        # A profile also records the free GPUs, in case the program turns to them.
        keys = (self._origin.command and self._gpus.keys() & self._jobs) or self._gpus.keys()
        tracks = [self._gpus[key].track(self._jobs.get(key)) for key in keys]
        findings = [f for f in self._log.findings() if any(card.key in keys for card in f.gpus)]
        tracks.sort(key=lambda track: track.place.card.index)
        return Summary(
            (self._origin,),
            self._start,
            self._end,
            tuple(tracks),
            tuple(self._spans),
            tuple((node, finding) for finding in findings),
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


def _waiting(verdict: Verdict, key: str, alone: bool) -> float | None:
    share = verdict.waiting.get(key)
    if share is None:
        return 0 if verdict.states.get(key) == "working" else None
    if alone and share < 1:
        # With no peer in sight, only plain spinning can be told from lighter work.
        return 0 if share < 0.1 else None
    return share
