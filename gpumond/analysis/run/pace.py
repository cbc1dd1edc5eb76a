"""A run's usual step time, and when it changed, from estimates that are now and then wrong."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from math import log
from statistics import median_low
from typing import Generic, NamedTuple, TypeVar

ERROR = 0.05  # of a good estimate
CHANGE = 2 * ERROR  # two good estimates of one step differ by less
LASTING_SECONDS, LASTING_POINTS = 40, 4  # a new pace holds for at least both
AGREEING = 0.8  # the share of that time's estimates that must agree
AGREEING_GPUS = 0.75  # for one step time to stand for all of them
MULTIPLE_SECONDS = 180  # an estimate may be a multiple of the true step, but not for this long
SPACING_SECONDS = 2  # closer points only repeat an estimate
TOGETHER_SECONDS = 60  # an estimate looks this far back, so GPUs may show a change this far apart
MAX_LEVELS = 32  # of one GPU; beyond that, the longest are kept
MAX_CHANGES = 10

Gpu = TypeVar("Gpu")
StepTimes = dict[float, float]  # seconds spent at each step time, which is rounded to bound them


class Change(NamedTuple):
    time: float  # of the first estimate of the new pace
    before: float
    after: float


@dataclass(frozen=True)
class SharedChange(Generic[Gpu]):
    change: Change
    gpus: tuple[Gpu, ...]


def step_times(estimates: Iterable[tuple[float, float]]) -> StepTimes:
    """From pairs of a step time and the seconds for which it was the estimate."""
    times: StepTimes = {}
    for step, seconds in estimates:
        if rounded := round(float(f"{step:.3g}"), 4):
            times[rounded] = times.get(rounded, 0) + seconds
    return times


def add_step_times(times: StepTimes, more: StepTimes) -> None:
    for step, seconds in more.items():
        times[step] = times.get(step, 0) + seconds


def usual_step(times: StepTimes) -> float | None:
    """The median, if at least half of the time was spent near it."""
    if not (whole := sum(times.values())):
        return None
    middle = _median(times)
    near = sum(seconds for step, seconds in times.items() if _alike(step, middle))
    return middle if near >= whole / 2 else None


def agree(steps: Iterable[float | None], step: float) -> bool:
    """Whether `step` is that of nearly all the GPUs that have one."""
    near = [_alike(each, step) for each in steps if each]
    return sum(near) >= AGREEING_GPUS * len(near)


@dataclass(slots=True)
class _Level:
    """A time at one pace."""

    start: float
    times: StepTimes = field(default_factory=dict)

    @property
    def step(self) -> float:
        return _median(self.times)

    @property
    def seconds(self) -> float:
        return sum(self.times.values())


class _Point(NamedTuple):
    time: float
    step: float
    seconds: float


class Pace:
    """Takes one GPU's estimates in the order of time, and keeps a bounded account of them."""

    def __init__(self, points: Iterable[tuple[float, float]] = ()) -> None:
        self._levels: list[_Level] = []
        self._window: deque[_Point] = deque()
        self._gap: float | None = None
        self._counted = float("-inf")  # the time of the last point that a level has taken
        for time, step in points:
            self.add(time, step)

    def add(self, time: float, step: float) -> None:
        window, seconds = self._window, 0.0
        if not step >= 1e-4 or (window and time - window[-1].time < SPACING_SECONDS):
            return
        if window:
            gap = time - window[-1].time
            # A point does not stand for a pause in the estimates before it.
            seconds, self._gap = min(gap, 2 * (self._gap or gap)), gap
        window.append(_Point(time, step, seconds))
        covered = sum(point.seconds for point in window) - window[0].seconds
        while len(window) > LASTING_POINTS and covered - window[1].seconds >= LASTING_SECONDS:
            window.popleft()
            covered -= window[0].seconds
        if len(window) >= LASTING_POINTS and covered >= LASTING_SECONDS:
            self._count_if_steady()

    def changes(self) -> list[Change]:
        levels = self._levels
        doubtful = {
            id(longer)
            for pair in pairwise(levels)
            for longer, shorter in (pair, pair[::-1])
            if longer.seconds < MULTIPLE_SECONDS and _is_multiple(longer.step, shorter.step)
        }
        levels = _joined(level for level in levels if id(level) not in doubtful)
        return [Change(new.start, old.step, new.step) for old, new in pairwise(levels)]

    def _count_if_steady(self) -> None:
        middle = median_low(point.step for point in self._window)
        agreeing = [point for point in self._window if abs(point.step / middle - 1) <= ERROR]
        if len(agreeing) < AGREEING * len(self._window):
            return
        fresh = (point for point in agreeing if point.time > self._counted)
        if not (times := step_times((point.step, point.seconds) for point in fresh)):
            return
        self._counted = agreeing[-1].time
        if not self._levels or not _alike(middle, self._levels[-1].step):
            if len(self._levels) == MAX_LEVELS:
                shortest = min(self._levels, key=lambda level: level.seconds)
                self._levels = _joined(level for level in self._levels if level is not shortest)
            self._levels.append(_Level(agreeing[0].time))
        add_step_times(self._levels[-1].times, times)


def shared_changes(jobs: Iterable[Mapping[Gpu, Iterable[Change]]]) -> list[SharedChange[Gpu]]:
    """One for all of a job's GPUs that changed together, in the order of time."""
    shared: list[SharedChange[Gpu]] = []
    for job in jobs:
        groups: list[tuple[Change, list[Gpu]]] = []
        each = [(change, gpu) for gpu, changes in job.items() for change in changes]
        for change, gpu in sorted(each, key=lambda pair: pair[0]):
            same = (gpus for first, gpus in groups if _together(first, change) and gpus[-1] != gpu)
            if gpus := next(same, None):
                gpus.append(gpu)
            else:
                groups.append((change, [gpu]))
        shared += (SharedChange(change, tuple(gpus)) for change, gpus in groups)
    return sorted(shared, key=lambda one: one.change)


def largest(shared: Iterable[SharedChange[Gpu]]) -> list[SharedChange[Gpu]]:
    """As many as a report lists, in the order of time."""
    ranked = sorted(shared, key=lambda one: -abs(log(one.change.after / one.change.before)))
    return sorted(ranked[:MAX_CHANGES], key=lambda one: one.change)


def _together(first: Change, other: Change) -> bool:
    same_pace = _alike(first.before, other.before) and _alike(first.after, other.after)
    return same_pace and other.time - first.time <= TOGETHER_SECONDS


def _joined(levels: Iterable[_Level]) -> list[_Level]:
    """Copies, in which neighbours at one pace are one level."""
    joined: list[_Level] = []
    for level in levels:
        if not joined or not _alike(joined[-1].step, level.step):
            joined.append(_Level(level.start))
        add_step_times(joined[-1].times, level.times)
        while len(joined) > 1 and _alike(joined[-2].step, joined[-1].step):
            last = joined.pop()
            add_step_times(joined[-1].times, last.times)
    return joined


def _median(times: StepTimes) -> float:
    steps, half = sorted(times), sum(times.values()) / 2
    sums = accumulate(times[step] for step in steps)
    return next(step for step, seconds in zip(steps, sums, strict=True) if seconds >= half)


def _alike(a: float, b: float) -> bool:
    return max(a, b) <= (1 + CHANGE) * min(a, b)


def _is_multiple(longer: float, shorter: float) -> bool:
    times = round(longer / shorter)
    return times > 1 and abs(longer / (times * shorter) - 1) <= ERROR
