"""One reading over a run of any length, in a fixed number of buckets."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

MAX_BUCKETS = 1024
FINEST = 0.25  # seconds


class Timeline:
    """Bucket n begins at n x width, and widths double, so that all timelines share a grid."""

    def __init__(self) -> None:
        self.width = FINEST
        self._first = 0
        self._sums, self._seconds = array("f"), array("f")

    def add(self, start: float, end: float, value: float) -> None:
        self.extend([value], [end], [end - start])

    def extend(
        self, values: Sequence[float], ends: Sequence[float], spans: Sequence[float]
    ) -> None:
        """Readings in order of time. Each stands for its span, up to its end."""
        if not values:
            return
        start, end = ends[0] - spans[0], ends[-1]
        if not self._sums:
            while 2 * self.width <= min(spans[-1], 1):  # finer buckets would repeat each reading
                self.width *= 2
            self._first = math.floor(start / self.width)
        while end / self.width - self._first > MAX_BUCKETS:
            self._widen()
        low, high = math.floor(start / self.width), math.ceil(end / self.width)
        if (missing := high - self._first - len(self._sums)) > 0:
            for column in self._sums, self._seconds:
                column.extend([0] * missing)
        # A bucket gets the difference between the running totals at its two edges.
        sums, seconds = list(accumulate(map(mul, values, spans))), list(accumulate(spans))
        last, sum_before, seconds_before = len(ends) - 1, 0.0, 0.0
        first, width, n = self._first, self.width, 0
        for place in range(max(low - first, 0), high - first):
            edge = (first + place + 1) * width
            n = bisect_left(ends, edge, n, last)
            beyond = ends[n] - edge if ends[n] > edge else 0
            if beyond < spans[n]:
                total, weight = sums[n] - values[n] * beyond, seconds[n] - beyond
            else:  # the edge lies in a gap
                total, weight = (sums[n - 1], seconds[n - 1]) if n else (0, 0)
            self._sums[place] += total - sum_before
            self._seconds[place] += weight - seconds_before
            sum_before, seconds_before = total, weight

    def _widen(self) -> None:
        for column in self._sums, self._seconds:
            padded = [0.0] * (self._first % 2) + column.tolist() + [0.0]
            column[:] = array("f", map(sum, zip(padded[::2], padded[1::2], strict=False)))
        self._first //= 2
        self.width *= 2

    def means(self, width: float, buckets: range) -> list[float | None]:
        """On a grid at least as coarse as its own. None where nothing was read."""
        sums, seconds = [0.0] * len(buckets), [0.0] * len(buckets)
        factor = round(width / self.width)
        for n, (total, weight) in enumerate(zip(self._sums, self._seconds, strict=True)):
            if (bucket := (self._first + n) // factor) in buckets:
                sums[bucket - buckets.start] += total
                seconds[bucket - buckets.start] += weight
        return [
            total / weight if weight else None for total, weight in zip(sums, seconds, strict=True)
        ]
