"""What is usual among a job's ranks, to judge each against."""

from collections.abc import Callable, Sequence
from functools import cached_property
from math import log
from statistics import median

from gpumond.detect import constants as c
from gpumond.detect.ranks.places import Spot
from gpumond.detect.ranks.track import Rank


class Peers:
    """The other ranks, as one rank sees them."""

    def __init__(self, rank: Rank, ranks: Sequence[Rank]) -> None:
        spread = ranks[:: 1 + len(ranks) // c.MOST_PEERS]
        self.ranks = [other for other in spread if other is not rank and other.main.samples]
        self._job, self._rank = ranks, rank

    def usual(self, measure: Callable[[Rank], float]) -> float:
        return median(map(measure, self.ranks)) if self.ranks else 0

    def neighbours(self) -> list[Rank]:
        """All those on its node."""
        node = self._rank.last.node
        return [other for other in self._job if other.last.node == node and other is not self._rank]

    def exceeds(self, counted: Callable[[Rank], tuple[float, int]]) -> bool:
        """Whether a share of its samples is above its peers' by more than chance explains."""
        hits, samples = counted(self._rank)
        theirs = [pair for pair in map(counted, self.ranks) if pair[1]]
        if samples < c.RANK_SAMPLES or not theirs:
            return False
        share, usual = hits / samples, median(hit / of for hit, of in theirs)
        if share - usual < c.RANK_GAP:
            return False
        # A likelihood ratio, against the peers that do not stand out themselves.
        their_hits, of = map(
            sum, zip(*(p for p in theirs if p[0] / p[1] - usual < c.RANK_GAP), strict=True)
        )
        apart = _log_likelihood(hits, samples) + _log_likelihood(their_hits, of)
        alike = _log_likelihood(hits + their_hits, samples + of)
        return apart - alike >= log(len(self._job) / c.RANK_CHANCE)

    def excess(self, spot: Spot) -> float:
        """The share of its stacks at a line, beyond its peers'."""
        main, others = self._rank.main, [peer.main for peer in self.ranks if peer.main.spots]
        usual = median([other.spots.get(spot, 0) / other.stacks for other in others] or [0])
        return main.spots[spot] / main.stacks - usual

    @cached_property
    def odd_spot(self) -> Spot | None:
        """The line at which it spends the most time that its peers do not."""
        spots = self._rank.main.spots
        named = (spot for spot in spots if spot.own or spot.callee)
        return max(named, key=lambda spot: (self.excess(spot), spots[spot]), default=None)


def _log_likelihood(hits: float, samples: float) -> float:
    return sum(part * log(part / samples) for part in (hits, samples - hits) if part > 0)
