"""Which ranks hold the others up, by the host's evidence alone."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import filterfalse
from math import ceil, e, log

from gpumond.detect import constants as c
from gpumond.detect.ranks.causes import loader_is_behind, shortage_of
from gpumond.detect.ranks.places import WAITS, Spot
from gpumond.detect.ranks.rank import Rank


def stacks_to_be_still(ranks: int) -> int:
    """Chance keeps one of n ranks alone at a line for k stacks with odds below n / (e n) ** k."""
    return min(c.STILL_STACKS, ceil(log(ranks / c.RANK_CHANCE, e * ranks))) if ranks else 1


def still_spots(ranks: Sequence[Rank], least: int) -> dict[Rank, Spot] | None:
    """The line that each rank with stacks does not leave. None if they may be moving.

    Among many ranks, a few always have a torn stack or too few, and those are left out.
    """
    spots, unsure = {}, 0
    for rank in ranks:
        if (main := rank.main).spots:
            spot = max(main.spots, key=main.spots.__getitem__)
            is_sure = main.stacks >= least or (main.is_asleep and main.stacks > 1)
            if is_sure and main.spots[spot] >= c.STILL * main.stacks:
                spots[rank] = spot
            else:
                unsure += 1
    return spots if len(spots) >= c.STILL * (len(spots) + unsure) else None


def in_other_collective(ranks: Sequence[Rank], least: int) -> set[Rank] | None:
    """If all stand still in different collectives: those outside the largest group.

    The same call from two lines is no mismatch while another call is, as ranks often branch.
    """
    spots = still_spots(ranks, least) or {}
    by_call = len({spot.callee for spot in spots.values()}) > 1
    keys = {rank: spot.callee if by_call else spot.own for rank, spot in spots.items()}
    groups = Counter(filter(None, keys.values())).most_common(2)
    activities = {spot.activity for spot in spots.values()}
    if len(groups) < 2 or "collective" not in activities or activities.difference(WAITS):
        return None
    (usual, most), (_, next_most) = groups
    return {rank for rank, key in keys.items() if most > next_most and key not in (usual, None)}


def with_idle_gpus(ranks: Sequence[Rank], least: int) -> set[Rank]:
    """Those that give their GPUs nothing, while the others stand still with GPUs that spin."""
    spinning = [rank for rank in ranks if (rank.gpu_busy or 0) >= c.SPINNING]
    if not spinning or still_spots(spinning, least) is None:
        return set()
    idle = (rank for rank in ranks if rank.gpu_busy is not None and rank.gpu_busy <= c.IDLE)
    return {rank for rank in idle if not _waits_on_host(rank)}


def _waits_on_host(rank: Rank) -> bool:
    main = rank.main
    return (main.doing(*WAITS) if main.spots else main.share(main.polling)) >= c.RANK_GAP


def _waits_on_gpu(rank: Rank) -> bool:
    """It spins and so does its GPU, while peers that do not wait leave theirs short of work."""
    if (rank.gpu_busy or 0) < c.SPINNING or rank.main.runnable < c.STILL:
        return False
    others = (one for one in rank.peers if one.gpu_busy is not None and not _waits_on_host(one))
    return any((one.gpu_busy or 0) <= c.SPINNING - c.RANK_GAP for one in others)


def late_ranks(ranks: Sequence[Rank], least: int) -> set[Rank]:
    """The plainest evidence goes first. A test that flags all ranks is ignored."""

    def flagged() -> Iterator[set[Rank]]:
        yield set(filter(_starves, ranks))
        yield _standing_apart(ranks, least)
        yield set(filter(_is_elsewhere, ranks))
        yield set(filter(_is_held, ranks))

    some = (late for late in flagged() if len(late) < len(ranks))
    return next(filter(None, (set(filterfalse(_waits_on_gpu, late)) for late in some)), set())


def _starves(rank: Rank) -> bool:
    return loader_is_behind(rank) and rank.exceeds(
        lambda one: (one.loader.busy * one.loader.samples, one.loader.samples)
    )


def _standing_apart(ranks: Sequence[Rank], least: int) -> set[Rank]:
    """In a hang, those that have not come to where others wait."""
    if not (spots := still_spots(ranks, least)):
        return set()
    [(usual, most)] = Counter(spots.values()).most_common(1)
    crowd = {rank for rank, spot in spots.items() if spot == usual}
    waiting = {rank for rank, spot in spots.items() if spot.activity in WAITS}
    spinning = {rank for rank in ranks if rank.main.runnable >= c.STILL}
    # Under NCCL a rank waits at whichever line next needs the GPU's result, and spins there.
    if 2 * most > len(spots) and (crowd <= spinning or not waiting):
        return spots.keys() - crowd
    if len(waiting) == len(spots) and most >= c.STILL * len(spots):
        return spots.keys() - crowd
    if waiting:
        return spots.keys() - waiting
    # With no majority, as in a job of two ranks, those that spin wait for those that sleep.
    asleep = {rank for rank in ranks if rank.main.runnable < c.ASLEEP}
    return asleep if len(asleep | spinning) == len(ranks) else set()


def _is_elsewhere(rank: Rank) -> bool:
    """Its stacks are often at a line where its peers' are not, or seldom where they wait."""
    if not (spot := rank.odd_spot) or spot.activity in WAITS:
        return False
    return rank.exceeds(lambda one: (one.main.spots.get(spot, 0), one.main.stacks)) or rank.exceeds(
        lambda one: (one.main.stacks - one.main.count(*WAITS), one.main.stacks)
    )


def _is_held(rank: Rank) -> bool:
    """Ranks that wait for others all poll, or all spin. This one does something else."""
    if rank.main.samples < c.STILL_STACKS or not rank.peers:
        return False
    if rank.exceeds(lambda one: (one.main.reading + one.main.blocked, one.main.samples)):
        return True
    usual = rank.usual(lambda one: one.main.runnable)
    longer, shortage = rank.main.runnable - usual, shortage_of(rank)
    if usual >= c.STILL:  # they spin
        return longer <= -c.RANK_GAP or bool(shortage)
    # Chance gives one rank a longer queue for a while, but it gives none more work.
    more_work = rank.main.cpu > c.MORE_CPU * rank.usual(lambda one: one.main.cpu)
    if more_work and rank.main.doing(*WAITS) < c.STILL:
        return longer >= c.RANK_GAP
    return bool(shortage) and (shortage != "run_queue" or longer >= 2 * c.RANK_GAP)
