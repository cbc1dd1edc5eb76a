"""Names the ranks that the others wait for.

A collective ends for all ranks together, so the one that arrives last spends least time in it.
That needs no agreement between the nodes' clocks.
"""

from collections.abc import Sequence
from statistics import fmean, median
from typing import Literal, NamedTuple

from gpumond.traces.split import Rank

MIN_WAIT = 0.05  # of a step; ranks of a healthy job differ by a few percent
APART = 0.5  # of that wait must lie between the late ranks and the next, or they are just a tail
USUALLY = 0.75  # of the steps; by chance, one of two ranks is last in half of them
IN_STEP = 1.5  # ranks that wait for each other take equally long, but for the trace's edges
COMPLETE = 0.9  # of the others' collectives; with fewer, less time in them proves nothing

Doubt = Literal[
    "repeated_rank", "too_few", "unlike_steps", "no_gap", "overlapped", "unlike_collectives"
]


class SeldomLast(NamedTuple):
    rank: int | None
    times: int
    steps: int


class Stragglers(NamedTuple):
    late: Sequence[Rank] = ()
    others: Sequence[Rank] = ()
    wait: float = 0  # the share of their time that the others lose
    doubt: Doubt | SeldomLast | None = None  # why none is named


def find_stragglers(ranks: Sequence[Rank]) -> Stragglers:
    if len({rank.rank for rank in ranks}) < len(ranks):
        return Stragglers(doubt="repeated_rank")
    ranks = [rank for rank in ranks if rank.collectives and not rank.cut_off]
    if len(ranks) < 2:
        return Stragglers(doubt="too_few")
    lengths = [rank.seconds / (rank.steps or 1) for rank in ranks]
    if all(rank.steps for rank in ranks):
        usual_steps = [median(rank.step_lengths) for rank in ranks]
        if max(usual_steps) > IN_STEP * min(usual_steps):
            return Stragglers(doubt="unlike_steps")
    step = median(lengths)
    waits = sorted(((fmean(rank.waits), rank) for rank in ranks), key=lambda pair: pair[0])
    # The widest gap that leaves at most half of the ranks below it.
    cut = max(range(1, len(ranks) // 2 + 1), key=lambda n: waits[n][0] - waits[n - 1][0])
    late, others = [rank for _, rank in waits[:cut]], [rank for _, rank in waits[cut:]]
    wait = median(each for each, _ in waits[cut:]) - waits[cut - 1][0]
    exposed = median(r.communication / len(r.waits) for r in others) - max(
        r.communication / len(r.waits) for r in late
    )
    if wait < MIN_WAIT * step or waits[cut][0] - waits[cut - 1][0] < APART * wait:
        return Stragglers(doubt="no_gap")
    if exposed < MIN_WAIT * step:
        return Stragglers(doubt="overlapped")
    usual = median(rank.collectives / len(rank.waits) for rank in others)
    if any(rank.collectives / len(rank.waits) < COMPLETE * usual for rank in late):
        return Stragglers(doubt="unlike_collectives")
    by_step = [min(each) for each in zip(*(rank.waits for rank in others), strict=False)]
    for rank in late:
        behind = [a - b >= MIN_WAIT * step / 2 for a, b in zip(by_step, rank.waits, strict=False)]
        if sum(behind) < USUALLY * len(behind):
            return Stragglers(doubt=SeldomLast(rank.rank, sum(behind), len(behind)))
    return Stragglers(late, others, min(wait, exposed) / step)
