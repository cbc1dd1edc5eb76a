"""Runs one detector over the GPUs of all nodes, renumbered as if they were on one node.

When all of a node's GPUs wait alike, only the other nodes show that they wait, and for whom.
"""

from collections import defaultdict, deque
from collections.abc import Container

from gpumond.model.finding import Unchecked, Verdict
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation, Hold, Job
from gpumond.model.snapshot import Frame
from gpumond.model.split import Bucket
from gpumond.report.findings import FindingLog, Holdup
from gpumond.report.names import GpuRef, name_jobs
from gpumond.report.summary import MAX_FINDINGS

_KEPT_BUCKETS = 16  # a node's verdicts are amended a bucket or two after they were given


class CrossNode:
    def __init__(self) -> None:
        self.failures: dict[Unchecked, None] = {}
        self._log = FindingLog(MAX_FINDINGS)
        self._refs: list[GpuRef] = []  # by global index
        self._cards: dict[str | None, dict[str, Card]] = {}  # by node and local Card.key
        # By global index: the time of each recent bucket's last reading, and its waiting share.
        self._shares: dict[int, deque[tuple[float, float]]] = defaultdict(
            lambda: deque(maxlen=_KEPT_BUCKETS)
        )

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
        return Frame(frame.time, tuple(gpus), Allocation(jobs))

    def add(self, time: float, verdict: Verdict) -> None:
        """A verdict on the renumbered frames."""
        self._log.add(time, verdict)
        self.failures.update((u, None) for u in verdict.unchecked if u.reason == "check_failed")
        for bucket in verdict.buckets:
            if bucket.times:
                share = bucket.times[-1], bucket.split.waiting_share
                self._shares[bucket.card.index].append(share)

    def amend(self, node: str | None, verdict: Verdict) -> Verdict:
        """Adds to a node's verdict the waiting that only the other nodes' GPUs show."""
        return verdict._replace(buckets=tuple(self._amended(node, b) for b in verdict.buckets))

    def holdups(self, kinds: Container[str]) -> list[Holdup]:
        """Those that involve more than one node."""
        found = self._log.holdups(kinds, lambda card: self._refs[card.index])
        return [holdup for holdup in found if len({ref.node for ref in holdup.refs}) > 1]

    def _amended(self, node: str | None, bucket: Bucket) -> Bucket:
        if not bucket.times:
            return bucket
        middle = bucket.times[len(bucket.times) // 2]
        shares = self._shares[self._cards[node][bucket.card.key].index]
        share = next((share for end, share in shares if end >= middle), 0)
        if share <= bucket.split.waiting_share:
            return bucket
        return bucket._replace(split=bucket.split.with_waiting(share))
