"""Separates one GPU's steady work from start-up, pauses and shutdown.

Advice rests on the steady part alone. Otherwise the imports and the compilation of a short run,
or the checkpoints of a long one, would pass for a slow data loader.
"""

from itertools import accumulate
from statistics import median

from gpumond.analysis.run.stats import GpuStats, combined

PAUSE_SECONDS = 30  # no kernel for this long is a pause, not a stall between steps
PAUSE_READINGS = 5  # in a sparse log, a few zeros in a row are chance
STRAY_KERNELS = 0.05  # of the usual utilization; so little does not end a pause
MAX_BINS = 128
SEGMENTS = 5
SHORT_SECONDS, FINISH_SECONDS = 600, 5


class SteadyWork:
    """The time from the first kernel to the last, with the pauses cut out."""

    def __init__(self) -> None:
        self.total = GpuStats()  # with nothing cut out
        self._bins: list[GpuStats] = []
        self.bin_seconds = 1.0
        self._busy = self._observed = 0.0  # seconds, of the time that had work
        self._idle, self._idle_readings = GpuStats(), 0

    @property
    def resolution(self) -> float:
        """The seconds within which it hardly matters when something happened."""
        return max(self.bin_seconds, self.total.split.total / MAX_BINS)

    @property
    def resting_utilization(self) -> float:
        return STRAY_KERNELS * self._busy / (self._observed or 1)

    def add(self, stats: GpuStats, readings: int = 1) -> None:
        """Takes `stats` over, and may add to it later."""
        self.total.add(stats)
        busy, observed = stats.busy, stats.observed
        if not observed:
            return
        if busy <= self.resting_utilization * observed:
            self._idle.add(stats)
            self._idle_readings += readings
            return
        if self._idle_readings:
            paused = self._idle.seconds >= PAUSE_SECONDS and self._idle_readings >= PAUSE_READINGS
            if self._bins and not paused:
                self._append(self._idle)
            self._idle, self._idle_readings = GpuStats(), 0
        self._append(stats)
        self._busy, self._observed = self._busy + busy, self._observed + observed

    def add_means(self, means: dict[str, float], peak_memory: float | None) -> None:
        """Readings that are known only for the whole time."""
        for part in self.total, *self._bins:
            if seconds := part.seconds:
                part.sums |= {name: [mean * seconds, seconds] for name, mean in means.items()}
            part.peak_memory = peak_memory

    def steady(self) -> GpuStats:
        return combined(self._steady_bins())

    def usual_utilization(self) -> float:
        """The median over equal segments, so that one bad stretch does not lower it."""
        bins = self._steady_bins()
        length = sum(each.observed for each in bins)
        if not length:
            return 0
        usual = median(
            _utilization(bins, length * n / SEGMENTS, length * (n + 1) / SEGMENTS)
            for n in range(SEGMENTS)
        )
        # Most of a short run may be warm-up. If it ends saturated, the host can keep up.
        finish = _utilization(bins, max(length - FINISH_SECONDS, 0), length)
        return max(usual, finish) if length < SHORT_SECONDS and finish >= 0.9 else usual

    def _append(self, stats: GpuStats) -> None:
        bins = self._bins
        if bins and bins[-1].seconds < self.bin_seconds:
            bins[-1].add(stats)
            return
        if len(bins) == MAX_BINS:
            for first, second in zip(bins[::2], bins[1::2], strict=True):
                first.add(second)
            del bins[1::2]
            self.bin_seconds *= 2
            # Sparse readings and steady minutes overfill their bins, and the later must keep up.
            while 2 * self.bin_seconds * len(bins) <= sum(each.seconds for each in bins):
                self.bin_seconds *= 2
        bins.append(stats)

    def _steady_bins(self) -> list[GpuStats]:
        """Without the ends, where loading or saving a model runs a kernel now and then."""
        splits = [each.split for each in self._bins]
        busy, observed = sum(s.busy for s in splits), sum(s.observed for s in splits)
        active = [n for n, s in enumerate(splits) if s.busy / s.observed >= busy / observed / 2]
        return self._bins[active[0] : active[-1] + 1] if active else []


def _utilization(bins: list[GpuStats], start: float, end: float) -> float:
    busy = 0.0
    for each, until in zip(bins, accumulate(each.observed for each in bins), strict=True):
        overlap = min(end, until) - max(start, until - each.observed)
        busy += max(overlap, 0) * each.busy / each.observed
    return busy / (end - start)
