"""What sums over time hide: ranks that take turns to be late, and one that is late only at times.

Both show in what a node's ranks do at one moment.
"""

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, groupby
from math import log
from statistics import mean
from typing import NamedTuple

from gpumond.detect import constants as c
from gpumond.detect.ranks.places import WAITS, Line, Spot, lines_of, spot_of
from gpumond.detect.ranks.rank import Rank, contrast
from gpumond.detect.ranks.track import Track
from gpumond.model.grouping import grouped
from gpumond.model.rank import Place, TaskSample


class Glimpse(NamedTuple):
    spot: Spot | None
    lines: Sequence[Line]
    polling: bool

    @classmethod
    def of(cls, task: TaskSample) -> "Glimpse":
        stack = task.stack or ()
        return cls(
            spot_of(stack) if stack else None, lines_of(stack) if stack else (), bool(task.polling)
        )


class Moment(NamedTuple):
    time: float
    node: str | None
    ranks: Mapping[Track, Glimpse]


class MomentLog:
    """A node's latest moments, and an even sample of all, so that a share favours no part."""

    def __init__(self) -> None:
        self._latest: deque[Moment] = deque(maxlen=c.MOMENTS)
        self._sample: list[Moment] = []
        self._count, self._stride = 0, 1

    def add(self, moment: Moment) -> None:
        self._latest.append(moment)
        if self._count % self._stride == 0:
            self._sample.append(moment)
        self._count += 1
        if len(self._sample) > 2 * c.MOMENTS:
            self._sample, self._stride = self._sample[::2], 2 * self._stride

    def between(self, start: float, end: float) -> list[Moment]:
        kept = self._latest if self._latest[0].time <= start else self._sample
        return [one for one in kept if start <= one.time <= end]


RankSplit = tuple[Moment, list[Track]]  # with the ranks that do not wait


class Delay(NamedTuple):
    place: Place  # of the late rank, among its samples while others wait
    waited: float  # the share of the time that this costs the others


def turns_of(ranks: Sequence[Rank], splits: Sequence[RankSplit], is_known: bool) -> Delay | None:
    """If a different rank is late from step to step, which the GPUs may have made known."""
    held = _held(splits)
    lines = Counter(spot for one, late in held for spot in _spots(one, late))
    if not lines:
        return None
    [(line, times)] = lines.most_common(1)
    there = [(one, late) for one, late in held if line in _spots(one, late)]
    if not _rotate(held, splits) or (times >= c.STILL_STACKS and not _rotate(there, splits)):
        return None
    share = len(held) / len(splits)
    # /proc is read for all ranks within a millisecond, so a rank that polls then does wait.
    polled = sum(any(its.polling for its in one.ranks.values()) for one, _ in held)
    is_seen = polled >= max(c.STILL_STACKS, c.RANK_GAP * len(splits))
    if not is_seen and (_goes_with_waiting(splits, line) or _goes_with_waiting(splits)):
        nodes = len({one.node for one, _ in splits})  # each one's late rank holds up all of them
        is_seen, share = True, 1 - (1 - share) ** nodes
    # On a crowded machine, some rank is always the last to get a core. Half of the ranks at most
    # are late at once, so theirs may be twice the mean time in the queue.
    is_costly = share - 2 * mean(rank.main.queue for rank in ranks) >= c.RANK_GAP
    if not ((is_known and times >= c.RANK_SAMPLES) or (is_seen and is_costly)):
        return None
    waiters = mean(1 - len(late) / len(one.ranks) for one, late in held)
    return Delay(line.place(times / lines.total(), False), share * waiters)


def pauses_of(ranks: Sequence[Rank], splits: Sequence[RankSplit]) -> dict[Rank, Delay]:
    """The ranks that are waited for now and then, at a line that is theirs alone.

    That line may be far out in the stack: an evaluation runs the same model as a training step.
    """
    timelines = grouped(
        (track, (late == [track], its.lines))
        for one, late in splits
        for track, its in one.ranks.items()
    )
    visitors = Counter(
        call for its in timelines.values() for call in {*chain(*(s for _, s in its))}
    )
    all_alone, in_all = sum(len(late) == 1 for _, late in splits), sum(map(len, timelines.values()))
    found = {}
    for rank in ranks:
        timeline = timelines.get(rank.track, [])
        pauses = sum(is_alone for is_alone, _ in groupby(is_alone for is_alone, _ in timeline))
        if pauses < 2:  # once may have been its turn
            continue
        stacks = [lines for is_alone, lines in timeline if is_alone]
        ours, theirs = (
            (len(stacks), len(timeline)),
            (all_alone - len(stacks), in_all - len(timeline)),
        )
        share = ours[0] / ours[1]
        is_sure = contrast(ours, theirs) >= log(len(ranks) / c.RANK_CHANCE)
        if (
            is_sure
            and share - theirs[0] / theirs[1] >= c.PAUSED
            and (place := _own_line([*filter(None, stacks)], visitors))
        ):
            found[rank] = Delay(place, share)
    return found


