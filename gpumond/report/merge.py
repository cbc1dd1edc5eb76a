"""One summary from the files of many nodes. Each node has a detector, and one more sees all."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import inf
from typing import Protocol

from gpumond.model.finding import Reason, Unchecked, Verdict
from gpumond.model.snapshot import Frame, Origin
from gpumond.report.across import Across
from gpumond.report.findings import Holdup
from gpumond.report.nodes import Source, by_node
from gpumond.report.overlay import overlay
from gpumond.report.place import Place
from gpumond.report.summary import Summarizer, Summary

# What a node cannot tell by itself, and a holdup or a hang across nodes can.
_WHO_HOLDS_UP: tuple[Reason, ...] = "no_suspect", "waiting_or_lighter"
_WHETHER_HUNG: tuple[Reason, ...] = "spinning", "spin_or_work"


class Detector(Protocol):
    def replay(self, frames: Iterable[Frame]) -> Iterator[tuple[float, Verdict]]: ...
    def step(self, frame: Frame) -> Verdict: ...
    def finish(self) -> Verdict: ...


def summarize_node(origin: Origin, frames: Iterable[Frame], detector: Detector) -> Summary:
    summarizer = Summarizer(origin)

    def noted() -> Iterator[Frame]:
        for frame in frames:
            summarizer.add_frame(frame)
            yield frame

    for time, verdict in detector.replay(noted()):
        summarizer.add_verdict(time, verdict)
    return summarizer.result()


def summarize(sources: Sequence[Source], new_detector: Callable[[], Detector]) -> Summary:
    streams = by_node(sources)
    if len(streams) == 1:
        return summarize_node(*streams[0], new_detector())
    across = Across()
    nodes = [_Node(origin, frames, new_detector(), across) for origin, frames in streams]
    for time, verdict in new_detector().replay(overlay([node.follow() for node in nodes])):
        across.add(time, verdict)
        for node in nodes:
            node.settle(time)
    for node in nodes:
        node.settle(inf)
    return _joined([node.summarizer.result() for node in nodes], across)


class _Node:
    """Holds each verdict back until the detector across nodes has judged the same time."""

    def __init__(
        self, origin: Origin, frames: Iterable[Frame], detector: Detector, across: Across
    ) -> None:
        self.summarizer = Summarizer(origin)
        self._name, self._frames, self._detector = origin.node, frames, detector
        self._across = across
        self._held: deque[tuple[float, Verdict]] = deque()

    def follow(self) -> Iterator[Frame]:
        time = 0.0
        for frame in self._frames:
            time = frame.time
            self.summarizer.add_frame(frame)
            if (verdict := self._detector.step(frame)).buckets:
                self._held.append((time, verdict))
            yield self._across.rename(self._name, frame)
        self._held.append((time, self._detector.finish()))

    def settle(self, until: float) -> None:
        while self._held and self._held[0][0] <= until:
            time, verdict = self._held.popleft()
            self.summarizer.add_verdict(time, self._across.amend(self._name, verdict))


def _joined(summaries: Sequence[Summary], across: Across) -> Summary:
    """The first node with phases gives their times."""
    findings = [pair for each in summaries for pair in each.findings]
    holdups, hangs = across.holdups(), across.hangs()
    return Summary(
        tuple(origin for each in summaries for origin in each.origins),
        min((each.start for each in summaries if each.start is not None), default=None),
        max((each.end for each in summaries if each.end is not None), default=None),
        tuple(track for each in summaries for track in each.tracks),
        next((each.spans for each in summaries if each.spans), ()),
        tuple(sorted(findings, key=lambda pair: pair[1].start)),
        sum(each.findings_left_out for each in summaries),
        _widest(holdups, (h for each in summaries for h in each.holdups), lambda h: h.suspects),
        _widest(hangs, (h for each in summaries for h in each.hangs), lambda h: h.places),
        (
            *(pair for each in summaries for pair in _still_open(each, holdups, hangs)),
            *((None, failure) for failure in across.failures),
        ),
    )


def _widest(
    across: Sequence[Holdup], local: Iterable[Holdup], whose: Callable[[Holdup], Iterable[Place]]
) -> tuple[Holdup, ...]:
    """A node's own is left out where one across nodes has its time and one of its GPUs."""

    def is_part(own: Holdup, wide: Holdup) -> bool:
        overlap = wide.start < own.end and own.start < wide.end
        return overlap and not {*whose(own)}.isdisjoint(whose(wide))

    return *across, *(own for own in local if not any(is_part(own, wide) for wide in across))


def _still_open(
    summary: Summary, holdups: Sequence[Holdup], hangs: Sequence[Holdup]
) -> Iterator[tuple[str | None, Unchecked]]:
    """A node's open questions, without the GPUs for which the other nodes give the answer."""
    hung = {place for hang in hangs for place in hang.places}
    explained = set()
    for track in summary.tracks:
        wide = [each for each in (*holdups, *hangs) if track.place in each.places]
        if wide and sum(each.waited for each in wide) >= track.total.waiting / 2:
            explained.add(track.place)
    answers = dict.fromkeys(_WHO_HOLDS_UP, explained) | dict.fromkeys(_WHETHER_HUNG, hung)
    for node, unchecked in summary.unchecked:
        answered = answers.get(unchecked.reason, ())
        gpus = tuple(card for card in unchecked.gpus if Place(node, card) not in answered)
        if gpus or not unchecked.gpus:
            yield node, unchecked._replace(gpus=gpus)
