"""The verdict on a run. `gpumond.wording.headline` has a sentence for each topic."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from gpumond.analysis.advice.bottleneck import MIN_SECONDS
from gpumond.analysis.advice.checks import (
    LIMITS_OF_THE_SPLIT,
    NOTABLE_WAITING,
    is_unsplit,
    misses_short_waits,
    ruled_out,
    ruled_out_by_trace,
)
from gpumond.analysis.advice.evidence import Advice
from gpumond.analysis.run.stats import GpuStats, combined
from gpumond.analysis.run.summary import Summary
from gpumond.model.finding import SPINS
from gpumond.model.readings import CONTEXT_BYTES
from gpumond.traces.kernels import TraceSummary

LONG_SPIN_SECONDS = 120  # at the end of a run, this matters more than any advice
WORKED_ENOUGH = 0.75  # of the time, for a run to need no change


class AllClear(NamedTuple):
    """What the GPUs did once they had started, in a run with no advice."""

    gpus: int
    share: float  # of the time
    only_busy: bool  # whether the readings fail to show that this share was work
    waited: float  # 0 where it is too little to tell


class Headline(NamedTuple):
    state: Literal["fine", "problem", "unused", "unknown"]
    topic: str
    figure: float = 0  # seconds, or the share of a trace that is compute
    ruled_out: tuple[str, ...] = ()
    work: AllClear | None = None


def headline(summary: Summary, advice: Sequence[Advice], trace: TraceSummary | None) -> Headline:
    serious = {finding.kind for _, finding in summary.findings if finding.severity != "info"}
    if summary.hangs:
        return Headline("problem", "hang")
    if "gpu_fault" in serious:
        return Headline("problem", "fault")
    spun = max((u.seconds for _, u in summary.unchecked if u.reason in SPINS), default=0)
    if spun and (spun >= LONG_SPIN_SECONDS or not advice):
        return Headline("problem" if advice or serious else "unknown", "spinning", spun)
    if advice:
        return Headline("problem", "advice")
    if not any(gpu.total.busy for gpu in summary.gpus):
        return _without_work(summary, trace)
    if serious:
        return Headline("problem", "findings")
    per_phase = [work.steady() for gpu in summary.gpus for work in gpu.phases.values()]
    if (longest := max(part.observed for part in per_phase)) < MIN_SECONDS:
        return Headline("unknown", "little_work", max(longest, 1))
    if summary.unseen or any(u.reason not in LIMITS_OF_THE_SPLIT for _, u in summary.unchecked):
        return Headline("unknown", "open_questions")
    return _without_flaws(summary, combined(per_phase))


def _without_flaws(summary: Summary, steady: GpuStats) -> Headline:
    """Says what was checked. Busy time is called work only where the readings show that it is."""
    unsplit, waited = is_unsplit(summary, steady), steady.waiting / steady.observed
    in_doubt = unsplit or misses_short_waits(summary)
    share = (steady.busy if in_doubt else steady.split.working) / steady.observed
    work = AllClear(len(summary.gpus), share, in_doubt, waited if waited >= NOTABLE_WAITING else 0)
    if steady.split.working / steady.observed < WORKED_ENOUGH:
        return Headline("unknown", "no_cause", work=work)
    topic = "short_waits" if in_doubt else "clear"
    if unsplit:
        topic = "unsplit" if steady.unsplit >= WORKED_ENOUGH * steady.busy else "partly_unsplit"
    checked = tuple(ruled_out(summary, steady))
    return Headline("unknown" if in_doubt else "fine", topic, ruled_out=checked, work=work)


def _of_trace(trace: TraceSummary) -> Headline:
    if not trace.gpus:
        return Headline("unknown", "trace_no_cuda" if trace.ranks else "trace_totals")
    if any(rank.cut_off for rank in trace.ranks):
        return Headline("unknown", "trace_cut_off")
    if (share := trace.share("compute")) < WORKED_ENOUGH:
        return Headline("unknown", "trace_no_cause", share)
    return Headline("unknown", "trace_clear", share, tuple(ruled_out_by_trace(trace)))


def _without_work(summary: Summary, trace: TraceSummary | None) -> Headline:
    total = combined(gpu.total for gpu in summary.gpus)
    if not summary.origins:
        return _of_trace(trace) if trace else Headline("unknown", "no_input")
    if not summary.gpus:
        return Headline("unknown", "silent_gpus") if summary.unseen else _unused("no_gpu", trace)
    if not total.seconds:
        return Headline("unknown", "few_readings")
    lacks = {unchecked.reason for _, unchecked in summary.unchecked}
    if not total.observed:
        return Headline("unknown", "no_utilization" if "no_utilization" in lacks else "silent_gpus")
    if summary.unseen or lacks & {"gaps", "no_utilization", "check_failed"}:
        return Headline("unknown", "partly_observed")
    return _unused("loaded" if (total.peak_memory or 0) >= CONTEXT_BYTES else "untouched", trace)


def _unused(topic: str, trace: TraceSummary | None) -> Headline:
    if trace and trace.tables["kernels"]:
        return Headline("unknown", "only_traced")
    return Headline("unused", topic)
