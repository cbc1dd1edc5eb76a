"""Which flaws a run's readings, or its trace, would have shown. An all-clear names only these."""

from collections import Counter
from collections.abc import Hashable, Iterator

from gpumond.analysis.advice.bottleneck import MIN_SECONDS
from gpumond.analysis.run.gpu_summary import GpuSummary
from gpumond.analysis.run.stats import GpuStats
from gpumond.analysis.run.summary import Summary
from gpumond.detect.thresholds import Thresholds
from gpumond.model.finding import UNSPLIT
from gpumond.model.readings import CLOCK, LIMIT, POWER
from gpumond.traces.kernels import TraceSummary

NOTABLE_WAITING = 0.05  # of the time; less is within the error of the measurement
UNSPLIT_SHARE = 0.1  # of the busy time
LIMITS_OF_THE_SPLIT = *UNSPLIT, "partly_measured"  # these reasons hint at nothing amiss


def is_unsplit(summary: Summary, steady: GpuStats) -> bool:
    """Whether too much of the busy time may be waiting for it to be called work.

    Every run has a few such seconds at its start.
    """
    least = min(max(UNSPLIT_SHARE * steady.busy, MIN_SECONDS * len(summary.gpus)), steady.busy / 2)
    return steady.unsplit >= least or any(u.reason in UNSPLIT for _, u in summary.unchecked)


def misses_short_waits(summary: Summary) -> bool:
    return any(unchecked.reason == "partly_measured" for _, unchecked in summary.unchecked)


def ruled_out(summary: Summary, steady: GpuStats) -> Iterator[str]:
    """For a run that was busy enough, and that has no advice."""
    gpus = [gpu for gpu in summary.gpus if gpu.total.busy]
    kinds = {finding.kind for _, finding in summary.findings}
    waited = steady.waiting >= NOTABLE_WAITING * steady.observed
    unsplit = is_unsplit(summary, steady)
    yield "stall"
    if all(gpu.total.mean(POWER) for gpu in gpus):
        if not (unsplit or waited or "waiting" in kinds):
            yield "long wait" if misses_short_waits(summary) else "waiting"
        if max(Counter(gpu.job for gpu in gpus).values()) > 1 and not (waited or summary.holdups):
            yield "imbalance"
        if not unsplit or max(gpu.steady.observed for gpu in gpus) >= Thresholds().hang_after:
            yield "hang"
    alike = Counter(map(_make, gpus))
    # Cards with no name and different limits may be different models, or one may be capped.
    in_doubt = len({_make(gpu) for gpu in gpus if not gpu.ref.card.model}) > 1
    if (
        "throttled" not in kinds
        and not in_doubt
        and all(
            "clock_reasons" in (names := summary.readings.get(gpu.ref, ()))
            or (CLOCK in names and alike[_make(gpu)] > 1)
            for gpu in gpus
        )
    ):
        yield "slow card"


def _make(gpu: GpuSummary) -> Hashable:
    """Equal for the cards whose clocks the detector compares."""
    return gpu.job, gpu.ref.card.model or round(gpu.total.mean(LIMIT) or 0)


def ruled_out_by_trace(trace: TraceSummary) -> Iterator[str]:
    """For a trace with a timeline of its GPUs, that has no advice."""
    if trace.steady:
        yield "stall"
    if len(trace.gpus) > 1:
        yield "late rank"
    if any(rank.collective_seconds for rank in trace.gpus):
        yield "slow communication"
    if trace.loader_share is not None:
        yield "slow data loading"
    yield "costly copying"
