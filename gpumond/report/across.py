"""One detector over the GPUs of many nodes, as if they were one node's.

A node whose GPUs all wait alike cannot tell by itself that they wait, nor for whom.
"""

from collections import defaultdict, deque

from gpumond.model.finding import Unchecked, Verdict
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation, Hold, Job
from gpumond.model.snapshot import Frame
from gpumond.model.split import Bucket
from gpumond.report.findings import FindingLog, Holdup
from gpumond.report.place import Place, name_jobs
from gpumond.report.summary import MAX_FINDINGS

_KEPT_BUCKETS = 16  # a node's verdicts are amended a bucket or two after they were given


class Across:
    def __init__(self) -> None:
        self.failures: dict[Unchecked, None] = {}
        self._log = FindingLog(MAX_FINDINGS)
        self._places: list[Place] = []  # by the index that a GPU has here
        self._cards: dict[str | None, dict[str, Card]] = {}  # by node and the node's own key
        # By the index here: the time of each recent bucket's last reading, and its waiting share.
        self._shares: dict[int, deque[tuple[float, float]]] = defaultdict(
            lambda: deque(maxlen=_KEPT_BUCKETS)
        )

    def rename(self, node: str | None, frame: Frame) -> Frame:
        cards = self._cards.setdefault(node, {})
        for gpu in frame.gpus:
            if gpu.card.key not in cards:
                cards[gpu.card.key] = Card(len(self._places), model=gpu.card.model)
                self._places.append(Place(node, gpu.card))
        renamed = tuple(
            Job(
                name,
                tuple(Hold(cards[hold.gpu].key) for hold in job.holds if hold.gpu in cards),
                suspended=job.suspended,
            )
            for name, job in name_jobs(node, frame.allocation)
        )
        gpus = (Gpu(cards[g.card.key], g.values, g.read_at, fault=g.fault) for g in frame.gpus)
        return Frame(frame.time, tuple(gpus), Allocation(renamed))

    def add(self, time: float, verdict: Verdict) -> None:
        """A verdict on the renamed frames."""
        self._log.add(time, verdict)
        self.failures.update((u, None) for u in verdict.unchecked if u.reason == "check_failed")
        for bucket in verdict.buckets:
            if bucket.times:
                share = bucket.times[-1], bucket.split.waiting_share
                self._shares[bucket.card.index].append(share)

    def amend(self, node: str | None, verdict: Verdict) -> Verdict:
        """Adds to a node's verdict the waiting that only the other nodes' GPUs show."""
        return verdict._replace(buckets=tuple(self._amended(node, b) for b in verdict.buckets))

    def holdups(self) -> list[Holdup]:
        return list(filter(_is_wide, self._log.holdups(self._place)))

    def hangs(self) -> list[Holdup]:
        return list(filter(_is_wide, self._log.hangs(self._place)))

    def _place(self, card: Card) -> Place:
        return self._places[card.index]

    def _amended(self, node: str | None, bucket: Bucket) -> Bucket:
        if not bucket.times:
            return bucket
        middle = bucket.times[len(bucket.times) // 2]
        shares = self._shares[self._cards[node][bucket.card.key].index]
        share = next((share for end, share in shares if end >= middle), 0)
        if share <= bucket.split.waiting_share:
            return bucket
        return bucket._replace(split=bucket.split.with_waiting(share))


def _is_wide(holdup: Holdup) -> bool:
    return len({place.node for place in holdup.places}) > 1
