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
    if any(suspects):
        causes = [
            _late_cause(rank, others, bool(mismatch)) if suspect or halt else Cause()
            for rank, others, suspect, halt in zip(ranks, peers, suspects, halted, strict=True)
        ]
    else:
        causes = _common_causes(ranks, peers)
    return [
        describe(rank, suspect, cause, others.odd_spot if suspect else None)
        for rank, others, suspect, cause in zip(ranks, peers, suspects, causes, strict=True)
    ]


def _late_cause(rank: Rank, peers: Peers, mismatch: bool) -> Cause:
    cause = Cause() if mismatch else cause_of(rank, peers)
    # Under NCCL its peers have left their collective's call, and spin further on.
    in_collective = mismatch or rank.main.doing("collective") >= c.STILL
    return Cause("other_collective") if in_collective and not cause.name else cause


def _common_causes(ranks: Sequence[Rank], peers: Sequence[Peers]) -> list[Cause]:
    """Where no rank stands out. Peers that are all as badly off are no measure."""
    stuck = [r.stopped or r.gone or _is_stuck(r, p) for r, p in zip(ranks, peers, strict=True)]
    alike, causes = all(stuck), []
    for rank, others, is_stuck in zip(ranks, peers, stuck, strict=True):
        if is_stuck:
            causes.append(cause_of(rank, Peers(rank, [rank]) if alike else others))
        else:
            shortage = common_shortage(rank, others)
            causes.append(Cause("short_of_cpu", False, shortage) if shortage else Cause())
    return causes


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
