"""The verdict on a run. `gpumond.wording.headline` has a sentence for each topic."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from gpumond.analysis.advice.bottleneck import MIN_SECONDS
from gpumond.analysis.advice.evidence import Advice
from gpumond.analysis.run.gpu_summary import GpuSummary
from gpumond.analysis.run.stats import GpuStats, combined
from gpumond.analysis.run.summary import Summary
from gpumond.detect.thresholds import Thresholds
from gpumond.model.finding import SPINS, UNSPLIT, UNSPLIT_SHARE
from gpumond.model.readings import CLOCK, CONTEXT_BYTES, LIMIT, POWER

if TYPE_CHECKING:
    from gpumond.traces.kernels import TraceSummary

LONG_SPIN_SECONDS = 120  # at the end of a run, this matters more than any advice
WORKED_ENOUGH = 0.75  # of the time, for a run to need no change
NOTABLE_WAITING = 0.05  # of the time; less is within the error of the measurement
LIMITS_OF_THE_SPLIT = *UNSPLIT, "partly_measured"  # these reasons hint at nothing amiss


class Headline(NamedTuple):
    state: Literal["fine", "problem", "unused", "unknown"]
    topic: str
    figure: float = 0  # seconds, or the share of the time that was work
    ruled_out: tuple[str, ...] = ()  # the flaws that would have shown
    only_busy: bool = False  # whether the readings fail to show that this share was work
    waited: float = 0  # a share of the time; 0 where it is too little to tell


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
    reasons = {unchecked.reason for _, unchecked in summary.unchecked}
    # Every run has a few seconds at its start that may be waiting.
    least = min(max(UNSPLIT_SHARE * steady.busy, MIN_SECONDS * len(summary.gpus)), steady.busy / 2)
    unsplit = steady.unsplit >= least or not reasons.isdisjoint(UNSPLIT)
    in_doubt = unsplit or "partly_measured" in reasons
    worked, waited = steady.split.working / steady.observed, steady.waiting / steady.observed
    share = steady.busy / steady.observed if in_doubt else worked
    waited = waited if waited >= NOTABLE_WAITING else 0
    if worked < WORKED_ENOUGH:
        return Headline("unknown", "no_cause", share, (), in_doubt, waited)
    topic = "short_waits" if in_doubt else "clear"
    if unsplit:
        topic = "unsplit" if steady.unsplit >= WORKED_ENOUGH * steady.busy else "partly_unsplit"
    checked = tuple(_ruled_out(summary, unsplit, waited, "long wait" if in_doubt else "waiting"))
    return Headline("unknown" if in_doubt else "fine", topic, share, checked, in_doubt, waited)


def _ruled_out(summary: Summary, unsplit: bool, waited: float, wait: str) -> Iterator[str]:
    """`wait` names the kind of waiting that the readings would show."""
    gpus = [gpu for gpu in summary.gpus if gpu.total.busy]
    kinds = {finding.kind for _, finding in summary.findings}
    yield "stall"
    if all(gpu.total.mean(POWER) for gpu in gpus):
        if not (unsplit or waited or "waiting" in kinds):
            yield wait
        if max(Counter(gpu.job for gpu in gpus).values()) > 1 and not (waited or summary.holdups):
            yield "imbalance"
        if not unsplit or max(gpu.steady.observed for gpu in gpus) >= Thresholds().hang_after:
            yield "hang"
    alike = Counter(map(_make, gpus))
    # Cards with no name and different limits may be different models, or one may be capped.
    in_doubt = len({_make(gpu) for gpu in gpus if not gpu.ref.card.model}) > 1
    read = ((summary.readings.get(gpu.ref, ()), alike[_make(gpu)]) for gpu in gpus)
    clocked = all("clock_reasons" in names or (CLOCK in names and n > 1) for names, n in read)
    if clocked and not in_doubt and "throttled" not in kinds:
        yield "slow card"


def _make(gpu: GpuSummary) -> Hashable:
    """Equal for the cards whose clocks the detector compares."""
    return gpu.job, gpu.ref.card.model or round(gpu.total.mean(LIMIT) or 0)


def _ruled_out_by_trace(trace: TraceSummary) -> Iterator[str]:
    if trace.steady:
        yield "stall"
    if len(trace.gpus) > 1:
        yield "late rank"
    if any(rank.collective_seconds for rank in trace.gpus):
        yield "slow communication"
    if trace.loader_share is not None:
        yield "slow data loading"
    yield "costly copying"


def _of_trace(trace: TraceSummary) -> Headline:
    if not trace.gpus:
        return Headline("unknown", "trace_no_cuda" if trace.ranks else "trace_totals")
    if any(rank.cut_off for rank in trace.ranks):
        return Headline("unknown", "trace_cut_off")
    if (share := trace.share("compute")) < WORKED_ENOUGH:
        return Headline("unknown", "trace_no_cause", share)
    return Headline("unknown", "trace_clear", share, tuple(_ruled_out_by_trace(trace)))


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
