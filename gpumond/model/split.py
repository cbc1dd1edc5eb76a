"""The time split: the one account of a GPU's time, which every view shows."""

from collections.abc import Sequence
from typing import NamedTuple

from gpumond.model.gpu import Card, Values


class TimeSplit(NamedTuple):
    """In seconds. The four add up to all of the time."""

    working: float = 0  # a kernel ran, and was not seen to wait
    waiting: float = 0  # a kernel ran, and did no work
    idle: float = 0  # no kernel ran
    unknown: float = 0  # not observed

    @classmethod
    def of(cls, seconds: float, utilization: float | None, waiting_share: float = 0) -> "TimeSplit":
        """`waiting_share` is a share of the busy time."""
        if utilization is None:
            return cls(unknown=seconds)
        busy = seconds * utilization
        return cls(busy * (1 - waiting_share), busy * waiting_share, seconds - busy)

    @property
    def busy(self) -> float:
        return self.working + self.waiting

    @property
    def observed(self) -> float:
        return self.working + self.waiting + self.idle

    @property
    def total(self) -> float:
        return self.observed + self.unknown  # sum() rounds differently from Python 3.12 on

    @property
    def waiting_share(self) -> float:
        """Of the busy time."""
        return self.waiting / self.busy if self.waiting else 0

    def plus(self, other: "TimeSplit", weight: float = 1) -> "TimeSplit":
        return TimeSplit(
            self.working + weight * other.working,
            self.waiting + weight * other.waiting,
            self.idle + weight * other.idle,
            self.unknown + weight * other.unknown,
        )

    def with_waiting(self, share: float) -> "TimeSplit":
        busy = self.busy
        return TimeSplit(busy * (1 - share), busy * share, self.idle, self.unknown)

    def as_json(self) -> dict[str, float | None]:
        """Where nothing was observed, the first three are absent and not zero."""
        return {
            f"{name}_seconds": round(seconds, 3) if self.observed or name == "unknown" else None
            for name, seconds in zip(self._fields, self, strict=True)
        }


class Bucket(NamedTuple):
    """One GPU's time since the verdict before. Every account of time is a sum of these."""

    card: Card
    split: TimeSplit
    times: Sequence[float] = ()  # of the readings
    spans: Sequence[float] = ()  # the seconds that each reading stands for
    readings: Sequence[Values] = ()
    energy_joules: float | None = None
    metered_seconds: float = 0  # that the energy is of
    rejected: Sequence[str] = ()  # a name for each value that could not be true
    job_ids: tuple[str, ...] = ()  # of the jobs that held the GPU
    unsplit: bool = False  # its `working` time was only seen to be busy, and may hold waiting
    measured: bool = False  # its own signals settled its split, so that no peer can add to it

    def settled(self, split: TimeSplit, unsplit: bool, measured: bool) -> "Bucket":
        """As `_replace` would give it, in a third of the time."""
        return Bucket._make((self.card, split, *self[2:-2], unsplit, measured))
