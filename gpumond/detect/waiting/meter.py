"""Measures one GPU's waiting from its own signals, with no peer and no history.

Power samples show each wait of about 50 ms or more, as a dip to the floor. SM activity shows waits
of any length, but kernels that are too narrow for the card lower it just as much.
"""

import re
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from gpumond.detect import constants as c
from gpumond.model import readings as r
from gpumond.model.columns import column_of
from gpumond.model.finding import Reason
from gpumond.model.gpu import Values
from gpumond.model.split import Bucket

_SAMPLED = {r.SAMPLED_POWER, r.SAMPLED_PEAK, r.TROUGH_POWER, r.PLATEAU_POWER, r.PEAK_POWER}
_HOPPER = re.compile(r"\bG?H\d")  # later cards can hold their power up, so that no wait shows in it


class Measurement(NamedTuple):
    """Of one bucket."""

    share: float | None = None  # of its busy time; None where the signals cannot tell
    doubt: Reason | None = None  # why there may be more waiting than that
    complete: bool = False  # both signals agree, so that no peer can add to it
    in_steps: bool = False  # the waits are short and many, and not a part of one pause


class Moment(NamedTuple):
    """One reading, with the share of its time that power shows to be work."""

    time: float
    busy: float
    work: float | None
    sm: float | None

    @property
    def waiting(self) -> float:
        return 0 if self.work is None else self.busy - self.work


class Meter:
    def __init__(self) -> None:
        self.moments: deque[Moment] = deque()  # of about the last minute
        self._means: tuple[float | None, float | None] = None, None  # SM activity and busy time
        self._works: deque[float | None] = deque(maxlen=c.HISTORY_BUCKETS)  # since those were read
        self._beside_means = 0.0  # the waiting share, by power, of the time that those are of

    def measure(self, bucket: Bucket, floor: float, limit: float, paused: bool) -> Measurement:
        """`paused` says that a pause ended so lately that the SM activity may still hold it."""
        last, new = bucket.readings[-1], self._take(bucket, floor, limit)
        sampled = last.keys() >= _SAMPLED
        if not new or not bucket.split.busy:
            return Measurement(0, complete=sampled)
        if sampled and last[r.PEAK_POWER] < _least_heavy(floor, limit):
            return Measurement(doubt="light_work")
        by_power, always_busy = self._beside_means, self._is_always_busy(new)
        if always_busy and (busy := sum(one.busy for one in new)):
            by_power = max(0, sum(one.waiting for one in new) / busy)
        in_steps = sampled and _longest_rest(new) < c.REST_SECONDS
        shortfall = self._shortfall(bucket, always_busy)
        if shortfall is None or (paused and not sampled):
            return Measurement(by_power if sampled else None, "partly_measured", False, in_steps)
        hidden = shortfall - self._beside_means
        if hidden < c.SM_TOLERANCE or paused:
            return Measurement(by_power, None, sampled, in_steps)
        if _is_waiting(bucket, shortfall, floor, limit):
            share = min(1, by_power + hidden)
            return Measurement(share, None if sampled else "partly_measured", sampled, in_steps)
        doubt: Reason = "unsplit" if hidden >= c.UNEXPLAINED else "partly_measured"
        return Measurement(by_power if sampled else None, doubt, False, in_steps)

    def _take(self, bucket: Bucket, floor: float, limit: float) -> list[Moment]:
        new = []
        for time, values in zip(bucket.times, bucket.readings, strict=True):
            self._works.append(work := _work(values, floor, limit))
            if r.UTILIZATION in values:
                new.append(Moment(time, values[r.UTILIZATION], work, values.get(r.SM_ACTIVITY)))
            busy = values.get(r.GRAPHICS_ACTIVITY, values.get(r.MEAN_UTILIZATION))
            if (means := (values.get(r.SM_ACTIVITY), busy)) != self._means:
                works = [busy or 0 if one is None else one for one in self._works]
                self._beside_means = max(0, 1 - sum(works) / len(works) / busy) if busy else 0
                self._means = means
                self._works.clear()
        moments = self.moments
        moments += new
        while len(moments) > c.RECENT_SAMPLES and (
            moments[-1].time - moments[0].time > c.RECENT_SECONDS
        ):
            moments.popleft()
        return new

    def _is_always_busy(self, new: Sequence[Moment]) -> bool:
        """Otherwise one reading of utilization is anything from 0 to 100%, and only means count."""
        latest = [one.busy for one in islice(reversed(self.moments), max(len(new), c.STEP_SAMPLES))]
        _, mean = self._means
        return sum(latest) >= c.SPINNING * len(latest) and (mean is None or mean >= c.BUSY)

    def _shortfall(self, bucket: Bucket, always_busy: bool) -> float | None:
        """The share of the busy time that waits, if the working kernels fill the card."""
        sm, busy = (_mean(bucket.readings, name) for name in (r.SM_ACTIVITY, r.GRAPHICS_ACTIVITY))
        if busy is None and always_busy:
            busy = _mean(bucket.readings, r.UTILIZATION)
        elif busy is None and sm is not None:
            sm, busy = self._recent_means()
        if sm is None or busy is None:
            return None
        return min(1, max(0, (c.DENSE_SM - sm / busy) / (c.DENSE_SM - c.WAITING_SM))) if busy else 0

    def _recent_means(self) -> tuple[float | None, float]:
        """The last minute's SM activity, and the busy time that is sure despite a noisy gauge."""
        both = [(one.sm, one.busy) for one in self.moments if one.sm is not None]
        if not both:
            return None, 0
        sm, busy = (sum(column) / len(both) for column in zip(*both, strict=True))
        independent = max(1, min(len(both), self.moments[-1].time - self.moments[0].time))
        variance = sum((level - busy) ** 2 for _, level in both) / len(both)
        return sm, max(0, busy - c.HINT_SIGMAS * (variance / independent) ** 0.5)


