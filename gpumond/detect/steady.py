"""Finds the minutes of a log in which nothing changes, so that a few need only one verdict.

The minutes around any change are judged every 10 s, as a live node's are.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice, pairwise
from math import hypot, sqrt
from operator import itemgetter

from gpumond.detect import constants as c
from gpumond.model.columns import chained, column_of, names_in
from gpumond.model.readings import CLOCK, MEMORY_ACTIVITY, MEMORY_USED, POWER, UTILIZATION
from gpumond.model.snapshot import Batch, Frame

# These move in steady work, by noise and by this step of the gauge. Any other reading, such as an
# error counter, must stay as it is.
_STEPS = {UTILIZATION: 0.01, MEMORY_ACTIVITY: 0.01, POWER: 0, MEMORY_USED: 0, CLOCK: 0}
# Heat drifts with the room. Where it matters, the clock falls.
_DRIFTING = {"temperature_celsius", "memory_temperature_celsius"}


def with_steadiness(frames: Iterable[Frame]) -> Iterator[tuple[Frame, bool]]:
    """Each frame, and whether it is steady. Steady minutes are joined, a few to a frame."""
    for is_steady, marked in groupby(_marked(frames), itemgetter(1)):
        if is_steady:
            while minutes := [frame for frame, _ in islice(marked, c.STEADY_MINUTES)]:
                yield _joined(minutes), True
        else:
            yield from marked


def _marked(frames: Iterable[Frame]) -> Iterator[tuple[Frame, bool]]:
    """A minute is steady if it is like the last few, and like the next."""
    alike = 0
    for frame, following in pairwise(chain(frames, [Frame(0, ())])):
        same_job = frame.allocation is following.allocation
        goes_on = same_job and _is_like(following.batch, frame.batch)
        alike = alike + 1 if goes_on else 0
        yield frame, alike > c.STEADY_MINUTES


def _joined(minutes: list[Frame]) -> Frame:
    times, readings = zip(*(frame.batch for frame in minutes if frame.batch), strict=True)
    by_gpu = [chained(parts) for parts in zip(*readings, strict=True)]
    return minutes[-1]._replace(batch=Batch([*chain(*times)], by_gpu))


def _is_like(minute: Batch | None, before: Batch | None) -> bool:
    if not (minute and before):
        return False
    start = before.times[-1] // c.BUCKET_SECONDS * c.BUCKET_SECONDS
    dues = range(c.BUCKET_SECONDS, 61, c.BUCKET_SECONDS)
    ends = [bisect_left(minute.times, start + due) + 1 for due in dues]
    buckets = [slice(*edges) for edges in pairwise([0, *ends])]
    is_whole = ends[-1] == len(minute.times) and len({*ends}) == len(ends)
    if not is_whole or len(minute.times) < c.RECENT_SAMPLES:
        return False
    return all(
        _is_level(name, column_of(name, readings), column_of(name, earlier), buckets)
        for readings, earlier in zip(minute.readings, before.readings, strict=True)
        for name in {*names_in(readings), *names_in(earlier)} - _DRIFTING
    )


def _is_level(name: str, column: list[float], usual: list[float], buckets: list[slice]) -> bool:
    """Whether no bucket differs from the usual by more than noise, and none is a pause."""
    if len(column) < buckets[-1].stop or not usual:
        return False
    if column[0] == column[-1] == usual[-1] and column.count(usual[-1]) == len(column):
        return True
    if name not in _STEPS:
        return False
    mean = sum(usual) / len(usual)
    variance = abs(hypot(*usual) ** 2 / len(usual) - mean**2)
    # NVML averages over up to a second, so faster readings repeat each other.
    independent = min(len(column) / len(buckets), c.BUCKET_SECONDS)
    noise = c.PROOF_SIGMAS * sqrt(variance / independent)
    margin = noise + c.FLAT_DEVIATION * mean + _STEPS[name]
    reached = (1 - c.FLAT) * mean - _STEPS[name]
    for bucket in buckets:
        part = column[bucket]
        level = sum(part) / len(part)
        if abs(level - mean) > margin or (level < reached and max(part) < reached):
            return False
    return True
