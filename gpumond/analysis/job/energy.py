"""A job's energy. Each figure was measured: none is a share of another."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median

from gpumond.history.prometheus.job_history import ENERGY, GpuHistory, NodeHistory
from gpumond.model.readings import LIMIT, POWER, most_watts

# Of a GPU's time in the job. The energy of less would be taken for that of the whole.
LEAST_COVERAGE = 0.9
# GPUs that used this much more than the job was charged were shared with other jobs.
SHARED_RATIO = 1.1


def gpu_joules(
    node: NodeHistory, gpus: Sequence[GpuHistory], seconds: Sequence[float], step: float
) -> list[float | None]:
    """`seconds` is each GPU's time in the job."""
    charged = node.figures.get("energy")
    if charged is not None and len(gpus) == 1:
        return [charged]
    measured = [_measured(gpu, time, step) for gpu, time in zip(gpus, seconds, strict=True)]
    if charged is not None and sum(filter(None, measured)) > SHARED_RATIO * charged:
        return [None] * len(gpus)
    return measured


def node_joules(node: NodeHistory, gpus: Sequence[float | None]) -> float | None:
    """The job's own counter also has the time that no scrape saw."""
    return node.figures.get("energy", whole_sum(gpus))


def whole_sum(parts: Sequence[float | None]) -> float | None:
    return None if None in parts else sum(filter(None, parts))


def _measured(gpu: GpuHistory, seconds: float, step: float) -> float | None:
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
