"""Gathers one GPU's readings into buckets, and decides what time each reading stands for."""

from collections.abc import Sequence
from math import inf
from operator import mul, sub
from typing import NamedTuple

from gpumond.detect.constants import BUCKET_SECONDS, GAP_INTERVALS, LONGEST_INTERVAL
from gpumond.model.gpu import Card, Gpu, Values
from gpumond.model.readings import LIMIT, MEMORY_ACTIVITY, POWER, UTILIZATION, most_watts, possible
from gpumond.model.split import Bucket, TimeSplit


class Columns(NamedTuple):
    """A bucket's values of the three readings that tell work from waiting."""

    busy: list[float]
    watts: list[float]
    memory: list[float]


class OpenBucket:
    def __init__(self) -> None:
        self.pending: list[Gpu] = []
        self.read_at = -inf  # of the newest reading, pending or not
        self.interval: float | None = None  # between readings, lately
        self._closed_read_at: float | None = None
        self._counted_until: float | None = None

    @property
    def longest_interval(self) -> float:
        """Between two readings; any longer is a gap."""
        if self.interval is None:
            return LONGEST_INTERVAL
        return max(BUCKET_SECONDS, GAP_INTERVALS * self.interval)

    def skip_to(self, time: float) -> None:
        """The time until then is nobody's."""
        self._counted_until = time

    def close(
        self, card: Card, job_ids: tuple[str, ...], now: float, readable: bool
    ) -> tuple[Bucket, Columns]:
        """All busy time counts as working here. `split.py` moves the waiting out of it."""
        gpus, self.pending = self.pending, []
        times = [gpu.read_at or 0.0 for gpu in gpus]
        if self._counted_until is None:
            self._counted_until = times[0] if times else now
        start = end = self._counted_until
        spans = self._spans(times, start) if times else []
        overdue = not readable or now - self.read_at > self.longest_interval
        end = self._counted_until = max(start, now if overdue else self.read_at)

        readings = [gpu.values for gpu in gpus]
        rejected = [name for gpu in gpus if gpu.rejected for name in gpu.rejected]
        columns = _columns(readings)
        if not _are_possible(columns, readings):
            raw, readings = readings, list(map(possible, readings))
            rejected += [
                n for old, new in zip(raw, readings, strict=True) for n in old.keys() - new
            ]
            columns = _columns(readings)
        observed, busy = _integral(UTILIZATION, columns.busy, readings, spans)
        metered, joules = _integral(POWER, columns.watts, readings, spans)
        split = TimeSplit(
            busy, 0, max(observed - busy, 0), max(round(end - start - observed, 6), 0)
        )
        energy = joules if columns.watts else None
        return Bucket(
            card, split, times, spans, readings, energy, metered, rejected, job_ids
        ), columns

    def _spans(self, times: list[float], start: float) -> list[float]:
        """A reading stands for the time since the one before. After a gap, for one interval."""
        before, self._closed_read_at = self._closed_read_at, times[-1]
        spans = list(map(sub, times, [times[0] if before is None else before, *times]))
        if self.interval is None or max(spans) > self.longest_interval:
            for place in range(before is None, len(spans)):
                elapsed = spans[place]
                if elapsed > self.longest_interval:
                    spans[place] = self.interval or 0
                self._note_interval(elapsed)
        else:
            self._note_interval(max(spans))
        spans[0] = max(min(spans[0], times[0] - start), 0)
        return spans

    def _note_interval(self, elapsed: float) -> None:
        # It follows a change of pace within a few readings, and one gap moves it little.
        self.interval = min(elapsed, self.longest_interval)


def _columns(readings: Sequence[Values]) -> Columns:
    return Columns(
        [values[UTILIZATION] for values in readings if UTILIZATION in values],
        [values[POWER] for values in readings if POWER in values],
        [values[MEMORY_ACTIVITY] for values in readings if MEMORY_ACTIVITY in values],
    )


def _are_possible(columns: Columns, readings: Sequence[Values]) -> bool:
    """Sources drop what is impossible by itself. Only a log's power has yet to meet its limit."""
    return not columns.watts or max(columns.watts) <= most_watts(readings[-1].get(LIMIT))


def _integral(
    name: str, column: list[float], readings: Sequence[Values], spans: list[float]
) -> tuple[float, float]:
    """The seconds in which a reading was had, and its integral over them."""
    if len(column) < len(spans):
        spans = [span for span, values in zip(spans, readings, strict=True) if name in values]
    return sum(spans), sum(map(mul, spans, column))
