"""Ranks whose time goes alike, and their shares of it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from math import log, sqrt
from typing import TypeVar

from gpumond.analysis.stack_time.log import FEWEST_SAMPLES, Line, StackTimes, outermost_first, thin
from gpumond.analysis.stack_time.work import Work
from gpumond.detect.ranks.rank import contrast
from gpumond.model.grouping import grouped
from gpumond.model.rank import Stack

FEWEST_TO_COMPARE = 4  # with fewer, a rank would pass for like any other
MOST_TO_COMPARE = 500  # so that a long run does not part ranks that differ by a few points
ODDS = 1000  # against parting a share of two like ranks by chance
TOP_LINES = 10
MAX_GROUP_STACKS = 2000

K = TypeVar("K")


class TimeGroup:
    def __init__(self, first: StackTimes, seconds: Mapping[Hashable, float]) -> None:
        self.members, self.in_loader = [first], first.in_loader
        self.seconds, self._pooled = first.seconds, first.even_samples
        self._compared = _sums(seconds.items())
        self._usual = tuple(seconds)  # the kinds of work and the lines of its best known rank

    def take(self, one: StackTimes, seconds: Mapping[Hashable, float], limit: float) -> bool:
        """Adds a rank, unless one of its shares differs from the group's by more than chance."""
        own, pooled = min(one.even_samples, MOST_TO_COMPARE), min(self._pooled, MOST_TO_COMPARE)
        for key in (*seconds, *self._usual):
            share, usual = seconds.get(key, 0) / one.seconds, self._compared[key] / self.seconds
            if contrast((share * own, own), (usual * pooled, pooled)) > limit:
                return False
        self.members.append(one)
        self.seconds += one.seconds
        self._pooled += one.even_samples
        for key, more in seconds.items():
            self._compared[key] += more
        return True

    @property
    def samples(self) -> int:
        return sum(one.samples for one in self.members)

    @property
    def margin(self) -> float | None:
        """Of a share, 19 times in 20. It is None where there are too few samples for shares.

        Ranks move in step, so stacks that were taken at one moment count as one.
        """
        even = min(self._pooled, max(one.moments for one in self.members))
        compared = self.members[0].even_samples >= FEWEST_TO_COMPARE
        return 1 / sqrt(even) if compared and even >= FEWEST_SAMPLES else None

    def shares(self) -> list[tuple[Work, float]]:
        return self._largest((line.work, seconds) for line, seconds in self._lines())

    def top_lines(self) -> list[tuple[Line, float]]:
        """A line that was seen only once has no share to speak of."""
        first: dict[Hashable, Line] = {}
        lines = self._largest(
            (first.setdefault(_position(line), line), seconds)
            for line, seconds in self._lines()
            if line.work != "idle" and (line.place.own or line.place.callee)
        )
        return [(line, share) for line, share in lines if share * self._pooled > 1.5][:TOP_LINES]

    def stacks(self) -> dict[Stack, float]:
        """The seconds of all its ranks in each stack."""
        seconds = _sums(pair for one in self.members for pair in one.stacks.items())
        thin(seconds, MAX_GROUP_STACKS, outermost_first)
        return seconds

    def _lines(self) -> Iterable[tuple[Line, float]]:
        return (pair for one in self.members for pair in one.lines.items())

    def _largest(self, pairs: Iterable[tuple[K, float]]) -> list[tuple[K, float]]:
        sums = sorted(_sums(pairs).items(), key=lambda pair: -pair[1]) if self.margin else []
        return [(key, seconds / self.seconds) for key, seconds in sums]


def time_groups(
    ranks: Iterable[StackTimes], apart: Callable[[StackTimes], Hashable] = lambda _: None
) -> list[TimeGroup]:
    """Main threads come before loaders, and a small group before a large one.

    Ranks for which `apart` differs are never in one group.
    """
    # The best known go first, so that the others are compared with them.
    ranks = sorted(ranks, key=lambda one: -one.even_samples)
    kinds = grouped(
        ((one.in_loader, one.even_samples >= FEWEST_TO_COMPARE, apart(one)), one) for one in ranks
    )
    found: list[TimeGroup] = []
    for (_, comparable, _), members in kinds.items():
        groups: list[TimeGroup] = []
        for one in members:
            lines = one.lines.items() if comparable else ()
            seconds = _sums((key, s) for line, s in lines for key in (line.work, _position(line)))
            if not any(group.take(one, seconds, log(ODDS * len(members))) for group in groups):
                groups.append(TimeGroup(one, seconds))
        found += groups

    def order(group: TimeGroup) -> tuple[bool, bool, int, int]:
        lowest = min(one.rank.rank or 0 for one in group.members)
        return group.in_loader, not group.margin, len(group.members), lowest

    return sorted(found, key=order)


def _position(line: Line) -> Hashable:
    """A file's folder may differ between nodes."""
    own = line.place.own
    own = own and own._replace(file=own.file.rpartition("/")[2])
    return line.work, line.place._replace(own=own)


def _sums(pairs: Iterable[tuple[K, float]]) -> dict[K, float]:
    sums: dict[K, float] = defaultdict(float)
    for key, seconds in pairs:
        sums[key] += seconds
    return sums
