"""The evidence and advice of the findings about a job that is held up."""

from collections.abc import Iterable, Mapping, Sequence

from gpumond.detect.hang import Standstill
from gpumond.detect.track import Track
from gpumond.detect.waiting import SLOW_CLOCK, Side
from gpumond.model.finding import Finding
from gpumond.model.gpu import Card
from gpumond.model.readings import MEAN_POWER
from gpumond.model.words import gpu_names, span

# What the health checks know that would explain a suspect: `slowed` or `link`, by Card.key.
Causes = Mapping[str, str]

_FAR_LESS_BUSY = 0.2
_WIDE_GAP_SECONDS = 10
_ADVICE = {
    "host_stall": "Look at the host side of the rank on {suspects}: data loading, logging and "
    "CPU binding. line_profiler on the training loop shows which line takes the time.",
    "more_work": "Check how batches, sequence lengths or layers are divided, since there is more "
    "to do on {suspects}. Nsight Systems or the PyTorch profiler shows which kernels differ.",
    "slowed": "Check the cooling, power limit and clocks of {suspects}: "
    "`nvidia-smi -q -d PERFORMANCE,POWER,TEMPERATURE`. The job's own layout may be fine.",
    "link": "Check the links of {suspects} with `gpumond nvlink -s -e` and the PCIe width, and "
    "compare the job's speed on other GPUs.",
    "pauses": "These look like checkpoints or evaluation on {suspects} alone. Make them rarer, "
    "write checkpoints asynchronously or in shards, and spread evaluation over all ranks.",
}
_HANG_ADVICE = (
    "Take a stack of {whom} with `py-spy dump`, and rerun with NCCL_DEBUG=INFO for NCCL's debug "
    "log. A checkpoint that takes this long looks the same, so see whether files are growing."
)


def cards(tracks: Iterable[Track]) -> tuple[Card, ...]:
    return tuple(sorted({track.card for track in tracks}, key=lambda card: card.index))


def names(tracks: Iterable[Track]) -> str:
    return gpu_names(track.card.index for track in tracks)


def agree(subjects: Sequence[object], verb: str) -> str:
    return f"{verb}s" if len(subjects) == 1 else verb


def imbalance(
    suspects: Sequence[Side], waiters: Sequence[Side], share: float, recurring: bool, causes: Causes
) -> Finding:
    """All but its times and its job."""
    blamed, waiting = [side.track for side in suspects], [side.track for side in waiters]
    stalls = _mean(waiters, "busy") - _mean(suspects, "busy") >= _FAR_LESS_BUSY
    cause = "pauses" if recurring else _cause(suspects, waiters, stalls, causes)
    clocks = cause == "slowed"
    return Finding(
        kind="power_util_mismatch" if stalls or recurring else "straggler",
        severity="info" if recurring else "warning",
        gpus=cards(blamed + waiting),
        suspects=cards(blamed),
        start=0,
        raised=0,
        evidence=f"{names(waiting)} {agree(waiting, 'wait')} about {5 * round(20 * share)}% of the "
        f"time for {names(blamed)}{', in recurring pauses' if recurring else ''}. "
        f"Over {span(waiters[0].window.seconds)}, {_readings(waiters, clocks)}, "
        f"and {_readings(suspects, clocks)}.",
        advice=_ADVICE[cause].format(suspects=names(blamed)),
        cause=cause,
        waiting_ratio=round(share, 3),
    )


def hang(standstill: Standstill, job_id: str | None, start: float, now: float) -> Finding:
    _, spinning, silent = standstill
    watts = sum(track.watts or 0 for track in spinning) / len(spinning)
    evidence = (
        f"No work for {span(now - start)}: {names(spinning)} {agree(spinning, 'read')} "
        f"100% busy at {watts:.0f} W"
    )
    if all("memory_activity_ratio" in track.gpu.values for track in spinning):
        evidence += " with no memory traffic"
    if (peak := max(track.peak for track in spinning)) > 1.2 * watts:
        evidence += f", after working at {peak:.0f} W"
    if resting := [track for track in silent if not track.gpu.fault]:
        evidence += f"; {names(resting)} {agree(resting, 'read')} idle"
    if failed := [track for track in silent if track.gpu.fault]:
        evidence += f"; {names(failed)} cannot be read"
    lead = spinning[0]
    gap = lead.mode_seconds / lead.mode_samples
    if gap >= _WIDE_GAP_SECONDS and MEAN_POWER not in lead.gpu.values:
        evidence += f". Work that fits between readings, {span(gap)} apart, would not show"
    odd = standstill.odd_ones
    advice = _HANG_ADVICE.format(whom=f"the rank on {names(odd)}" if odd else "each rank")
    return Finding(
        kind="hang",
        severity="critical",
        gpus=cards(spinning + silent),
        suspects=cards(odd),
        start=start,
        raised=now,
        evidence=evidence + ".",
        advice=advice if odd else f"No GPU here stands out: it may be another node's. {advice}",
        job_id=job_id,
        waiting_ratio=1.0,
    )


def _cause(suspects: Sequence[Side], waiters: Sequence[Side], stalls: bool, causes: Causes) -> str:
    known = {causes.get(side.track.card.key) for side in suspects}
    if known == {"link"}:
        return "link"
    if stalls:
        return "host_stall"
    slower = 0 < _mean(suspects, "clock") < SLOW_CLOCK * _mean(waiters, "clock")
    return "slowed" if slower or known == {"slowed"} else "more_work"


def _readings(sides: Sequence[Side], clocks: bool) -> str:
    text = (
        f"{names(side.track for side in sides)} read {_mean(sides, 'busy'):.0%} busy "
        f"at {_mean(sides, 'watts'):.0f} W"
    )
    if clocks and (hertz := _mean(sides, "clock")):
        text += f" and {hertz / 1e6:.0f} MHz"
    if all(side.window.memory is not None for side in sides):
        text += f" with {_mean(sides, 'memory'):.0%} memory activity"
    return text


def _mean(sides: Sequence[Side], field: str) -> float:
    values: list[float] = [x for side in sides if (x := getattr(side.window, field)) is not None]
    return sum(values) / len(values) if values else 0
