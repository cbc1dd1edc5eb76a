"""Readings summed over time. Tallies add up, so that any stretch of a run is one more tally."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from gpumond.model.gpu import Values
from gpumond.model.readings import NVLINK_RATES

UTILIZATION, POWER, LIMIT = "utilization_ratio", "power_watts", "power_limit_watts"
MEMORY_ACTIVITY, DRAM = "memory_activity_ratio", "dram_activity_ratio"
SM, TENSOR = "sm_activity_ratio", "tensor_activity_ratio"
PCIE_OUT, PCIE_IN = "pcie_transmit_bytes_per_second", "pcie_receive_bytes_per_second"
NVLINK_OUT, NVLINK_IN = NVLINK_RATES
TRAFFIC = (PCIE_OUT, PCIE_IN, NVLINK_OUT, NVLINK_IN)
KEPT = (UTILIZATION, POWER, LIMIT, MEMORY_ACTIVITY, DRAM, SM, TENSOR, *TRAFFIC)

# Not readings, but tallied like them.
WAITING = "waiting_ratio"
QUIET = "quiet_ratio"  # of the time, in readings during which no kernel ran at all


@dataclass(slots=True)
class Tally:
    seconds: float = 0
    sums: dict[str, list[float]] = field(default_factory=dict)  # [value x seconds, seconds]
    peak_memory: float | None = None

    def add(self, values: Values, waiting: float | None, seconds: float) -> None:
        self.seconds += seconds
        for name in KEPT:
            if name in values:
                self._count(name, values[name] * seconds, seconds)
        if UTILIZATION in values:
            self._count(QUIET, 0 if values[UTILIZATION] else seconds, seconds)
        if waiting is not None:
            self._count(WAITING, waiting * seconds, seconds)
        self._reach(values.get("memory_used_bytes"))

    def absorb(self, other: "Tally") -> None:
        self.seconds += other.seconds
        for name, (total, seconds) in other.sums.items():
            self._count(name, total, seconds)
        self._reach(other.peak_memory)

    def total(self, name: str) -> float | None:
        """The integral over time: joules from watts, bytes from a rate, seconds from a ratio."""
        return self.sums[name][0] if name in self.sums else None

    def mean(self, name: str) -> float | None:
        return self.sums[name][0] / self.sums[name][1] if name in self.sums else None

    def covered(self, name: str) -> float:
        return self.sums[name][1] if name in self.sums else 0

    @property
    def known(self) -> float:
        """Seconds in which utilization was read."""
        return self.covered(UTILIZATION)

    @property
    def busy(self) -> float:
        """Seconds in which a kernel ran, be it only to wait."""
        return self.total(UTILIZATION) or 0

    @property
    def idle(self) -> float:
        return max(self.known - self.busy, 0)

    @property
    def waiting(self) -> float:
        return min(self.total(WAITING) or 0, self.busy)

    def _count(self, name: str, total: float, seconds: float) -> None:
        if pair := self.sums.get(name):
            pair[0] += total
            pair[1] += seconds
        else:
            self.sums[name] = [total, seconds]

    def _reach(self, memory: float | None) -> None:
        if memory is not None and (self.peak_memory is None or memory > self.peak_memory):
            self.peak_memory = memory


def combined(tallies: Iterable[Tally]) -> Tally:
    whole = Tally()
    for tally in tallies:
        whole.absorb(tally)
    return whole