def has_signals(values: Values) -> bool:
    return r.SAMPLED_POWER in values or r.SM_ACTIVITY in values


def _least_heavy(floor: float, limit: float) -> float:
    return floor + c.HEAVY_WORK * (limit - floor)


def _work(values: Values, floor: float, limit: float) -> float | None:
    """None unless power dips to the floor. Other dips are only lighter parts of the work."""
    if not values.keys() >= _SAMPLED:
        return None
    mean, highest = values[r.SAMPLED_POWER], values[r.SAMPLED_PEAK]
    moves = values.get(r.MEMORY_ACTIVITY, 0) > c.SILENT_MEMORY
    if moves and (1 + c.FLAT_DEVIATION) * mean < highest < _least_heavy(floor, limit):
        return None  # the job has turned to light work, which is no dip in the earlier work
    trough, plateau = values[r.TROUGH_POWER], values[r.PLATEAU_POWER]
    floor = min(trough, (1 + c.FLAT) * floor)
    if plateau <= c.spin_watts(floor):  # the work is too brief to make a plateau
        plateau = values[r.PEAK_POWER]
    if plateau <= c.spin_watts(floor) or trough - floor > c.DIP * (plateau - floor):
        return None
    return max(0, (mean - floor) / (plateau - floor))


def _is_waiting(bucket: Bucket, shortfall: float, floor: float, limit: float) -> bool:
    """Whether the idle SMs are explained by waits, and not by narrow kernels."""
    values = bucket.readings[-1]
    sm = values.get(r.SM_ACTIVITY) or 1
    occupancy = values.get("sm_occupancy_ratio", 0) / sm
    watts = _mean(bucket.readings, r.SAMPLED_POWER) or _mean(bucket.readings, r.POWER) or 0
    sampled = values.keys() >= _SAMPLED
    if not sampled or not _HOPPER.search(bucket.card.model or "H100"):
        working = bucket.split.busy / bucket.split.observed * (1 - shortfall)
        heavy = watts - floor >= working * (c.DENSE_WATTS * limit - floor)
        if occupancy >= c.FULL_OCCUPANCY and heavy and watts > c.spin_watts(floor):
            return True
    if not sampled:
        return False
    if max(one.get(r.SAMPLED_PEAK, 0) for one in bucket.readings) < _least_heavy(floor, limit):
        return False
    # Short waits make power ripple below its peak. Narrow kernels that never stop leave it flat.
    peak = values[r.PEAK_POWER]
    usual = watts if _work(values, floor, limit) is None else values[r.PLATEAU_POWER]
    ripples = peak - usual >= c.RIPPLE * (peak - floor)
    streams = values.get("dram_activity_ratio", 0) >= c.STREAMING * sm
    wide = occupancy >= c.WIDE_OCCUPANCY or peak >= c.PEAK_SHARE * limit
    return ripples and (occupancy >= c.FULL_OCCUPANCY or (wide and not streams))


def _longest_rest(moments: Sequence[Moment]) -> float:
    """The longest time between two readings with no work in them or in any between them."""
    longest, since = 0.0, None
    for time, _, work, _ in moments:
        since = None if work is None or work > c.RESTING else since or time
        longest = max(longest, time - (since or time))
    return longest


def _mean(readings: Sequence[Values], name: str) -> float | None:
    column = column_of(name, readings)
    return sum(column) / len(column) if column else None
