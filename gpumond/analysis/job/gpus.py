"""A node's GPUs in a job. The node's counters give the total, and the readings each GPU's part."""

import math
from itertools import pairwise
from statistics import fmean, median

from gpumond.analysis.run.gpu_summary import GpuSummary
from gpumond.analysis.run.names import GpuRef
from gpumond.analysis.run.pace import Pace, step_times
from gpumond.analysis.run.stats import GpuStats
from gpumond.history.prometheus.counters import counted_split, unaccounted
from gpumond.history.prometheus.job_history import ENERGY, UNSPLIT, WAITING, GpuHistory, NodeHistory
from gpumond.model.readings import LIMIT, POWER, STEP, UTILIZATION, most_watts
from gpumond.model.split import TimeSplit

FITTING_ROUNDS = 30
_TRACE = 1e-3  # of every state on every GPU, for time that no scrape showed
# Of a GPU's time in the job. The energy of less would be taken for that of the whole.
LEAST_COVERAGE = 0.9
# GPUs that used this much more than the job was charged were shared with other jobs.
SHARED_RATIO = 1.1


def gpu_summaries(node: NodeHistory, step: float, seconds: float) -> list[GpuSummary]:
    """`seconds` is how long the node was in the job. What it did not count of that is unknown."""
    ordered = sorted(node.gpus.values(), key=lambda gpu: gpu.card.index)
    gpus = [_from_readings(node.name, gpu, step) for gpu in ordered]
    _divide_time(node.figures, gpus, seconds)
    _measure_energy(node.figures.get("energy"), ordered, gpus, step)
    if peak := node.figures.get("peak_memory_bytes"):  # the job's own, also between two scrapes
        for gpu in gpus:
            gpu.total.peak_memory = gpu.total.peak_memory and min(gpu.total.peak_memory, peak)
        max(gpus, key=lambda gpu: gpu.total.peak_memory or 0).total.peak_memory = peak
    return gpus


def _divide_time(figures: dict[str, float], gpus: list[GpuSummary], seconds: float) -> None:
    if "allocated" not in figures:  # the group `accounting` is dropped
        for gpu in gpus:
            seen = gpu.total.split
            scale = min(seconds / seen.total, 1) if seen.total else 0
            unknown = TimeSplit(unknown=seconds - seen.total * scale)
            _recount(gpu.total, unknown.plus(seen, scale))
        return
    counted = counted_split(figures)
    counted = counted.plus(TimeSplit(unknown=unaccounted(figures["allocated"], counted)))
    splits = _fitted([gpu.total.split for gpu in gpus], counted)
    for gpu, split in zip(gpus, splits, strict=True):
        if split.observed and gpu.total.observed:  # the scraped time stands for all of it
            scale = split.observed / gpu.total.observed
            gpu.total.sums = {k: [n * scale for n in pair] for k, pair in gpu.total.sums.items()}
            _recount(gpu.steady, TimeSplit().plus(gpu.steady.split, scale))
        _recount(gpu.total, split.plus(TimeSplit(unknown=max(seconds - split.total, 0))))


def _recount(stats: GpuStats, split: TimeSplit) -> None:
    """Unsplit time keeps its share of the working time, and step times theirs of the busy time."""
    if stats.unsplit:
        stats.unsplit *= split.working / stats.split.working
    if stats.busy:
        stats.steps = {step: n * split.busy / stats.busy for step, n in stats.steps.items()}
    stats.split = split


def _from_readings(node: str, history: GpuHistory, step: float) -> GpuSummary:
    gpu = GpuSummary(GpuRef(node, history.card))
    gpu.memory_total = history.means.get("memory_total_bytes")
    busy, power, waiting, unsplit, steps = (
        history.curves.get(name, {}) for name in (UTILIZATION, POWER, WAITING, UNSPLIT, STEP)
    )
    gpu.pace = Pace(sorted(steps.items()))
    times = sorted(busy.keys() | power.keys())
    # Each reading stands for the usual time between two scrapes, so that a gap is left out.
    gaps = sorted(b - a for a, b in pairwise(times))
    span = gaps[len(gaps) // 2] if gaps else step
    for name, curve in (UTILIZATION, busy), (POWER, power):
        gpu.timelines[name].width = 2 ** math.ceil(math.log2(span))
        for time, value in sorted(curve.items()):
            gpu.timelines[name].add(time - span, time, value)
    constant = history.means | ({POWER: fmean(power.values())} if power else {})
    for time in times:
        utilization = busy.get(time)
        share = min(waiting.get(time, 0) / utilization, 1) if utilization else 0
        sums = {} if utilization is None else {UTILIZATION: [utilization * span, span]}
        stats = GpuStats(TimeSplit.of(span, utilization, share), sums=sums)
        stats.unsplit = stats.split.working * unsplit.get(time, 0)
        stats.steps = step_times([(steps[time], span)] if time in steps else [])
        gpu.phases[None].add(stats)
    gpu.phases[None].add_means(constant, history.peak_memory)
    return gpu.finish(None)


def _fitted(seen: list[TimeSplit], total: TimeSplit) -> list[TimeSplit]:
    """Scales rows and columns in turn, until the GPUs have equal times and add up to `total`."""
    rows = [[part / (split.total or 1) + _TRACE for part in split] for split in seen]
    for _ in range(FITTING_ROUNDS):
        rows = [[part / (sum(row) or 1) for part in row] for row in rows]
        scales = [want / (sum(column) or 1) for want, *column in zip(total, *rows, strict=True)]
        rows = [[part * scale for part, scale in zip(row, scales, strict=True)] for row in rows]
    return [TimeSplit(*row) for row in rows]


def _measure_energy(
    charged: float | None, histories: list[GpuHistory], gpus: list[GpuSummary], step: float
) -> None:
    """Each figure was measured: none is a share of what the job was charged."""
    pairs = zip(histories, gpus, strict=True)
    energies = [_joules(history, gpu.total.seconds, step) for history, gpu in pairs]
    shared = charged is not None and sum(filter(None, energies)) > SHARED_RATIO * charged
    for gpu, joules in zip(gpus, energies, strict=True):
        gpu.total.joules = None if shared else joules
    if charged is not None and len(gpus) == 1:
        gpus[0].total.joules = charged


def _joules(gpu: GpuHistory, seconds: float, step: float) -> float | None:
    """By the card's energy counter, or else by its power readings."""
    counter, power = sorted(gpu.curves.get(ENERGY, {}).items()), gpu.curves.get(POWER, {})
    if len(counter) > 1 and counter[-1][0] - counter[0][0] >= LEAST_COVERAGE * seconds:
        joules = sum(max(after - before, 0) for (_, before), (_, after) in pairwise(counter))
        if 0 < joules <= most_watts(gpu.means.get(LIMIT)) * seconds:
            return joules
    interval = median([b - a for a, b in pairwise(sorted(power))] or [step])
    if power and (covered := len(power) * interval) >= LEAST_COVERAGE * seconds:
        return fmean(power.values()) * min(covered, seconds)
    return None
