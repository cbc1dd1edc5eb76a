"""The seconds that each process spent in each stack, in memory that does not grow with the run."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from gpumond.analysis.stack_time.work import Work, work_of
from gpumond.detect.constants import LAPSE_SECONDS
from gpumond.detect.ranks.places import since_start, spot_of
from gpumond.model.rank import Diagnosis, Place, RankSample, Stack, TaskSample

FEWEST_SAMPLES = 10  # with fewer, a share could be off by over 30 points
MAX_STACKS = 400  # of one rank, and as many lines
MAX_EXITED = 64  # ranks of one node; those that lived longest are kept

K = TypeVar("K")


class Line(NamedTuple):
    work: Work
    place: Place


class StackTimes:
    """Of a rank's main thread, or of its loader workers together.

    Stacks are not taken at an even pace, so each stands for the time that is nearer to it than to
    any other.
    """

    def __init__(self, rank: Diagnosis, in_loader: bool) -> None:
        self.rank, self.in_loader = rank, in_loader
        self.stacks: dict[Stack, float] = defaultdict(float)
        self.lines: dict[Line, float] = defaultdict(float)
        self.samples = 0
        self.moments = 0  # at which a stack of any rank of its node was taken
        self.seconds = self._squares = 0.0
        self._seen: float | None = None
        self._last: Sequence[Stack] = ()
        self._before = self._after = 0.0  # the seconds on each side of `_last`, not yet counted

    @property
    def even_samples(self) -> float:
        """How many evenly spaced samples would tell as much (Kish's effective sample size)."""
        return min(self.samples, self.seconds**2 / self._squares) if self._squares else 0

    def add(self, time: float, tasks: Sequence[TaskSample]) -> None:
        if self._seen is not None and time - self._seen < LAPSE_SECONDS:
            self._after += max(0, time - self._seen)
        self._seen = time if tasks else None
        if stacks := [task.stack or () for task in tasks if task.stack or task.refusal]:
            nearer = self._after / 2 if self._last else self._after
            self._after -= nearer
            self.close()
            self._last, self._before = stacks, nearer
            self.samples += sum(map(bool, stacks))

    def close(self) -> None:
        """Counts the time of the latest stacks."""
        for taken in self._last if self._before + self._after else ():
            seconds = (self._before + self._after) / len(self._last)
            stack, line = _parsed(taken, self.in_loader)
            self.stacks[stack] += seconds
            self.lines[line] += seconds
            self.seconds += seconds
            self._squares += seconds**2
        self._before = self._after = 0
        thin(self.stacks, MAX_STACKS, outermost_first)
        thin(self.lines, MAX_STACKS, lambda line: line.work)


class StackLog:
    """Of one node."""

    def __init__(self, node: str | None, loaders: bool = True) -> None:
        self._node, self._loaders = node, loaders
        self._ranks: dict[int, tuple[StackTimes, StackTimes]] = {}  # by pid

    def add(self, time: float, samples: Sequence[RankSample]) -> None:
        ranks = self._ranks
        alive = {one.main.pid: one for one in samples if one.main.state != "gone"}
        any_stack = any(task.stack for one in samples for task in (one.main, *one.loaders))
        for pid, sample in alive.items():
            if pid not in ranks:
                # A launcher passes for the program until it has started the ranks.
                parent = None if sample.parent in alive else ranks.get(sample.parent or 0)
                if parent and parent[0].samples < FEWEST_SAMPLES:
                    del ranks[parent[0].rank.pid]
                who = Diagnosis(pid, node=self._node)
                ranks[pid] = StackTimes(who, False), StackTimes(who, True)
            loaders = sample.loaders if self._loaders else ()
            for times, tasks in zip(ranks[pid], ([sample.main], loaders), strict=True):
                if sample.rank not in (None, times.rank.rank):
                    times.rank = times.rank._replace(rank=sample.rank)
                times.add(time, tasks)
                times.moments += any_stack
        if alive and len(ranks) > len(alive) + MAX_EXITED:
            exited = sorted(ranks.keys() - alive, key=lambda pid: ranks[pid][0].moments)
            for pid in exited[:-MAX_EXITED]:
                del ranks[pid]

    def result(self) -> list[StackTimes]:
        found = [times for both in self._ranks.values() for times in both if times.samples]
        for times in found:
            times.close()
        return found


def thin(seconds: dict[K, float], most: int, order: Callable[[K], Any]) -> None:
    """Joins the rarest in pairs of neighbours, until there are `most` at most.

    One of a pair takes the time of both, by a draw in proportion to their times. So the total
    stays, and on average so does every share, even of work that begins late in a long run.
    """
    while len(seconds) > most:
        rare = sorted(sorted(seconds, key=seconds.__getitem__)[: len(seconds) // 2], key=order)
        draw = random.Random(sum(seconds.values()))  # the same input gives the same report
        for pair in zip(rare[::2], rare[1::2], strict=False):
            times = [seconds.pop(key) for key in pair]
            seconds[draw.choices(pair, times)[0]] = sum(times)


def outermost_first(stack: Stack) -> Stack:
    return stack[::-1]


@lru_cache(maxsize=4096)  # which also lets ranks share one copy of a stack
def _parsed(stack: Stack, in_loader: bool) -> tuple[Stack, Line]:
    stack = since_start(stack)
    return stack, Line(work_of(stack, in_loader), spot_of(stack).place(0, in_loader))
