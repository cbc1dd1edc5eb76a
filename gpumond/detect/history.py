"""Running totals of one GPU's readings, from which any window's means cost one subtraction."""

from bisect import bisect_right
from math import hypot
from operator import add, sub
from typing import NamedTuple

from gpumond.detect.buckets import Gauges
from gpumond.detect.constants import FLAT_DEVIATION, HISTORY_BUCKETS
from gpumond.detect.waiting.meter import Measurement

_JITTER = 1.0  # seconds by which a bucket may miss the edge of a window

# Count, sum and sum of squares of utilization, power and memory activity; readings without
# memory activity; count and sum of clocks; seconds spent spinning; seconds in which waiting was
# measured, and measured completely; seconds of that waiting, and of its part in short waits.
Totals = tuple[float, ...]


class Window(NamedTuple):
    """Means and variances of the readings after `start`, up to `end`."""

    start: float
    end: float
    samples: float
    busy: float
    busy_variance: float
    watts: float
    watts_variance: float
    memory: float | None
    memory_variance: float
    memory_off: float  # share of the readings in which no memory moved
    clock: float | None
    spinning: float  # share of the time
    waiting: float | None  # the same, where the GPU's own signals measured most of the time
    unmeasured: float  # share of the time
    in_steps: float  # its part in short waits that recur
    complete: bool  # whether `waiting` is all that there is

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def has_flat_power(self) -> bool:
        return self.watts_variance <= (FLAT_DEVIATION * self.watts) ** 2

    @property
    def independent(self) -> float:
        """NVML averages over up to a second, so faster readings repeat each other."""
        return max(1, min(self.samples, self.end - self.start))


class Mark(NamedTuple):
    """A point to measure from, which stays good when the history has moved on."""

    time: float
    totals: Totals


class History:
    def __init__(self) -> None:
        self.edges = [0.0]  # when each bucket ended
        self._totals: list[Totals] = [(0,) * 17]

    def restart(self, time: float) -> None:
        self.edges, self._totals = [time], self._totals[-1:]

    def append(
        self, end: float, columns: Gauges, clock: float | None, spinning: bool, own: Measurement
    ) -> None:
        (busy, watts, memory), seconds = columns, end - self.edges[-1]
        n, u, uu, n_w, w, ww, n_m, m, mm, off, n_clock, clocks, spun, *measured = self._totals[-1]
        if own.share is not None and busy:
            waited = own.share * sum(busy) / len(busy) * seconds
            more = seconds, seconds * own.complete, waited, waited * own.in_steps
            measured = list(map(add, measured, more))
        self._totals.append((
            n + len(busy), u + sum(busy), uu + hypot(*busy) ** 2,
            n_w + len(watts), w + sum(watts), ww + hypot(*watts) ** 2,
            n_m + len(memory), m + sum(memory), mm + hypot(*memory) ** 2,
            off + memory.count(0.0),
            n_clock + 1 if clock else n_clock, clocks + clock if clock else clocks,
            spun + seconds if spinning else spun,
            *measured,
        ))  # fmt: skip
        self.edges.append(end)
        if len(self.edges) > HISTORY_BUCKETS:
            del self.edges[0], self._totals[0]

    def last(self, seconds: float, samples: int, not_before: float = 0) -> Window | None:
        """The newest stretch that has both that length and that many readings, or all there is."""
        edges, totals = self.edges, self._totals
        first = bisect_right(edges, edges[-1] - seconds + _JITTER, 1, len(edges) - 1) - 1
        while first and totals[-1][0] - totals[first][0] < samples:
            first -= 1
        if not_before > edges[first]:
            first = min(self._index(not_before), len(edges) - 2)
        return _window(edges[first], totals[first], edges[-1], totals[-1])

    def between(self, start: float, end: float, *without: float) -> Window | None:
        """`without` is the start and end of a part to leave out, which moves the start on."""
        edges, totals, early, late = self.edges, self._totals, self._index(start), self._index(end)
        time, before = edges[early], totals[early]
        if without:
            first, last = map(self.mark, without)
            time += last.time - first.time
            before = tuple(map(add, before, map(sub, last.totals, first.totals)))
        return _window(time, before, edges[late], totals[late])

    def mark(self, time: float) -> Mark:
        index = self._index(time)
        return Mark(self.edges[index], self._totals[index])

    def since(self, mark: Mark) -> Window | None:
        return _window(*mark, self.edges[-1], self._totals[-1])

    def _index(self, time: float) -> int:
        return (bisect_right(self.edges, time + _JITTER) or 1) - 1


def _window(start: float, before: Totals, end: float, after: Totals) -> Window | None:
    (n, u, uu, n_w, w, ww, n_m, m, mm, off, n_clock, clock, spun,
     measured, complete, waited, in_steps) = map(sub, after, before)  # fmt: skip
    if not n or not n_w or (seconds := end - start) <= 0:
        return None
    u, w = u / n, w / n_w
    m = m / n_m if n_m else 0
    # Rounding can leave the variance of a flat reading a hair below zero, hence abs.
    return Window._make((
        start, end, n,
        u, abs(uu / n - u * u),
        w, abs(ww / n_w - w * w),
        m if n_m else None, abs(mm / n_m - m * m) if n_m else 0, off / n_m if n_m else 0,
        clock / n_clock if n_clock else None,
        spun / seconds,
        waited / seconds if 2 * measured >= seconds else None,
        1 - measured / seconds, in_steps / seconds, 2 * complete >= seconds,
    ))  # fmt: skip
