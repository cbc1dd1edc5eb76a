"""Reduces the driver's power samples to a few numbers, so that no waveform travels further."""

from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from itertools import chain

from gpumond.model.readings import (
    PEAK_POWER,
    PLATEAU_POWER,
    SAMPLED_PEAK,
    SAMPLED_POWER,
    STEP,
    TROUGH_POWER,
)
from gpumond.sources.period import period

LEVEL_SECONDS, LEVEL_READS = 45, 4  # the levels are of this long, or else of this many reads
STEP_SAMPLES = 2048  # 41 s at the usual spacing, which holds four steps of 10 s
GAP_SPACINGS = 8  # a busy driver takes a sample up to two spacings late
TROUGH, PEAK, HIGH = 0.03, 0.98, 0.9  # quantiles


class Waveform:
    def __init__(self) -> None:
        self._reads: deque[tuple[float, Sequence[int]]] = deque()  # each one's end, and milliwatts
        self._unbroken, self._unbroken_seconds = array("I"), 0.0  # the samples since the last gap
        self._unsearched = 0
        self._step: float | None = None

    def add(self, start: float, end: float, milliwatts: Sequence[int]) -> dict[str, float]:
        """Takes two or more new samples, with the times of the first and the last."""
        self._follow_step(start, end, milliwatts)
        reads = self._reads
        reads.append((end, array("I", sorted(milliwatts))))  # sorted runs merge quickly
        while len(reads) > LEVEL_READS and not 0 <= end - reads[0][0] < LEVEL_SECONDS:
            reads.popleft()
        levels = sorted(chain.from_iterable(samples for _, samples in reads))
        trough, peak, high = (levels[int(q * len(levels))] for q in (TROUGH, PEAK, HIGH))
        upper = min(bisect_right(levels, (trough + high) / 2), len(levels) - 1)
        values = {
            SAMPLED_POWER: round(sum(milliwatts) / len(milliwatts) / 1000, 1),
            SAMPLED_PEAK: round(max(milliwatts) / 1000, 1),
            TROUGH_POWER: round(trough / 1000, 1),
            PLATEAU_POWER: round(levels[(upper + len(levels)) // 2] / 1000, 1),
            PEAK_POWER: round(peak / 1000, 1),
        }
        return values | {STEP: self._step} if self._step else values

    def _follow_step(self, start: float, end: float, milliwatts: Sequence[int]) -> None:
        wave, spacing = self._unbroken, (end - start) / (len(milliwatts) - 1)
        before = self._reads[-1][0] if self._reads else 0
        if not 0 < start - before <= GAP_SPACINGS * spacing:
            del wave[:]
            self._unbroken_seconds, before = 0, start - spacing
        wave.extend(milliwatts)
        # The driver drops a sample now and then, so their spacing is taken from the whole span.
        spacing = (self._unbroken_seconds + end - before) / len(wave)
        del wave[:-STEP_SAMPLES]
        self._unbroken_seconds = spacing * len(wave)
        self._unsearched += len(milliwatts)
        if self._unsearched >= len(wave) / 4:  # sooner, the answer would hardly be different
            samples, self._unsearched = period(wave), 0
            self._step = samples and float(f"{samples * spacing:.3g}")
