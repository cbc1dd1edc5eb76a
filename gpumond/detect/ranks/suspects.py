"""Which ranks hold the others up, by the host's evidence alone."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gpumond.detect import constants as c
from gpumond.detect.ranks.causes import loader_is_behind, shortage_of
from gpumond.detect.ranks.peers import Peers
from gpumond.detect.ranks.places import WAITS, Spot
from gpumond.detect.ranks.track import Rank, busy


def still_spot(rank: Rank, least: int) -> Spot | None:
    """The line that it does not leave."""
    main = rank.main
    stays = (spot for spot, times in main.spots.items() if times >= c.STILL * main.stacks)
    is_asleep = main.seconds > 0 and main.cpu < c.ASLEEP  # it cannot have moved between stacks
    return next(stays, None) if main.stacks >= least or (is_asleep and main.stacks > 1) else None


def in_other_collective(ranks: Sequence[Rank], least: int) -> list[bool] | None:
    """If all stand still in different collectives: whether each is outside the largest group.

    The same call from two lines is no mismatch while another call is, as ranks often branch.
    """
    spots = [still_spot(rank, least) for rank in ranks]
    stacked = [spot for spot, rank in zip(spots, ranks, strict=True) if rank.main.spots]
    if not all(spot and _waits(spot) for spot in stacked):
        return None
    by_call = len({spot.callee for spot in stacked if spot}) > 1
    keys = [spot and (spot.callee if by_call else spot.own) for spot in spots]
    groups = Counter(filter(None, keys)).most_common(2)
    if len(groups) < 2 or not any(spot and spot.activity == "collective" for spot in spots):
        return None
    (usual, most), (_, next_most) = groups
    return [most > next_most and key not in (usual, None) for key in keys]


def late_ranks(ranks: Sequence[Rank], peers: Sequence[Peers], least: int) -> list[bool]:
    """The plainest evidence goes first. What marks every rank marks none."""
    pairs = list(zip(ranks, peers, strict=True))

    def marks() -> Iterator[list[bool]]:
        yield [_starves(*pair) for pair in pairs]
        yield _standing_apart(ranks, least)
        yield [_is_elsewhere(*pair) for pair in pairs]
        yield [_is_held(*pair) for pair in pairs]

    return next((late for late in marks() if any(late) and not all(late)), [False] * len(ranks))


def _starves(rank: Rank, peers: Peers) -> bool:
    def counted(one: Rank) -> tuple[float, int]:
        return busy(one.loader) * one.loader.samples, one.loader.samples

    return loader_is_behind(rank, peers) and peers.exceeds(counted)


def _standing_apart(ranks: Sequence[Rank], least: int) -> list[bool]:
    """In a hang, those that have not come to where others wait."""
    spots = [still_spot(rank, least) for rank in ranks]
    groups = Counter(filter(None, spots))
    if not groups or not all(
        spot or not r.main.spots for spot, r in zip(spots, ranks, strict=True)
    ):
        return []
    # Under NCCL a rank waits at whichever line next needs the GPU's result, and spins there.
    usual, most = groups.most_common(1)[0]
    crowd = [rank for rank, spot in zip(ranks, spots, strict=True) if spot == usual]
    if 2 * most > sum(groups.values()) and all(r.main.cpu + r.main.queue >= c.STILL for r in crowd):
        return [spot not in (usual, None) for spot in spots]
    if any(_waits(spot) for spot in groups):
        return [bool(spot and not _waits(spot)) for spot in spots]
    if 2 * most > sum(groups.values()):
        return [spot not in (usual, None) for spot in spots]
    # With no majority, as in a job of two ranks, those that spin wait for those that sleep.
    asleep = [rank.main.cpu + rank.main.queue < c.ASLEEP for rank in ranks]
    spinning = [rank.main.cpu + rank.main.queue >= c.STILL for rank in ranks]
    return asleep if sum(asleep) + sum(spinning) == len(ranks) else []


def _waits(spot: Spot) -> bool:
    return spot.activity in WAITS


def _is_elsewhere(rank: Rank, peers: Peers) -> bool:
    """Its stacks are often at a line where its peers' are not, or seldom where they wait."""
    spot = peers.odd_spot
    if spot is None or _waits(spot):
        return False
    return peers.exceeds(lambda r: (r.main.spots.get(spot, 0), r.main.stacks)) or peers.exceeds(
        lambda r: (r.main.stacks - r.main.count(*WAITS), r.main.stacks)
    )


def _is_held(rank: Rank, peers: Peers) -> bool:
    """Ranks that wait for others all poll, or all spin. This one does something else."""
    main = rank.main
    if main.samples < c.STILL_STACKS or not peers.ranks:
        return False
    if peers.exceeds(lambda r: (r.main.reading + r.main.blocked, r.main.samples)):
        return True
    usual = peers.usual(lambda peer: peer.main.cpu + peer.main.queue)
    shortage = shortage_of(rank, peers)
    if usual >= c.STILL:  # they spin
        return usual - main.cpu - main.queue >= c.RANK_GAP or bool(shortage)
    # Chance gives one rank a longer queue for a while, but it gives none more work.
    longer = main.cpu + main.queue - usual
    more_work = main.cpu > c.MORE_CPU * peers.usual(lambda peer: peer.main.cpu)
    if more_work and main.doing(*WAITS) < c.STILL:
        return longer >= c.RANK_GAP
    return bool(shortage) and (shortage != "run_queue" or longer >= 2 * c.RANK_GAP)
