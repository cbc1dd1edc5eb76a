"""Time-weighted sums of a GPU's readings. They can be added up over time and over GPUs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from operator import mul, not_

from gpumond.analysis.run.pace import StepTimes, add_step_times, step_times, usual_step
from gpumond.model.columns import column_of, column_with, names_in
from gpumond.model.gpu import Values
from gpumond.model.readings import (
    FLOPS,
    LIMIT,
    MEMORY_ACTIVITY,
    MEMORY_USED,
    NVLINK_RATES,
    POWER,
    SM_ACTIVITY,
    STEP,
    UTILIZATION,
)
from gpumond.model.split import Bucket, TimeSplit

DRAM, TENSOR = "dram_activity_ratio", "tensor_activity_ratio"
PCIE_OUT, PCIE_IN = "pcie_transmit_bytes_per_second", "pcie_receive_bytes_per_second"
NVLINK_OUT, NVLINK_IN = NVLINK_RATES
TRAFFIC = (PCIE_OUT, PCIE_IN, NVLINK_OUT, NVLINK_IN)
AVERAGED = {UTILIZATION, POWER, LIMIT, MEMORY_ACTIVITY, DRAM, SM_ACTIVITY, TENSOR, FLOPS, *TRAFFIC}
ZERO_UTILIZATION = "zero_utilization_ratio"  # derived: the share of readings with no kernel
STEP_COVERAGE = 0.25  # of the busy time; a step that was clear for less says little about the rest
_NO_TIME = TimeSplit()
_DIGITS = 6  # the parts of 30 s may add up to 29.999999999999996, which is short of a limit of 30


@dataclass(slots=True)
class GpuStats:
    split: TimeSplit = _NO_TIME
    joules: float | None = None
    sums: dict[str, list[float]] = field(default_factory=dict)  # [value x seconds, seconds]
    peak_memory: float | None = None
    unsplit: float = 0  # the seconds of `split.working` that could not be told from waiting
    steps: StepTimes = field(default_factory=dict)

    @classmethod
    def of(cls, readings: Sequence[Values], spans: Sequence[float]) -> "GpuStats":
        """The readings alone. Their time and energy come from `apportion`."""
        sums: dict[str, list[float]] = {}
        names = names_in(readings)
        for name in AVERAGED.intersection(names):
            column, weights = column_with(name, readings, spans)
            seconds = sum(weights)
            sums[name] = [sum(map(mul, column, weights)), seconds]
            if name == UTILIZATION:
                sums[ZERO_UTILIZATION] = [sum(compress(weights, map(not_, column))), seconds]
        memory = max(column_of(MEMORY_USED, readings)) if MEMORY_USED in names else None
        stats = cls(sums=sums, peak_memory=memory)
        if STEP in names:
            stats.steps = step_times(zip(*column_with(STEP, readings, spans), strict=True))
        return stats

    def add(self, other: "GpuStats") -> None:
        self.split = self.split.plus(other.split)
        self.unsplit += other.unsplit
        if other.steps:
            add_step_times(self.steps, other.steps)
        if other.joules is not None:
            self.joules = (self.joules or 0) + other.joules
        for name, (total, seconds) in other.sums.items():
            if pair := self.sums.get(name):
                pair[0] += total
                pair[1] += seconds
            else:
                self.sums[name] = [total, seconds]
        if other.peak_memory is not None:
            self.peak_memory = max(self.peak_memory or 0, other.peak_memory)

    def total(self, name: str) -> float | None:
        """The integral over time: bytes from a rate, seconds from a ratio."""
        return self.sums[name][0] if name in self.sums else None

    def mean(self, name: str) -> float | None:
        return self.sums[name][0] / self.sums[name][1] if name in self.sums else None

    @property
    def step(self) -> float | None:
        """The usual step time, where it is clear."""
        covered = sum(self.steps.values()) >= STEP_COVERAGE * self.busy
        return usual_step(self.steps) if covered else None

    @property
    def seconds(self) -> float:
        return round(self.split.total, _DIGITS)

    @property
    def observed(self) -> float:
        return round(self.split.observed, _DIGITS)

    @property
    def busy(self) -> float:
        return self.split.busy

    @property
    def idle(self) -> float:
        return self.split.idle

    @property
    def waiting(self) -> float:
        return self.split.waiting


def combined(all_stats: Iterable[GpuStats]) -> GpuStats:
    whole = GpuStats()
    for stats in all_stats:
        whole.add(stats)
    return whole


def apportion(
    buckets: Sequence[Bucket], all_stats: Sequence[GpuStats], lengths: Sequence[float]
) -> None:
    """Divides the buckets' time and energy among their slices, in proportion to the readings."""
    split = TimeSplit._make(map(sum, zip(*[bucket.split for bucket in buckets], strict=True)))
    unsplit = sum([bucket.split.working for bucket in buckets if bucket.unsplit])
    energy = [bucket.energy_joules for bucket in buckets if bucket.energy_joules is not None]
    ran = [stats.total(UTILIZATION) or 0 for stats in all_stats]
    read = [stats.sums.get(UTILIZATION, (0, 0))[1] for stats in all_stats]
    shares = zip(
        _shares(ran),
        _shares([max(a - b, 0) for a, b in zip(read, ran, strict=True)]),
        _shares([max(a - b, 0) for a, b in zip(lengths, read, strict=True)]),
        _shares([stats.total(POWER) or 0 for stats in all_stats]),
        strict=True,
    )
    for stats, (busy, idle, unknown, power) in zip(all_stats, shares, strict=True):
        stats.split = TimeSplit(
            split.working * busy, split.waiting * busy, split.idle * idle, split.unknown * unknown
        )
        if unsplit:
            stats.unsplit = unsplit * busy
        if energy and POWER in stats.sums:
            stats.joules = sum(energy) * power


def _shares(weights: list[float]) -> list[float]:
    whole = sum(weights)
    return [weight / whole if whole else 1 / len(weights) for weight in weights]
