"""What a job has shown of one GPU's power: at rest, at its peak, and in its usual work."""

import re
from functools import lru_cache
from math import inf

from gpumond.detect import constants as c
from gpumond.detect.history import Window


class Baseline:
    def __init__(self) -> None:
        self.rest = inf  # the least that a card like it drew, loaded and idle
        self.peak = 0.0  # the most that it has sustained
        self.job_peak = 0.0  # the same, of any card like it
        self.highest = 0.0  # in one reading
        self.has_moved_memory = False  # a GB10's memory activity is stuck at 0
        self.usual = Usual()

    def note_work(self, recent: Window, highest: float) -> None:
        self.highest = max(self.highest, highest)
        self.has_moved_memory |= bool(recent.memory)
        if recent.watts > self.peak and recent.busy > c.RESTING:
            self.peak = recent.watts

    def guess_limit(self, model: str | None) -> float:
        return max(family_limit(model), self.ceiling / c.PEAK_SHARE)

    @property
    def ceiling(self) -> float:
        """What it is known to be able to draw, where its limit is not known."""
        return max(self.job_peak, self.highest / c.OVERSHOOT)


class Usual:
    """Mean readings of the time in which the GPU worked and nobody waited."""

    def __init__(self, memory_used: float = 0) -> None:
        self.memory_used = memory_used  # another footprint is another program, or stage of one
        self.busy = self.watts = self.memory = self.clock = 0.0
        self._seconds = 0.0

    @property
    def is_known(self) -> bool:
        return self._seconds >= c.RECENT_SECONDS

    def learn(self, window: Window, seconds: float) -> None:
        self._seconds = min(self._seconds + seconds, max(c.LONG_SECONDS, window.seconds))
        weight = min(1, seconds / self._seconds)
        self.busy += weight * (window.busy - self.busy)
        self.watts += weight * (window.watts - self.watts)
        self.memory += weight * ((window.memory or 0) - self.memory)
        self.clock += weight * ((window.clock or 0) - self.clock)

    def interrupt(self) -> None:
        """Chance makes a stall look even now and then, which must not add up to its usual work."""
        if not self.is_known:
            self._seconds = 0


@lru_cache(maxsize=64)
def family_limit(model: str | None) -> float:
    limits = c.FAMILY_LIMITS.items()
    return next((watts for name, watts in limits if re.search(rf"\b({name})\b", model or "")), 0)


def work_ratio(watts: float, other_watts: float, floor: float) -> float:
    """Power above the floor rises in step with the work done."""
    floor = min(floor, (1 - c.FLAT) * other_watts)  # the floor may be a guess, and too high
    return max(0, (watts - floor) / (other_watts - floor)) if other_watts > 0 else 1
