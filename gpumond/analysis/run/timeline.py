"""One reading over a run of any length, in a fixed number of buckets."""

import math
from array import array

MAX_BUCKETS = 4096
FINEST = 0.25  # seconds


class Timeline:
    """Bucket n begins at n x width, and widths double, so that all timelines share a grid."""

    def __init__(self) -> None:
        self.width = FINEST
        self._first = 0
        self._sums, self._seconds = array("f"), array("f")

    def add(self, start: float, end: float, value: float) -> None:
        if not self._sums:
            self._first = math.floor(start / self.width)
        while end / self.width - self._first > MAX_BUCKETS:
            self._widen()
        low, high = math.floor(start / self.width), math.ceil(end / self.width)
        if (missing := high - self._first - len(self._sums)) > 0:
            for column in self._sums, self._seconds:
                column.extend([0] * missing)
        for bucket in range(max(low, self._first), high):
            seconds = min(end, (bucket + 1) * self.width) - max(start, bucket * self.width)
            self._sums[bucket - self._first] += value * seconds
            self._seconds[bucket - self._first] += seconds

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
