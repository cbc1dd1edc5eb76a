"""Puts suspects, causes and places together."""

from collections.abc import Sequence
from dataclasses import replace

from gpumond.detect import constants as c
from gpumond.detect.ranks.causes import (
    SLEEPS,
    Cause,
    awaited_thread,
    cause_of,
    cpu_limit,
    has_ended,
    loader_is_behind,
)
from gpumond.detect.ranks.moments import Delay, Moment, RankSplit, pauses_of, splits_of, turns_of
from gpumond.detect.ranks.places import Spot
from gpumond.detect.ranks.rank import Rank
from gpumond.detect.ranks.suspects import (
    in_other_collective,
    late_ranks,
    stacks_to_be_still,
    with_idle_gpus,
)
from gpumond.detect.ranks.track import Tally
from gpumond.model.rank import Diagnosis, Place


def diagnose(
    ranks: Sequence[Rank], blamed: set[Rank], hung: bool, moments: Sequence[Moment]
) -> list[Diagnosis]:
    """`blamed` are those whose GPUs stand out. If the job has `hung`, one stack shows enough."""
    least = 1 if hung else stacks_to_be_still(len(ranks))
    splits = [] if hung else list(splits_of(ranks, moments))
    pauses = pauses_of(ranks, splits)
    halted = {rank for rank in ranks if rank.stopped or rank.gone}
    mismatch = None if halted else in_other_collective(ranks, least)
    if halted and (hung or not blamed):
        suspects = halted if len(halted) < len(ranks) else set()
    elif mismatch is not None:
        suspects = mismatch or blamed
    elif not (blamed or hung or pauses) and (turns := in_turns(ranks, splits)):
        return turns
    else:
        suspects = with_idle_gpus(ranks, least) or blamed or late_ranks(ranks, least) or {*pauses}
    if suspects:
        rest = [rank for rank in ranks if rank not in suspects]
        is_most = 0 < len(rest) < len(suspects)  # then the usual rank is late too, and no measure
        causes = {
            rank: _late_cause(replace(rank, job=rest) if is_most else rank, mismatch is not None)
            for rank in suspects | halted
        }
    else:
        causes = _common_causes(ranks)
    found = {rank: describe(rank, causes.get(rank, Cause()), rank in suspects) for rank in ranks}
    for rank in suspects.intersection(pauses):
        found[rank] = _paused(rank, found[rank], pauses[rank])
    return list(found.values())


def in_turns(
    ranks: Sequence[Rank], splits: Sequence[RankSplit], is_known: bool = False
) -> list[Diagnosis]:
    """Empty unless the ranks take turns to be late."""
    if not (delay := turns_of(ranks, splits, is_known)):
        return []
    alike = (describe(rank, Cause()) for rank in ranks)
    return [one._replace(place=delay.place, in_turns=True, waited=delay.waited) for one in alike]


def _paused(rank: Rank, found: Diagnosis, pause: Delay) -> Diagnosis:
    """The pauses' line, unless the odd line is this rank's alone, and holds most of their time."""
    share = pause.waited * pause.place.share
    is_apart = found.in_loader or found.cause == "slow_thread"  # its line is not the main thread's
    spot = rank.odd_spot
    least = max(share / 2, c.STILL * rank.main.spots[spot] / rank.main.stacks) if spot else 0
    if not is_apart and not (spot and rank.excess(spot) >= least):
        found = found._replace(place=pause.place._replace(share=share))
    return found._replace(waited=pause.waited)


def _late_cause(rank: Rank, mismatch: bool) -> Cause:
    cause = Cause("other_collective") if mismatch else cause_of(rank)
    # Under NCCL its peers have left their collective's call, and spin further on.
    in_collective = rank.main.doing("collective") >= c.STILL
    return Cause("other_collective") if in_collective and not cause.name else cause


def _common_causes(ranks: Sequence[Rank]) -> dict[Rank, Cause]:
    """Where no rank stands out. A limit that was set is a cause; a full machine is not."""
    stuck = list(filter(_is_stuck, ranks))
    if len(stuck) == len(ranks):  # peers that are all as badly off are no measure
        return {rank: cause_of(replace(rank, job=())) for rank in ranks}
    limits = {rank: cpu_limit(rank) for rank in ranks if rank.main.queue >= c.MOSTLY_QUEUED}
    short = {rank: Cause("short_of_cpu", False, limit) for rank, limit in limits.items() if limit}
    return short | {rank: cause_of(rank) for rank in stuck}


def _is_stuck(rank: Rank) -> bool:
    """As when storage fails all ranks alike, so that none stands out."""
    main = rank.main
    if rank.stopped or rank.gone or has_ended(rank):
        return True
    if main.samples >= c.RANK_SAMPLES and any(share(main) >= c.STILL for share in SLEEPS.values()):
        return True
    starves = max(main.doing("idle"), main.waiting_for("thread")) >= c.SATURATED
    if main.stacks < c.RANK_SAMPLES or not starves:
        return False
    return loader_is_behind(rank) or awaited_thread(replace(rank, job=())) is not None


def describe(rank: Rank, cause: Cause, suspect: bool = False) -> Diagnosis:
    track, main, loader = rank.track, rank.main, rank.loader
    place = _place(loader, None, True) if cause.in_loader else None
    if cause.thread and (place := _place(cause.thread, None, False)):
        place = place._replace(in_thread=True)
    place = place or _place(main, rank.odd_spot if suspect else None, False)
    # The owner too misses what a thread that just woke was asleep for.
    seen = main.polling + main.blocked + loader.polling + loader.blocked
    return Diagnosis(
        track.last.main.pid,
        track.last.rank,
        suspect=suspect,
        cause=cause.name,
        place=place,
        refusal=None if place else track.refusal,
        in_loader=cause.in_loader,
        shortage=cause.shortage,
        restricted=main.hidden + loader.hidden > seen,
        exited=track.exited is not None,
        node=track.last.node,
    )


def _place(tally: Tally, spot: Spot | None, in_loader: bool) -> Place | None:
    """A line counts with all that it calls, and is named with what it calls most."""
    spots = {s: n for s, n in tally.spots.items() if s.own or s.callee}
    spots = {s: n for s, n in spots.items() if not (in_loader and s.activity == "idle")}

    def at_line(one: Spot) -> int:
        if one.path:  # the ranks part inside this line
            return sum(n for s, n in spots.items() if s[:2] == one[:2])
        return sum(n for s, n in spots.items() if s.own == one.own) if one.own else spots[one]

    if spot is None or spot not in spots:
        spot = max(spots, key=lambda one: (at_line(one), spots[one]), default=None)
    if spot is None:
        return None
    further = spot.path[1] if len(spot.path) > 1 else None
    return spot.place(at_line(spot) / tally.stacks, in_loader)._replace(further=further)
