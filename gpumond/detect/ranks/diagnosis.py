"""Puts suspects, causes and places together."""

from collections.abc import Sequence

from gpumond.detect import constants as c
from gpumond.detect.ranks.causes import Cause, cause_of, common_shortage, loader_is_behind
from gpumond.detect.ranks.peers import Peers
from gpumond.detect.ranks.places import Spot
from gpumond.detect.ranks.suspects import in_other_collective, late_ranks
from gpumond.detect.ranks.tally import Tally
from gpumond.detect.ranks.track import Rank
from gpumond.model.rank import Diagnosis, Place


def diagnose(ranks: Sequence[Rank], blamed: Sequence[bool], hung: bool) -> list[Diagnosis]:
    """`blamed` are those whose GPUs stand out. If the job has `hung`, one stack shows enough."""
    peers = [Peers(rank, ranks) for rank in ranks]
    least = 1 if hung else c.STILL_STACKS
    halted = [rank.stopped or rank.gone for rank in ranks]
    mismatch = None if any(halted) else in_other_collective(ranks, least)
    if any(halted) and (hung or not any(blamed)):
        suspects = [one and not all(halted) for one in halted]
    elif mismatch and (any(mismatch) or not any(blamed)):
        suspects = mismatch
    else:
        suspects = list(blamed) if any(blamed) else late_ranks(ranks, peers, least)
    found = []
    for rank, others, suspect in zip(ranks, peers, suspects, strict=True):
        if suspect:
            cause = Cause("other_collective") if mismatch else cause_of(rank, others)
            # Under NCCL its peers have left their collective's call, and spin further on.
            if not cause.name and rank.main.doing("collective") >= c.STILL:
                cause = Cause("other_collective")
        elif rank.stopped or rank.gone or (not any(suspects) and _is_stuck(rank, others)):
            cause = cause_of(rank, Peers(rank, [rank]))
        elif not any(suspects) and (shortage := common_shortage(rank, others)):
            cause = Cause("short_of_cpu", False, shortage)
        else:
            cause = Cause()
        found.append(describe(rank, suspect, cause, others.odd_spot if suspect else None))
    return found


def _is_stuck(rank: Rank, peers: Peers) -> bool:
    """As when storage fails all ranks alike, so that none stands out."""
    main = rank.main
    if main.samples >= c.RANK_SAMPLES and main.share(main.reading) >= c.STILL:
        return True
    starved = main.stacks >= c.RANK_SAMPLES and main.doing("idle") >= c.SATURATED
    return starved and loader_is_behind(rank, peers)


def describe(rank: Rank, suspect: bool, cause: Cause, spot: Spot | None = None) -> Diagnosis:
    place = _place(rank.loader, None, True) if cause.in_loader else None
    return Diagnosis(
        rank.last.main.pid,
        rank.last.rank,
        suspect=suspect,
        cause=cause.name,
        place=place or _place(rank.main, spot, False),
        in_loader=cause.in_loader,
        shortage=cause.shortage,
        restricted=rank.restricted,
        node=rank.last.node,
    )


def _place(tally: Tally, spot: Spot | None, in_loader: bool) -> Place | None:
    """A line counts with all that it calls, and is named with what it calls most."""
    spots = {s: n for s, n in tally.spots.items() if s.own or s.callee}
    spots = {s: n for s, n in spots.items() if not (in_loader and s.activity == "idle")}

    def at_line(one: Spot) -> int:
        return sum(n for s, n in spots.items() if s.own == one.own) if one.own else spots[one]

    if spot is None or spot not in spots:
        spot = max(spots, key=lambda one: (at_line(one), spots[one]), default=None)
    return spot and spot.place(at_line(spot) / tally.stacks, in_loader)
