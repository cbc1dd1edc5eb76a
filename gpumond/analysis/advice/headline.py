"""The verdict on a run, in one sentence."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from gpumond.analysis.advice.advisor import Advice
from gpumond.analysis.advice.bottleneck import MIN_SECONDS
from gpumond.analysis.advice.checks import (
    LIMITS_OF_THE_SPLIT,
    NOTABLE_WAITING,
    is_unsplit,
    misses_short_waits,
    ruled_out,
    ruled_out_by_trace,
)
from gpumond.analysis.run.stats import GpuStats, combined
from gpumond.analysis.run.summary import Summary
from gpumond.model.finding import SPINS
from gpumond.model.readings import CONTEXT_BYTES
from gpumond.model.text import span
from gpumond.traces.kernels import TraceSummary
from gpumond.wording.advice import WORDING

LONG_SPIN_SECONDS = 120  # at the end of a run, this matters more than any advice
WORKED_ENOUGH = 0.75  # of the time, for a run to need no change
NO_GPU_REASONS = (
    "The job was given no GPU: ask for one with --gpus or --gres=gpu:1.",
    "The driver, or its library, is missing or hidden from this container: see `gpumond doctor`.",
)
UNUSED_REASONS = (
    "The framework is a CPU-only build, or is too new for the driver: "
    "check torch.cuda.is_available().",
    'The model and the data were never moved to the GPU, as with .to("cuda").',
    "CUDA_VISIBLE_DEVICES is empty or names another GPU, or a container lacks --nv or --gpus.",
    "The program ended before it reached its GPU work, or that work fell between two readings.",
)
LOADED_REASONS = (
    "The program took GPU memory, but then computed on the CPU or waited for input.",
    UNUSED_REASONS[-1],
)


class Headline(NamedTuple):
    state: Literal["fine", "problem", "unused", "unknown"]
    text: str
    reasons: tuple[str, ...] = ()


def headline(summary: Summary, advice: Sequence[Advice], trace: TraceSummary | None) -> Headline:
    serious = {finding.kind for _, finding in summary.findings if finding.severity != "info"}
    if summary.hangs:
        return Headline("problem", WORDING["hang"][0])
    if "gpu_fault" in serious:
        return Headline("problem", "A GPU had a fault during the run")
    spun = max((u.seconds for _, u in summary.unchecked if u.reason in SPINS), default=0)
    if spun and (spun >= LONG_SPIN_SECONDS or not advice):
        text = f"The run ends in {span(spun)} of spinning, which may be a hang"
        return Headline("problem" if advice or serious else "unknown", text)
    if advice:
        return Headline("problem", advice[0].title)
    if not any(gpu.total.busy for gpu in summary.gpus):
        return _without_work(summary, trace)
    if serious:
        return Headline("problem", "No advice for the program, but see the findings")
    per_phase = [work.steady() for gpu in summary.gpus for work in gpu.phases.values()]
    if (longest := max(part.observed for part in per_phase)) < MIN_SECONDS:
        return Headline("unknown", f"Too little GPU work to judge: {span(max(longest, 1))} at most")
    if summary.unseen or any(u.reason not in LIMITS_OF_THE_SPLIT for _, u in summary.unchecked):
        return Headline("unknown", "No verdict: the readings leave questions open")
    return _without_flaws(summary, combined(per_phase))


def _without_flaws(summary: Summary, steady: GpuStats) -> Headline:
    """Says what was checked. Busy time is called work only where the readings show that it is."""
    several, unsplit = len(summary.gpus) > 1, is_unsplit(summary, steady)
    share = steady.split.working / steady.observed
    if in_doubt := unsplit or misses_short_waits(summary):
        did = f"{'were' if several else 'was'} busy {steady.busy / steady.observed:.0%} of the time"
    else:
        did = f"worked {share:.0%} of the time"
    if (waited := steady.waiting / steady.observed) >= NOTABLE_WAITING:
        did += f" and waited {'at least ' * in_doubt}{waited:.0%}"
    did = f"once started, the GPU{'s' * several} {did}"
    if share < WORKED_ENOUGH:
        return Headline("unknown", f"No clear cause, but {did}")
    text = f"No {_any_of(ruled_out(summary, steady))} was found: {did}"
    if not in_doubt:
        return Headline("fine", text)
    if not unsplit:
        return Headline("unknown", f"{text}; the readings would not show very short waits")
    how = "cannot" if steady.unsplit >= WORKED_ENOUGH * steady.busy else "cannot always"
    return Headline("unknown", f"{text}; the readings {how} tell work from waiting")


def _any_of(flaws: Iterable[str]) -> str:
    *most, last = flaws
    return f"{', '.join(most)} or {last}" if most else last


def _of_trace(trace: TraceSummary) -> str:
    if not trace.ranks:
        return "No verdict: totals do not show how long the GPU stood idle"
    if not trace.gpus:
        return "No verdict on the GPUs: the trace has no CUDA events"
    if any(rank.cut_off for rank in trace.ranks):
        return "No verdict: a trace is cut off"
    if (share := trace.share("compute")) < WORKED_ENOUGH:
        return f"No clear cause, but compute takes only {share:.0%} of the traced time"
    flaws = _any_of(ruled_out_by_trace(trace))
    return f"The trace shows no {flaws}: compute takes {share:.0%} of the traced time"


def _without_work(summary: Summary, trace: TraceSummary | None) -> Headline:
    total = combined(gpu.total for gpu in summary.gpus)
    if not summary.origins:
        return Headline("unknown", _of_trace(trace) if trace else "No readings to judge")
    if not summary.gpus and summary.unseen:
        return Headline("unknown", "No verdict: the GPUs gave no readings")
    if not summary.gpus:
        return _unused("none was in sight", NO_GPU_REASONS, trace)
    if not total.seconds:
        return Headline("unknown", "Too few readings to tell whether a GPU was used")
    lacks = {unchecked.reason for _, unchecked in summary.unchecked}
    if not total.observed:
        lack = "utilization, as under MIG" if "no_utilization" in lacks else "readings"
        return Headline("unknown", f"No verdict: the GPUs gave no {lack}")
    if summary.unseen or lacks & {"gaps", "no_utilization", "check_failed"}:
        return Headline("unknown", "No kernel was seen, but not all of the GPU time was observed")
    reasons = LOADED_REASONS if (total.peak_memory or 0) >= CONTEXT_BYTES else UNUSED_REASONS
    return _unused("no kernel was seen", reasons, trace)


def _unused(why: str, reasons: tuple[str, ...], trace: TraceSummary | None) -> Headline:
    if trace and trace.tables["kernels"]:
        return Headline("unknown", "No verdict: kernels ran, but only the trace shows them")
    return Headline("unused", f"The run never used a GPU: {why}", reasons)
