"""One summary from the files of many nodes. Each node has a detector, and one more sees all."""

from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from math import inf

from gpumond.analysis.run.findings import BRIEF_SECONDS, FindingLog, Holdup
from gpumond.analysis.run.joined_findings import with_slow_hardware, with_waits_once
from gpumond.analysis.run.names import GpuRef, name_jobs
from gpumond.analysis.run.summary import MAX_FINDINGS, Summarizer, Summary
from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from gpumond.history.runs.nodes import InputFile, by_node
from gpumond.history.runs.overlay import overlay
from gpumond.model.finding import (
    IMBALANCES,
    SPINS,
    UNSPLIT,
    UNSPLIT_SHARE,
    Finding,
    Unchecked,
    Verdict,
)
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation, Hold, Job
from gpumond.model.snapshot import Frame, Origin, each_poll
from gpumond.model.split import Bucket

_KEPT_BUCKETS = 16  # a node's verdicts are amended a bucket or two after they were given


class CrossNode:
    """The verdicts on the GPUs of all nodes, renumbered as if they were on one node.

    When all of a node's GPUs wait alike, only the other nodes show that they wait, and for whom.
    """

    def __init__(self) -> None:
        self.failures: dict[Unchecked, None] = {}
        self._log = FindingLog(MAX_FINDINGS)
        self._refs: list[GpuRef] = []  # by global index
        self._cards: dict[str | None, dict[str, Card]] = {}  # by node and local Card.key
        # By global index: the recent buckets that have readings.
        self._buckets: dict[int, deque[Bucket]] = defaultdict(lambda: deque(maxlen=_KEPT_BUCKETS))

    def renumber(self, node: str | None, frame: Frame) -> Frame:
        cards = self._cards.setdefault(node, {})
        for gpu in frame.gpus:
            if gpu.card.key not in cards:
                cards[gpu.card.key] = Card(len(self._refs), model=gpu.card.model)
                self._refs.append(GpuRef(node, gpu.card))
        jobs = tuple(
            Job(
                name,
                tuple(Hold(cards[hold.gpu].key) for hold in job.holds if hold.gpu in cards),
                suspended=job.suspended,
            )
            for name, job in name_jobs(node, frame.allocation)
        )
        gpus = (Gpu(cards[g.card.key], g.values, g.read_at, fault=g.fault) for g in frame.gpus)
        ranks = (
            rank._replace(node=node, gpus=tuple(cards[k].key for k in rank.gpus if k in cards))
            for rank in frame.ranks
        )
        return Frame(frame.time, tuple(gpus), Allocation(jobs), ranks=tuple(ranks))

    def add(self, time: float, verdict: Verdict) -> None:
        """A verdict on the renumbered frames."""
        self._log.add(time, verdict)
        self.failures.update((u, None) for u in verdict.unchecked if u.reason == "check_failed")
        for bucket in verdict.buckets:
            if bucket.times:
                self._buckets[bucket.card.index].append(bucket._replace(readings=()))

    def holdups(self, kinds: Container[str]) -> list[Holdup]:
        """Those that involve more than one node."""
        found = self._log.holdups(kinds, lambda card: self._refs[card.index])
        return [holdup for holdup in found if len({ref.node for ref in holdup.refs}) > 1]

    def unproven(self) -> tuple[Holdup, ...]:
        return self._log.unproven(lambda card: self._refs[card.index])

    def slow_hardware(self) -> Iterator[tuple[str | None, Finding]]:
        """Each `throttled` finding with its node, and with its card as that node knows it."""
        for finding in self._log.findings():
            if finding.kind == "throttled":
                node, card = self._refs[finding.gpus[0].index]
                yield node, finding._replace(gpus=(card,), suspects=(card,))

    def amend(self, node: str | None, bucket: Bucket) -> Bucket:
        """Adds what only the other nodes' GPUs show. What a GPU measured itself stands."""
        if not bucket.times or bucket.measured:
            return bucket
        middle = bucket.times[len(bucket.times) // 2]
        recent = self._buckets[self._cards[node][bucket.card.key].index]
        wide = next((each for each in recent if each.times[-1] >= middle), bucket)
        if (share := wide.split.waiting_share) > bucket.split.waiting_share:
            return bucket._replace(split=bucket.split.with_waiting(share), unsplit=wide.unsplit)
        return bucket._replace(unsplit=False) if bucket.unsplit and not wide.unsplit else bucket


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
    nodes = {_Node(origin, cross_node): each_poll(frames) for origin, frames in streams}
    renumbered = [node.frames(frames, Detector(thresholds)) for node, frames in nodes.items()]
    for time, verdict in Detector(thresholds).replay(overlay(renumbered)):
        cross_node.add(time, verdict)
        for node in nodes:
            node.flush(time)
    for node in nodes:
        node.flush(inf)
    return _joined([node.summarizer.result() for node in nodes], cross_node)


class _Node:
    """Holds each verdict back until the detector across nodes has judged the same time."""

    def __init__(self, origin: Origin, cross_node: CrossNode) -> None:
        self.summarizer, self._name, self._cross_node = Summarizer(origin), origin.node, cross_node
        self._held: deque[tuple[float, Verdict]] = deque()

    def frames(self, frames: Iterable[Frame], detector: Detector) -> Iterator[Frame]:
        time = 0.0
        for frame in frames:
            time = frame.time
            self.summarizer.add_frame(frame)
            if (verdict := detector.step(frame)).buckets:
                self._held.append((time, verdict))
            yield self._cross_node.renumber(self._name, frame)
        self._held.append((time, detector.finish()))

    def flush(self, until: float) -> None:
        while self._held and self._held[0][0] <= until:
            time, verdict = self._held.popleft()
            buckets = tuple(self._cross_node.amend(self._name, b) for b in verdict.buckets)
            self.summarizer.add_verdict(time, verdict._replace(buckets=buckets))


def _joined(summaries: Sequence[Summary], cross_node: CrossNode) -> Summary:
    """The phases' times are those of the first node that has any."""
    own_holdups = [holdup for each in summaries for holdup in each.holdups]
    holdups, hangs = cross_node.holdups(IMBALANCES), cross_node.holdups(["hang"])
    own_hangs = [hang for each in summaries for hang in each.hangs]
    holdups = [holdup for holdup in holdups if not _is_a_hang(holdup, own_hangs)]
    own_waits = [wait for each in summaries for wait in each.waits]
    waits = [_with_cause(wait, own_waits) for wait in cross_node.holdups(["waiting"])]
    joined = Summary(
        tuple(origin for each in summaries for origin in each.origins),
        min((each.start for each in summaries if each.start is not None), default=None),
        max((each.end for each in summaries if each.end is not None), default=None),
        tuple(gpu for each in summaries for gpu in each.gpus),
        next((each.spans for each in summaries if each.spans), ()),
        tuple(pair for each in summaries for pair in each.findings),
        sum(each.findings_left_out for each in summaries),
        _deduplicated(holdups, own_holdups, lambda one: one.suspects),
        _deduplicated(hangs, own_hangs, lambda one: one.refs),
        (
            *(pair for each in summaries for pair in _still_unchecked(each, holdups, hangs)),
            *((None, failure) for failure in cross_node.failures),
        ),
        tuple(log for each in summaries for log in each.ranks),
        unproven=(*cross_node.unproven(), *(one for each in summaries for one in each.unproven)),
        waits=_deduplicated(waits, own_waits, lambda wait: wait.refs),
        readings={ref: names for each in summaries for ref, names in each.readings.items()},
    )
    joined = with_waits_once(with_slow_hardware(joined, cross_node.slow_hardware()))
    return joined._replace(findings=tuple(sorted(joined.findings, key=lambda pair: pair[1].start)))


def _is_a_hang(holdup: Holdup, hangs: Iterable[Holdup]) -> bool:
    """Beside a node that works on, one that hangs also seems to wait for it."""
    own = (hang for hang in hangs if not {*hang.refs}.isdisjoint(holdup.waiters))
    hung = max([hang.overlap(holdup.start, holdup.end) for hang in own], default=0)
    return hung > 0 and holdup.waited - hung <= BRIEF_SECONDS


def _with_cause(wide: Holdup, local: Iterable[Holdup]) -> Holdup:
    """A node may see its own ranks take turns where the nodes together do not."""
    parts = (one for one in local if one.refs[0] in wide.refs and wide.overlap(one.start, one.end))
    return wide._replace(cause=wide.cause or next((one.cause for one in parts if one.cause), None))


def _deduplicated(
    wide: Sequence[Holdup], local: Iterable[Holdup], gpus: Callable[[Holdup], Iterable[GpuRef]]
) -> tuple[Holdup, ...]:
    """Drops a node's holdup if a cross-node one overlaps it in time and shares a GPU."""

    def overlap(a: Holdup, b: Holdup) -> bool:
        return a.overlap(b.start, b.end) > 0 and not {*gpus(a)}.isdisjoint(gpus(b))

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
    split = {g.ref for g in summary.gpus if g.total.unsplit < UNSPLIT_SHARE * g.total.busy}
    answers = {"no_suspect": explained, "spin_or_work": hung}
    answers |= dict.fromkeys(SPINS, hung) | dict.fromkeys(UNSPLIT, split)
    for node, unchecked in summary.unchecked:
        answered = answers.get(unchecked.reason, ())
        gpus = tuple(card for card in unchecked.gpus if GpuRef(node, card) not in answered)
        if gpus or not unchecked.gpus:
            yield node, unchecked._replace(gpus=gpus)
