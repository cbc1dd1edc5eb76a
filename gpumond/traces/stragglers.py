"""Names the ranks that the others wait for.

A collective ends for all ranks together, so the one that arrives last spends least time in it.
That needs no agreement between the nodes' clocks.
"""

from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

from gpumond.traces.split import Rank

MIN_WAIT = 0.05  # of a step; ranks of a healthy job differ by a few percent
APART = 0.5  # of that wait must lie between the late ranks and the next, or they are just a tail
USUALLY = 0.75  # of the steps; by chance, one of two ranks is last in half of them
IN_STEP = 1.5  # ranks that wait for each other take equally long, but for the trace's edges
COMPLETE = 0.9  # of the others' collectives; with fewer, less time in them proves nothing


class Stragglers(NamedTuple):
    late: Sequence[Rank] = ()
    others: Sequence[Rank] = ()
    wait: float = 0  # the share of their time that the others lose
    doubt: str = ""  # why none is named


def find_stragglers(ranks: Sequence[Rank]) -> Stragglers:
    if len({rank.rank for rank in ranks}) < len(ranks):
        return Stragglers(doubt="a rank appears twice, in two traces or with two GPUs")
    ranks = [rank for rank in ranks if rank.collectives and not rank.cut_off]
    if len(ranks) < 2:
        return Stragglers(doubt="fewer than two whole traces show collectives")
    lengths = [rank.seconds / (rank.steps or 1) for rank in ranks]
    if all(rank.steps for rank in ranks):
        usual_steps = [median(rank.step_lengths) for rank in ranks]
        if max(usual_steps) > IN_STEP * min(usual_steps):
            return Stragglers(doubt="their steps differ too much in length to be of one run")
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
        return Stragglers(doubt="none spends clearly less time in collectives than the rest")
    if exposed < MIN_WAIT * step:
        return Stragglers(doubt="compute overlaps the time by which their collectives differ")
    usual = median(rank.collectives / len(rank.waits) for rank in others)
    if any(rank.collectives / len(rank.waits) < COMPLETE * usual for rank in late):
        return Stragglers(doubt="they do not run the same collectives")
    by_step = [min(each) for each in zip(*(rank.waits for rank in others), strict=False)]
    for rank in late:
        behind = [a - b >= MIN_WAIT * step / 2 for a, b in zip(by_step, rank.waits, strict=False)]
        if sum(behind) < USUALLY * len(behind):
            doubt = f"rank {rank.rank} is last in only {sum(behind)} of {len(behind)} steps"
            return Stragglers(doubt=doubt)
    return Stragglers(late, others, min(wait, exposed) / step)
