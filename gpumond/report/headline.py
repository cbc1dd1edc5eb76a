"""The verdict on a run, in one sentence."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from gpumond.model.readings import CONTEXT_BYTES
from gpumond.report.advice import Advice
from gpumond.report.bottleneck import MIN_SECONDS
from gpumond.report.summary import Summary
from gpumond.report.tally import WAITING, combined
from gpumond.wording.text import span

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


def headline(summary: Summary, advice: Sequence[Advice]) -> Headline:
    serious = {finding.kind for _, finding in summary.findings if finding.severity != "info"}
    if "hang" in serious:
        return Headline("problem", "The job hung")
    if "gpu_fault" in serious:
        return Headline("problem", "A GPU had a fault during the run")
    if advice:
        return Headline("problem", advice[0].title)
    if not any(track.total.busy for track in summary.tracks):
        return _without_work(summary)
    if serious:
        return Headline("problem", "No advice for the program, but see the findings")
    parts = [course.steady() for track in summary.tracks for course in track.phases.values()]
    if (longest := max(part.known for part in parts)) < MIN_SECONDS:
        return Headline("unknown", f"Too little GPU work to judge: {span(max(longest, 1))} at most")
    steady = combined(parts)
    share = (steady.busy - steady.waiting) / steady.known
    worked = (
        f"once started, the GPU{'s' * (len(summary.tracks) > 1)} worked {share:.0%} of the time"
    )
    if steady.covered(WAITING) < steady.known / 2:
        return Headline("unknown", f"No advice: {worked} or waited; the readings do not say which")
    if share < 0.75:
        return Headline("unknown", f"No clear cause, but {worked}")
    return Headline("fine", f"Nothing to change: {worked}")


def _without_work(summary: Summary) -> Headline:
    total = combined(track.total for track in summary.tracks)
    if not summary.origins:
        return Headline("unknown", "The trace alone shows nothing to change")
    if not summary.tracks:
        return Headline("unused", "The run never used a GPU: none was in sight", NO_GPU_REASONS)
    if not total.seconds:
        return Headline("unknown", "Too few readings to tell whether a GPU was used")
    if not total.known:
        return Headline("unknown", "No verdict: the GPUs gave no utilization, as under MIG")
    reasons = LOADED_REASONS if (total.peak_memory or 0) >= CONTEXT_BYTES else UNUSED_REASONS
    return Headline("unused", "The run never used a GPU: no kernel was seen", reasons)
