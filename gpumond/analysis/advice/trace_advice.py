"""What the split of a trace's steps says to change."""

from collections.abc import Iterator
from statistics import median

from gpumond.analysis.advice.bottleneck import TINY_KERNEL, TRACE_SHARE, trace_bottlenecks
from gpumond.analysis.advice.evidence import Advice, Bottleneck, Fact
from gpumond.traces.collectives import is_collective
from gpumond.traces.kernels import TraceSummary

IDLE_SHARE = 0.4  # twice that of the other causes, since tracing itself slows the host
MOST = 0.5  # of nvprof's totals, which do not show what overlaps what
PARTS = "compute", "data_loading", "idle"  # what a late rank may have more of than the others


def trace_advice(trace: TraceSummary, steady_seconds: float | None) -> Iterator[Advice]:
    """Beside readings of steady work, a trace only adds what happens between ranks."""
    found = _by_itself(trace) if steady_seconds is None else _between_ranks(trace)
    seconds = _total_seconds(trace) if steady_seconds is None else steady_seconds
    return (Advice(one.kind, one, one.share * seconds, cause=one.cause) for one in found)


def _between_ranks(trace: TraceSummary) -> Iterator[Bottleneck]:
    """Waiting for a late rank, and the communication that would remain without it."""
    if late := trace.stragglers.late:
        yield _straggler(trace)
    judged = trace._replace(ranks=late or trace.ranks)
    share = judged.share("communication")
    # Where it outlasts the compute it matters sooner, even though the GPU mostly stands idle.
    if share >= (TRACE_SHARE / 2 if share > judged.share("compute") else TRACE_SHARE):
        facts = [Fact("communication", share), *[Fact("even_on_late")] * bool(late)]
        if collectives := _collective_seconds(trace):
            kernels = sum(row.seconds for row in trace.tables["kernels"])
            facts.append(Fact("collectives", collectives / kernels))
        if not late and len(trace.ranks) < (trace.world_size or 2):
            facts.append(Fact("untraced_ranks"))
        yield Bottleneck("communication", share, tuple(facts))


def _by_itself(trace: TraceSummary) -> Iterator[Bottleneck]:
    """With no readings beside the trace. A late rank's own lost time is explained once."""
    if not trace.ranks:
        yield from _from_totals(trace)
        return
    yield from _between_ranks(trace)
    rest = trace._replace(ranks=[rank for rank in trace.ranks if rank not in trace.stragglers.late])
    yield from trace_bottlenecks(rest)
    if not trace.gpus and (share := rest.share("data_loading")) >= TRACE_SHARE:
        yield Bottleneck("input_pipeline", share, (Fact("cpu_loader", share),), "cpu_loader")
    ranks = [rank for rank in rest.gpus if not rank.cut_off]
    if trace.steady and ranks and (idle := median(r.share("idle") for r in ranks)) >= IDLE_SHARE:
        gaps = Fact("traced_idle", idle)
        if (mean := trace.mean_kernel_seconds) and mean < TINY_KERNEL:
            yield Bottleneck("small_kernels", idle, (gaps, Fact("and_tiny_kernels", mean * 1e6)))
        else:
            yield Bottleneck("host_bound", idle, (gaps,), "traced_gaps")


def _total_seconds(trace: TraceSummary) -> float:
    """What the shares are of: the traced time, or with no timeline all kernels and copies."""
    return trace.seconds or sum(r.seconds for r in trace.tables["kernels"] + trace.tables["copies"])


def _straggler(trace: TraceSummary) -> Bottleneck:
    late, others, wait, _ = trace.stragglers

    def both(part: str) -> Fact:
        return Fact(part, *(median(r.share(part) for r in ranks) for ranks in (late, others)))

    most = max(map(both, PARTS), key=lambda fact: fact.value - fact.of)
    lost = wait * len(others) / len(trace.ranks)
    return Bottleneck("slow_rank", lost, (both("collective_seconds"), most), most.name)


def _collective_seconds(trace: TraceSummary) -> float:
    return sum(row.seconds for row in trace.tables["kernels"] if is_collective(row.name))


def _from_totals(trace: TraceSummary) -> Iterator[Bottleneck]:
    if not (whole := _total_seconds(trace)):
        return
    if (share := _collective_seconds(trace) / whole) >= MOST:
        yield Bottleneck("communication", share, (Fact("total_collectives", share),))
    uploads = sum(row.seconds for row in trace.tables["copies"] if "HtoD" in row.name)
    if (share := uploads / whole) >= MOST:
        yield Bottleneck("host_copies", share, (Fact("total_uploads", share),))
