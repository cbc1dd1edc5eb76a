"""Which phase a suspect was in while the other GPUs waited for it."""

from collections import Counter
from collections.abc import Collection, Sequence

from gpumond.analysis.advice.evidence import PhasesApart
from gpumond.analysis.run.findings import Holdup
from gpumond.analysis.run.gpu_summary import GpuSummary
from gpumond.analysis.run.names import GpuRef
from gpumond.analysis.run.summary import Summary
from gpumond.model.grouping import grouped

# Of the others' waiting. A phase explains a holdup if it takes the suspect this much longer, or
# if this much of the waiting falls in it. With less, most of the cause lies elsewhere.
EXPLAINED_SHARE = 0.5


def holdup_phases(
    summary: Summary, suspects: Collection[GpuRef], waiters: Collection[GpuRef]
) -> PhasesApart:
    """Ranks run the same code, so the cause is in the phase that takes the suspect longer."""
    odd, rest = _gpus(summary, suspects), _gpus(summary, waiters)
    if not odd or not rest:
        return PhasesApart()
    ours, theirs = _mean_seconds(odd), _mean_seconds(rest)
    excess = {phase: ours.get(phase, 0) - theirs.get(phase, 0) for phase in ours | theirs}
    longer, shorter = max(excess, key=excess.__getitem__), min(excess, key=excess.__getitem__)
    enough = EXPLAINED_SHARE * sum(gpu.total.waiting for gpu in rest) / len(rest)
    if excess[longer] > enough:
        return PhasesApart((*suspects,), [longer], [shorter])
    for phase in theirs:
        waited = sum(gpu.phases[phase].total.waiting for gpu in rest if phase in gpu.phases)
        if phase in ours and waited / len(rest) > enough:
            return PhasesApart((*suspects,), [phase], [phase])
    return PhasesApart()


def hang_phases(summary: Summary, hang: Holdup) -> PhasesApart:
    odd, rest = (
        [gpu.phase_during(hang.start, hang.end) for gpu in _gpus(summary, refs)]
        for refs in (hang.suspects, hang.waiters)
    )
    if odd:
        return PhasesApart(hang.suspects, odd, rest)
    # With no odd reading, a phase that fewer GPUs are in than any other still sets them apart.
    counts = Counter(rest).most_common()
    if len(counts) > 1 and counts[-1][1] < counts[-2][1]:
        rare, gpus = counts[-1][0], _gpus(summary, hang.waiters)
        refs = [gpu.ref for gpu, phase in zip(gpus, rest, strict=True) if phase == rare]
        return PhasesApart(refs, [rare], [phase for phase in rest if phase != rare])
    return PhasesApart(hang.waiters, rest, rest)


def _gpus(summary: Summary, refs: Collection[GpuRef]) -> list[GpuSummary]:
    return [gpu for gpu in summary.gpus if gpu.ref in refs]


def _mean_seconds(gpus: Sequence[GpuSummary]) -> dict[str | None, float]:
    pairs = ((phase, work.total.seconds) for gpu in gpus for phase, work in gpu.phases.items())
    return {phase: sum(seconds) / len(gpus) for phase, seconds in grouped(pairs).items()}
