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
        self.top_clock = 0.0  # the highest that it has sustained at work
        self.work_watts = 0.0  # the mean of its latest readings that were above spinning
        self._work_readings = 0
        self.has_moved_memory = False  # a GB10's memory activity is stuck at 0
        self._highest = 0.0  # in one reading
        # Its usual work: means of the time in which it worked and nobody waited.
        self.busy = self.watts = self.memory = self.clock = 0.0
        self.knows_usual = False
        self._seconds = self._footprint = 0.0

    @property
    def ceiling(self) -> float:
        """What it is known to be able to draw, where its limit is not known."""
        return max(self.job_peak, self._highest / c.OVERSHOOT)

    def note_work(self, recent: Window, powers: list[float], floor: float) -> None:
        spinning = c.spin_watts(floor)
        if working := [watts for watts in powers if watts > spinning]:
            self._work_readings = min(self._work_readings, c.LONG_SAMPLES) + len(working)
            self.work_watts += (sum(working) - len(working) * self.work_watts) / self._work_readings
        if recent.busy >= c.BUSY and recent.clock and recent.clock > self.top_clock:
            self.top_clock = recent.clock
        if powers and (highest := max(powers)) > self._highest:
            self._highest = highest
        self.has_moved_memory |= bool(recent.memory)
        if recent.watts > self.peak and recent.busy > c.RESTING:
            self.peak = recent.watts

    def learn(self, window: Window | None, memory_used: float, seconds: float) -> None:
        """`window` is None unless the GPU works and nobody waits."""
        if abs(memory_used - self._footprint) > c.SAME_FOOTPRINT * memory_used:
            self._footprint, self._seconds = memory_used, 0  # another program, or stage of one
        if window and seconds and window.busy >= c.BUSY and window.samples >= c.RECENT_SAMPLES:
            self._seconds = min(self._seconds + seconds, max(c.LONG_SECONDS, window.seconds))
            weight = seconds / self._seconds if seconds < self._seconds else 1
            self.busy += weight * (window.busy - self.busy)
            self.watts += weight * (window.watts - self.watts)
            self.memory += weight * ((window.memory or 0) - self.memory)
            self.clock += weight * ((window.clock or 0) - self.clock)
        elif not self.knows_usual:
            self._seconds = 0  # chance makes a stall look even now and then, which must not add up
        self.knows_usual = self._seconds >= c.RECENT_SECONDS


@lru_cache(maxsize=64)
def family_limit(model: str | None) -> float:
    limits = c.FAMILY_LIMITS.items()
    return next((watts for name, watts in limits if re.search(rf"\b({name})\b", model or "")), 0)


def work_ratio(watts: float, other_watts: float, floor: float) -> float:
    """Power above the floor rises in step with the work done."""
    floor = min(floor, (1 - c.FLAT) * other_watts)  # the floor may be a guess, and too high
    return max(0, (watts - floor) / (other_watts - floor)) if other_watts > 0 else 1
