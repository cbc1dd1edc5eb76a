"""One summary from the files of many nodes.

Each node has a detector of its own. One more sees all the GPUs as if they were one node's, for
a node whose GPUs all wait alike cannot tell by itself that they wait, nor for whom.
"""

from collections.abc import Callable, Iterator, Sequence

from gpumond.model.finding import Verdict
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation, Hold, Job
from gpumond.model.snapshot import Frame
from gpumond.report.history import FindingLog
from gpumond.report.nodes import Source, by_node
from gpumond.report.overlay import overlay
from gpumond.report.place import Place, name_jobs
from gpumond.report.summary import Summarizer, Summary, joined

Detect = Callable[[Frame], Verdict]


def summarize(sources: Sequence[Source], new_detector: Callable[[], Detect]) -> Summary:
    nodes = by_node(sources)
    summarizers = [Summarizer(origin, other_nodes=len(nodes) > 1) for origin, _ in nodes]
    across = _Across(new_detector())

    def follow(
        summarizer: Summarizer, node: str | None, frames: Iterator[Frame]
    ) -> Iterator[Frame]:
        detect = new_detector()
        for frame in frames:
            summarizer.add(frame, across.amend(node, detect(frame)))
            if len(nodes) > 1:
                yield across.rename(node, frame)

    streams = [follow(s, o.node, f) for s, (o, f) in zip(summarizers, nodes, strict=True)]
    for frame in overlay(streams):
        across.step(frame)
    holdups = across.log.holdups(lambda card: across.places[card.index])
    wide = [h for h in holdups if len({place.node for place in (*h.suspects, *h.waiters)}) > 1]
    return joined([summarizer.result() for summarizer in summarizers], wide)


class _Across:
    def __init__(self, detect: Detect) -> None:
        self.log = FindingLog()
        self.places: list[Place] = []  # by the index that a GPU has here
        self._detect = detect
        self._cards: dict[str | None, dict[str, Card]] = {}  # by node and the node's own key
        self._waiting: dict[str, float] = {}

    def rename(self, node: str | None, frame: Frame) -> Frame:
        cards = self._cards.setdefault(node, {})
        for gpu in frame.gpus:
            if gpu.card.key not in cards:
                cards[gpu.card.key] = Card(len(self.places), model=gpu.card.model)
                self.places.append(Place(node, gpu.card))
        renamed = tuple(
            Job(
                name,
                tuple(Hold(cards[hold.gpu].key) for hold in job.holds if hold.gpu in cards),
                suspended=job.suspended,
            )
            for name, job in name_jobs(node, frame.allocation)
        )
        gpus = tuple(Gpu(cards[gpu.card.key], gpu.values, gpu.read_at) for gpu in frame.gpus)
        return Frame(frame.time, gpus, Allocation(renamed))

    def step(self, frame: Frame) -> None:
        verdict = self._detect(frame)
        self.log.add(frame.time, verdict)
        self._waiting = dict(verdict.waiting)

    def amend(self, node: str | None, verdict: Verdict) -> Verdict:
        """The estimate that has seen the working GPUs of other nodes is the better one."""
        cards = self._cards.get(node, {})
        wider = {key: self._waiting[c.key] for key, c in cards.items() if c.key in self._waiting}
        return verdict._replace(waiting={**verdict.waiting, **wider}) if wider else verdict
