"""One summary from the files of many nodes. Each node has a detector, and one more sees all."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import inf

from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from gpumond.model.finding import IMBALANCES, Reason, Unchecked, Verdict
from gpumond.model.snapshot import Frame, Origin
from gpumond.report.cross_node import CrossNode
from gpumond.report.findings import Holdup
from gpumond.report.names import GpuRef
from gpumond.report.nodes import InputFile, by_node
from gpumond.report.overlay import overlay
from gpumond.report.summary import Summarizer, Summary

# Reasons for not judging that a holdup or a hang across nodes resolves.
_WHO_HOLDS_UP: tuple[Reason, ...] = "no_suspect", "waiting_or_lighter"
_WHETHER_HUNG: tuple[Reason, ...] = "spinning", "spin_or_work"


def summarize_node(origin: Origin, frames: Iterable[Frame], detector: Detector) -> Summary:
    summarizer = Summarizer(origin)

    def summarized_frames() -> Iterator[Frame]:
        for frame in frames:
            summarizer.add_frame(frame)
            yield frame

    for time, verdict in detector.replay(summarized_frames()):
        summarizer.add_verdict(time, verdict)
    return summarizer.result()


def summarize(sources: Sequence[InputFile], thresholds: Thresholds) -> Summary:
    streams = by_node(sources)
    if len(streams) == 1:
        return summarize_node(*streams[0], Detector(thresholds))
    cross_node = CrossNode()
    nodes = [_Node(origin, frames, Detector(thresholds), cross_node) for origin, frames in streams]
    for time, verdict in Detector(thresholds).replay(overlay([node.frames() for node in nodes])):
        cross_node.add(time, verdict)
        for node in nodes:
            node.flush(time)
    for node in nodes:
        node.flush(inf)
    return _joined([node.summarizer.result() for node in nodes], cross_node)


class _Node:
    """Holds each verdict back until the detector across nodes has judged the same time."""

    def __init__(
        self, origin: Origin, frames: Iterable[Frame], detector: Detector, cross_node: CrossNode
    ) -> None:
        self.summarizer = Summarizer(origin)
        self._name, self._frames, self._detector = origin.node, frames, detector
        self._cross_node = cross_node
        self._held: deque[tuple[float, Verdict]] = deque()

    def frames(self) -> Iterator[Frame]:
        time = 0.0
        for frame in self._frames:
            time = frame.time
            self.summarizer.add_frame(frame)
            if (verdict := self._detector.step(frame)).buckets:
                self._held.append((time, verdict))
            yield self._cross_node.renumber(self._name, frame)
        self._held.append((time, self._detector.finish()))

    def flush(self, until: float) -> None:
        while self._held and self._held[0][0] <= until:
            time, verdict = self._held.popleft()
            self.summarizer.add_verdict(time, self._cross_node.amend(self._name, verdict))


def _joined(summaries: Sequence[Summary], cross_node: CrossNode) -> Summary:
    """The phases' times are those of the first node that has any."""
    findings = [pair for each in summaries for pair in each.findings]
    holdups, hangs = cross_node.holdups(IMBALANCES), cross_node.holdups(["hang"])
    return Summary(
        tuple(origin for each in summaries for origin in each.origins),
        min((each.start for each in summaries if each.start is not None), default=None),
        max((each.end for each in summaries if each.end is not None), default=None),
        tuple(gpu for each in summaries for gpu in each.gpus),
        next((each.spans for each in summaries if each.spans), ()),
        tuple(sorted(findings, key=lambda pair: pair[1].start)),
        sum(each.findings_left_out for each in summaries),
        _deduplicated(
            holdups, (h for each in summaries for h in each.holdups), lambda h: h.suspects
        ),
        _deduplicated(hangs, (h for each in summaries for h in each.hangs), lambda h: h.refs),
        (
            *(pair for each in summaries for pair in _still_unchecked(each, holdups, hangs)),
            *((None, failure) for failure in cross_node.failures),
        ),
    )


def _deduplicated(
    wide: Sequence[Holdup], local: Iterable[Holdup], gpus: Callable[[Holdup], Iterable[GpuRef]]
) -> tuple[Holdup, ...]:
    """Drops a node's holdup if a cross-node one overlaps it in time and shares a GPU."""

    def overlap(a: Holdup, b: Holdup) -> bool:
        return a.start < b.end and b.start < a.end and not {*gpus(a)}.isdisjoint(gpus(b))

    return *wide, *(own for own in local if not any(overlap(own, other) for other in wide))


def _still_unchecked(
    summary: Summary, holdups: Sequence[Holdup], hangs: Sequence[Holdup]
) -> Iterator[tuple[str | None, Unchecked]]:
    """What a node could not judge, without the GPUs that the other nodes explain."""
    hung = {ref for hang in hangs for ref in hang.refs}
    explained = set()
    for gpu in summary.gpus:
        wide = [each for each in (*holdups, *hangs) if gpu.ref in each.refs]
        if wide and sum(each.waited for each in wide) >= gpu.total.waiting / 2:
            explained.add(gpu.ref)
    answers = dict.fromkeys(_WHO_HOLDS_UP, explained) | dict.fromkeys(_WHETHER_HUNG, hung)
    for node, unchecked in summary.unchecked:
        answered = answers.get(unchecked.reason, ())
        gpus = tuple(card for card in unchecked.gpus if GpuRef(node, card) not in answered)
        if gpus or not unchecked.gpus:
            yield node, unchecked._replace(gpus=gpus)
