"""What traces leave open, and why they name no rank as the one that the others wait for."""

from collections.abc import Iterator

from gpumond.traces.events import MAX_LAUNCHES
from gpumond.traces.kernels import TraceSummary
from gpumond.traces.stragglers import Doubt, SeldomLast

_DOUBTS: dict[Doubt, str] = {
    "repeated_rank": "a rank appears twice, in two traces or with two GPUs",
    "too_few": "fewer than two whole traces show collectives",
    "unlike_steps": "their steps differ too much in length to be of one run",
    "no_gap": "none spends clearly less time in collectives than the rest",
    "overlapped": "compute overlaps the time by which their collectives differ",
    "unlike_collectives": "they do not run the same collectives",
}


def notes(trace: TraceSummary) -> Iterator[str]:
    ranks = trace.ranks
    if not ranks:
        yield "The files give totals and no timeline, so there are no steps and no launches."
    if len(trace.gpus) < len(ranks):
        yield "A trace with no CUDA events shows the host alone: compute is its operators' time."
    if not all(rank.steps for rank in ranks):
        yield "Where no steps are marked, the time is from the first activity to the last."
    if not trace.steady:
        yield "The trace holds start-up or only one phase, so its idle time is not judged."
    if trace.numbered and len(ranks) > 1:
        yield "Ranks that the files do not number are numbered in the order of files and GPUs."
    if ranks and (seen := len({rank.rank for rank in ranks})) < (trace.world_size or 0):
        yield f"The traces cover {seen} of the job's {trace.world_size} ranks."
    if len(ranks) > 1 and (doubt := trace.stragglers.doubt):
        yield f"No rank is named as the one that the others wait for: {_why(doubt)}."
    yield from _flaws(trace)


def _flaws(trace: TraceSummary) -> Iterator[str]:
    if trace.skipped:
        yield f"Flawed events skipped: {trace.skipped}. Their time may show as idle."
    if any(rank.cut_off for rank in trace.ranks):
        yield "A file is cut off, so its idle time may read too high."
    if len(trace.launches or ()) == MAX_LAUNCHES:
        yield f"Only the first {MAX_LAUNCHES} launches are listed."


def _why(doubt: Doubt | SeldomLast) -> str:
    if isinstance(doubt, SeldomLast):
        return f"rank {doubt.rank} is last in only {doubt.times} of {doubt.steps} steps"
    return _DOUBTS[doubt]
