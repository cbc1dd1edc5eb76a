"""Why traces name no rank as the one that the others wait for."""

from gpumond.traces.stragglers import Doubt, SeldomLast

_DOUBTS: dict[Doubt, str] = {
    "repeated_rank": "a rank appears twice, in two traces or with two GPUs",
    "too_few": "fewer than two whole traces show collectives",
    "unlike_steps": "their steps differ too much in length to be of one run",
    "no_gap": "none spends clearly less time in collectives than the rest",
    "overlapped": "compute overlaps the time by which their collectives differ",
    "unlike_collectives": "they do not run the same collectives",
}


def no_straggler(doubt: Doubt | SeldomLast) -> str:
    if isinstance(doubt, SeldomLast):
        why = f"rank {doubt.rank} is last in only {doubt.times} of {doubt.steps} steps"
    else:
        why = _DOUBTS[doubt]
    return f"No rank is named as the one that the others wait for: {why}."