def _own_line(stacks: Sequence[Sequence[Line]], visitors: Mapping[Line, int]) -> Place | None:
    """The first line that most of these stacks pass through, and no other rank's do."""
    lines = Counter(call for stack in stacks for call in {*stack} if visitors[call] == 1)
    if (most := max(lines.values(), default=0)) < max(c.RANK_SAMPLES, len(stacks) / 2):
        return None
    line = next(call for call in chain(*stacks) if lines[call] >= c.STILL * most)
    return Place(*line, lines[line] / len(stacks))


def _held(splits: Sequence[RankSplit]) -> list[RankSplit]:
    return [(one, late) for one, late in splits if 0 < 2 * len(late) <= len(one.ranks)]


def splits_of(ranks: Sequence[Rank], moments: Sequence[Moment]) -> Iterator[RankSplit]:
    """A rank polls in a collective. Under NCCL it spins instead, at the job's commonest line."""
    spins = {rank.track: rank.main.runnable >= c.STILL for rank in ranks}
    # Where a stack is missing, a rank is taken to poll for what the job mostly polls for,
    # unless its own stacks show that it waits for data.
    for_peers = sum(2 * r.main.doing(*WAITS) - r.main.share(r.main.polling) for r in ranks) > 0
    joining = {r.track for r in ranks if for_peers and r.main.count("idle") <= r.main.count(*WAITS)}
    ours = [m._replace(ranks={t: its for t, its in m.ranks.items() if t in spins}) for m in moments]
    seen = Counter(its.spot for one in ours for its in one.ranks.values() if its.spot)
    usual = max(seen, key=seen.__getitem__, default=None)

    def waits(track: Track, its: Glimpse) -> bool:
        if spins[track]:
            return its.spot is None or its.spot == usual or its.spot.activity in WAITS
        return its.polling and (its.spot.activity in WAITS if its.spot else track in joining)

    for one in ours:
        known = {t: its for t, its in one.ranks.items() if its.spot or not spins[t]}
        if len(known) > 1:
            yield one._replace(ranks=known), [t for t, its in known.items() if not waits(t, its)]


def _spots(moment: Moment, tracks: Sequence[Track]) -> list[Spot]:
    spots = (moment.ranks[track].spot for track in tracks)
    return [one for one in spots if one and one.activity not in WAITS and (one.own or one.callee)]


def _rotate(held: Sequence[RankSplit], splits: Sequence[RankSplit]) -> bool:
    """No rank is among the late ones nearly always, as a straggler is."""
    moments = Counter(one.node for one, _ in splits)
    by_node = grouped((one.node, late) for one, late in held)
    # A node that is seldom held up shows too little alone, so it counts only with all the others.
    often = [its for node, its in by_node.items() if 2 * len(its) >= moments[node]]
    return all(
        max(Counter(chain(*lates)).values()) < c.ALWAYS_LATE * len(lates)
        for lates in (*often, [late for _, late in held])
    )


def _goes_with_waiting(splits: Sequence[RankSplit], line: Spot | None = None) -> bool:
    """Whether a rank is late, or at this line, significantly more often while its peers wait."""
    by_peers = grouped(
        (late in ([], [track]), its.spot == line if line else track in late)
        for one, late in splits
        for track, its in one.ranks.items()
        if its.spot
    )
    if len(by_peers) < 2 or mean(by_peers[True]) <= mean(by_peers[False]):
        return False
    alone, otherwise = ((sum(by_peers[key]), len(by_peers[key])) for key in (True, False))
    return contrast(alone, otherwise) >= -log(c.RANK_CHANCE)
