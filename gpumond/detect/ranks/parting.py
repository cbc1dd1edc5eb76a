"""Under a framework, all ranks are at one line of the user's. This finds where they part."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from gpumond.detect import constants as c
from gpumond.detect.ranks.places import Spot

Spots = Mapping[Spot, int]
_Branch = tuple[object, tuple[str, ...]]  # a line, and the start of a path from it


def parted(ranks: Sequence[Spots]) -> list[Spots]:
    """Each rank's spots, with no more of their paths than the frames where the ranks part."""
    branches = [_branches(spots) for spots in ranks]
    read = [one for one in zip(branches, map(_total, ranks), strict=True) if one[1]]
    spread = read[:: 1 + len(read) // c.MOST_PEERS]
    shared = {
        branch
        for own, stacks in read
        for branch in _trunk(own, stacks, [peer for peer in spread if peer[0] is not own])
    }
    named: list[Counter[Spot]] = [Counter() for _ in ranks]
    for spots, own, counts in zip(ranks, branches, named, strict=True):
        for spot, times in spots.items():
            path = _names(spot, shared, own)
            counts[spot._replace(callee=path[0] if path else spot.callee, path=path)] += times
    return list(named)


def _total(spots: Spots) -> int:
    return sum(spots.values())


def _branches(spots: Spots) -> Counter[_Branch]:
    counts: Counter[_Branch] = Counter()
    for spot, times in spots.items():
        for depth in range(1, len(spot.path) + 1):
            counts[spot.own, spot.path[:depth]] += times
    return counts


def _trunk(
    own: Counter[_Branch], stacks: int, peers: Sequence[tuple[Counter[_Branch], int]]
) -> Iterator[_Branch]:
    """The frames that a rank shares with its peers, on its way to where they seldom are."""
    usual = {
        branch: median(theirs[branch] / of for theirs, of in peers)
        for branch, times in own.items()
        if peers and times >= min(c.RANK_SAMPLES, stacks)
    }
    excess = {branch: own[branch] / stacks - share for branch, share in usual.items()}
    least = c.STILL * max(excess.values(), default=0)
    if apart := [one for one in excess if excess[one] >= least and excess[one] > usual[one]]:
        line, path = min(apart, key=lambda branch: len(branch[1]))
        yield from ((line, path[:depth]) for depth in range(1, len(path)))


def _names(spot: Spot, shared: set[_Branch], own: Counter[_Branch]) -> tuple[str, ...]:
    """The first frame that is not shared, and the next if nearly all its time is in that one.

    A collective goes by its own name, which says more.
    """
    path = spot.path
    depth = sum((spot.own, path[: n + 1]) in shared for n in range(len(path)))
    if not depth:
        return ()
    if spot.activity == "collective" or depth == len(path):
        return path[-1:]
    least = c.STILL * own[spot.own, path[: depth + 1]]
    for line, inner in own:  # outer frames come first
        is_below = line == spot.own and inner[: depth + 1] == path[: depth + 1]
        if is_below and inner[-1] != path[depth] and own[line, inner] >= least:
            return path[depth], inner[-1]
    return (path[depth],)
