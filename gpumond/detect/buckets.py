"""Gathers one GPU's readings into buckets, and decides what time each reading stands for."""

from collections.abc import Sequence
from math import inf
from operator import mul, sub
from typing import Any

from gpumond.detect.constants import BUCKET_SECONDS, GAP_INTERVALS, LONGEST_INTERVAL
from gpumond.model.columns import column_of, column_with
from gpumond.model.gpu import Card, Values
from gpumond.model.readings import LIMIT, MEMORY_ACTIVITY, POWER, UTILIZATION, most_watts, possible
from gpumond.model.split import Bucket, TimeSplit

# A bucket's utilization, power and memory activity, which tell work from waiting.
Gauges = tuple[list[float], list[float], list[float]]


class OpenBucket:
    def __init__(self) -> None:
        self.pending: list[tuple[Values, float, tuple[str, ...]]] = []  # values, time, rejected
        self.read_at = -inf  # of the newest reading, pending or not
        self.counted_until = inf
        self.longest_interval: float = LONGEST_INTERVAL  # any longer without a reading is a gap
        self._interval = 0.0  # between readings, lately
        self._closed_read_at = inf
        self._batch: tuple[Sequence[Any], ...] | None = None  # in place of `pending`, as columns
        self._held = False  # whether the pending reading was kept back from the last bucket

    def fill(self, times: Sequence[float], readings: Sequence[Values]) -> None:
        """With steady minutes of a log, when nothing is pending."""
        self._batch, self.read_at = (readings, times, ()), times[-1]

    def close(
        self, card: Card, job_ids: tuple[str, ...], now: float, readable: bool
    ) -> tuple[Bucket, Gauges]:
        """All busy time counts as working here. `split.py` moves the waiting out of it."""
        if (self._held or not self._interval) and self._awaits_pace():
            return Bucket(card, TimeSplit(), job_ids=job_ids), ([], [], [])
        gpus, self.pending = self.pending, []
        rows = zip(*gpus, strict=True) if gpus else [()] * 3
        (readings, times, dropped), self._batch = self._batch or rows, None
        start = self.counted_until if self.counted_until < inf else min([*times, now])
        spans = self._spans(times, start) if times else []
        overdue = not readable or now - self.read_at > self.longest_interval
        end = self.counted_until = max(start, now if overdue else self.read_at)

        rejected = sum(dropped, ())
        busy, watts, _ = columns = _columns(readings)
        # Sources drop what is impossible by itself. Only a log's power has yet to meet its limit.
        if watts and max(watts) > most_watts(readings[-1].get(LIMIT)):
            raw, readings = readings, tuple(map(possible, readings))
            for old, new in zip(raw, readings, strict=True):
                rejected += tuple(old.keys() - new)
            busy, watts, _ = columns = _columns(readings)
        observed, worked = _integral(UTILIZATION, busy, readings, spans)
        metered, joules = _integral(POWER, watts, readings, spans)
        unknown = end - start - observed
        split = TimeSplit(worked, 0, abs(observed - worked), unknown if unknown > 1e-6 else 0)
        energy = joules if watts else None
        bucket = Bucket(card, split, times, spans, readings, energy, metered, rejected, job_ids)
        return bucket, columns

    def note_interval(self, elapsed: float) -> None:
        """It follows a change of pace within a few readings, and one gap moves it little."""
        if elapsed != self._interval:
            self._interval = min(elapsed, self.longest_interval)
            self.longest_interval = max(BUCKET_SECONDS, GAP_INTERVALS * self._interval)

    def _awaits_pace(self) -> bool:
        """A first interval that is very long may be a gap or the pace. The next one tells."""
        first = not self._interval and self.read_at - self._closed_read_at > self.longest_interval
        if self._held and len(self.pending) > 1:
            held, then = (time for _, time, _ in self.pending[:2])
            self.longest_interval = max(self.longest_interval, GAP_INTERVALS * (then - held))
        self._held = first and len(self.pending) == 1 and not self._held
        return self._held

    def _spans(self, times: Sequence[float], start: float) -> list[float]:
        """A reading stands for the time since the one before. After a gap, for one interval."""
        before, self._closed_read_at = min(self._closed_read_at, times[0]), times[-1]
        spans = list(map(sub, times, (before, *times)))
        if self._interval and (longest := max(spans)) <= self.longest_interval:
            self.note_interval(longest)
        else:
            for place, elapsed in enumerate(spans):
                spans[place] = self._interval if elapsed > self.longest_interval else elapsed
                self.note_interval(elapsed)
        if start > before:
            spans[0] = max(min(spans[0], times[0] - start), 0)
        return spans


def _columns(readings: Sequence[Values]) -> Gauges:
    return (
        column_of(UTILIZATION, readings),
        column_of(POWER, readings),
        column_of(MEMORY_ACTIVITY, readings),
    )


def _integral(
    name: str, column: list[float], readings: Sequence[Values], spans: Sequence[float]
) -> tuple[float, float]:
    """The seconds in which a reading was had, and its integral over them."""
    if len(column) < len(spans):
        _, spans = column_with(name, readings, spans)
    return sum(spans), sum(map(mul, spans, column))
