"""What the split of a trace's steps says to change."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from gpumond.analysis.advice.bottleneck import TINY_KERNEL, TRACE_SHARE, trace_bottlenecks
from gpumond.model.text import agree, ranges
from gpumond.traces.collectives import is_collective
from gpumond.traces.kernels import TraceSummary
from gpumond.traces.split import Rank
from gpumond.wording.advice import IN_LOADER, ON_HOST, TRACED_GAPS, TRACED_MORE_WORK

IDLE_SHARE = 0.4  # twice that of the other causes, since tracing itself slows the host
MOST = 0.5  # of nvprof's totals, which do not show what overlaps what
# By the part that a late rank has more of than the others: its words, and what to do.
EXCESS = {
    "compute": ("computing", TRACED_MORE_WORK),
    "data_loading": ("loading data", IN_LOADER),
    "idle": ("idle", ON_HOST),
}


class Lead(NamedTuple):
    kind: str
    share: float  # of the traced time, that is at stake
    evidence: str  # begins in lower case
    action: str | None = None  # in place of the kind's own
    title: str | None = None


def name_ranks(ranks: Sequence[Rank]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {ranges(rank.rank or 0 for rank in ranks)}"


def between_ranks(trace: TraceSummary) -> Iterator[Lead]:
    """Waiting for a late rank, and the communication that would remain without it."""
    if late := trace.stragglers.late:
        yield _straggler(trace)
    judged = trace._replace(ranks=late or trace.ranks)
    share = judged.share("communication")
    # Where it outlasts the compute it matters sooner, even though the GPU mostly stands idle.
    if share >= (TRACE_SHARE / 2 if share > judged.share("compute") else TRACE_SHARE):
        whose = f", even on {name_ranks(late)}" if late else ""
        evidence = (
            f"communication that nothing overlaps takes {share:.0%} of the traced time{whose}"
        )
        if of_kernels := _collective_share(trace):
            evidence += f"; collectives are {of_kernels:.0%} of all kernel time"
        if not late and len(trace.ranks) < (trace.world_size or 2):
            evidence += ". Some of it may be waiting for a rank whose trace is not here"
        yield Lead("communication", share, evidence)


def by_itself(trace: TraceSummary) -> Iterator[Lead]:
    """With no readings beside the trace. A late rank's own lost time is explained once."""
    if not trace.ranks:
        yield from _from_totals(trace)
        return
    yield from between_ranks(trace)
    rest = trace._replace(ranks=[rank for rank in trace.ranks if rank not in trace.stragglers.late])
    yield from (Lead(*each) for each in trace_bottlenecks(rest))
    if not trace.gpus and (share := rest.share("data_loading")) >= TRACE_SHARE:
        evidence = f"the program waits for its DataLoader for {share:.0%} of the traced time"
        yield Lead(
            "input_pipeline", share, evidence, title="The input pipeline holds the program up"
        )
    ranks = [rank for rank in rest.gpus if not rank.cut_off]
    if trace.steady and ranks and (idle := median(r.share("idle") for r in ranks)) >= IDLE_SHARE:
        evidence = f"nothing runs on the GPU for {idle:.0%} of the traced time"
        if (mean := trace.mean_kernel_seconds) and mean < TINY_KERNEL:
            evidence += f", and the mean kernel takes {mean * 1e6:.0f} microseconds"
            yield Lead("small_kernels", idle, evidence)
        else:
            yield Lead("host_bound", idle, evidence, action=TRACED_GAPS)


def total_seconds(trace: TraceSummary) -> float:
    """What the shares are of: the traced time, or with no timeline all kernels and copies."""
    return trace.seconds or sum(r.seconds for r in trace.tables["kernels"] + trace.tables["copies"])


def _straggler(trace: TraceSummary) -> Lead:
    late, others, wait, _ = trace.stragglers

    def both(part: str) -> tuple[float, float]:
        return median(r.share(part) for r in late), median(r.share(part) for r in others)

    part = max(EXCESS, key=lambda part: both(part)[0] - both(part)[1])
    (doing, action), names, one = EXCESS[part], name_ranks(late), len(late) == 1
    (inside, usual), (own, theirs) = both("collective_seconds"), both(part)
    evidence = (
        f"{name_ranks(others)} {agree(others, 'wait')} about {wait:.0%} of the time for {names}, "
        f"which {agree(late, 'arrive')} last and so {agree(late, 'spend')} {inside:.0%} of the "
        f"time in collectives, against {usual:.0%}. {'It is' if one else 'They are'} {doing} for "
        f"{own:.0%} of the time, against {theirs:.0%}"
    )
    title = f"{names.capitalize()} {agree(late, 'hold')} the rest up"
    return Lead("slow_rank", wait * len(others) / len(trace.ranks), evidence, action, title)


def _collective_share(trace: TraceSummary) -> float:
    rows = trace.tables["kernels"]
    collectives = sum(row.seconds for row in rows if is_collective(row.name))
    return collectives and collectives / sum(row.seconds for row in rows)


def _from_totals(trace: TraceSummary) -> Iterator[Lead]:
    if not (whole := total_seconds(trace)):
        return
    collectives = [row for row in trace.tables["kernels"] if is_collective(row.name)]
    uploads = [row for row in trace.tables["copies"] if "HtoD" in row.name]
    for kind, what, rows in (
        ("communication", "collectives", collectives),
        ("host_copies", "copies to the GPU", uploads),
    ):
        if (share := sum(row.seconds for row in rows) / whole) >= MOST:
            evidence = f"{what} take {share:.0%} of the time of all kernels and copies"
            yield Lead(
                kind, share, f"{evidence}; totals do not show how much of that is overlapped"
            )
