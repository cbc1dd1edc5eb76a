"""Numbers the GPUs of a log that has no index, by the order of its rows."""

import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache
from itertools import chain, groupby, islice, pairwise
from statistics import fmean, median

from gpumond.history.logs.table import Row
from gpumond.history.options import MAX_GPUS, Remarks
from gpumond.model.gpu import Card

_SAMPLED = 1000
_MOST_INFERRED = 16

Times = Callable[[str], float]


def numbered(
    rows: Iterator[Row], count: int | None, times: Callable[[], Times], remarks: Remarks
) -> Iterator[Row]:
    """`times` makes a reader of the time column, which gives NaN where it cannot tell."""
    sample = list(islice(rows, _SAMPLED))
    gaps = [b - a for a, b in pairwise(map(times(), (row[2] for row in sample)))]
    if not count:
        count = _by_blocks(sample) or _by_gaps(gaps) or _by_values(sample) or 1
        remarks.note(
            f"no column tells the GPUs apart; the rows are taken as {count} "
            f"GPU{'s in turn' if count > 1 else ''} (--gpus sets the number)"
        )
    marked = _marked(chain(sample, rows), _pause(gaps, count), times())
    ahead = deque(islice(marked, 2 * count))
    place, last_block = 0, 0
    while ahead:
        (number, block, stamp, card, *rest), paused = ahead.popleft()
        ahead.extend(islice(marked, 1))
        # A pause in mid-sweep is nvidia-smi stalling, or the end of a sweep that lost a row.
        if block != last_block or (paused and place and not _completes(ahead, place, count)):
            place = 0
        yield number, block, stamp, _card(card, place), *rest  # type: ignore[misc]
        place, last_block = (place + 1) % count, block


def _marked(rows: Iterator[Row], pause: float, time_of: Times) -> Iterator[tuple[Row, bool]]:
    """Each row, and whether a pause or a header comes before it."""
    last_block, last_time = 0, math.nan
    for row in rows:
        time = time_of(row[2]) if pause < math.inf else math.nan
        yield row, row[1] != last_block or abs(time - last_time) > pause
        last_block, last_time = row[1], time


def _completes(ahead: Collection[tuple[Row, bool]], place: int, count: int) -> bool:
    """Whether, counting on from `place`, the rows ahead next pause just where a sweep ends."""
    pauses = (at for at, (_, paused) in enumerate(ahead, place + 1) if paused and at >= count)
    return next(pauses, place + 1 + len(ahead)) % count == 0


@lru_cache(MAX_GPUS)
def _card(card: Card, index: int) -> Card:
    return card._replace(index=index)


def _by_blocks(sample: Sequence[Row]) -> int | None:
    """A loop that repeats the header gives one sweep after each."""
    lengths = [len(list(rows)) for _, rows in groupby(sample, lambda row: row[1])]
    return _usual(lengths) if len(lengths) > 2 else None


def _by_gaps(gaps: Sequence[float]) -> int | None:
    """The rows of a sweep are closer in time than one sweep is to the next."""
    for count in range(2, min(_MOST_INFERRED, len(gaps)) + 1):
        pause = _pause(gaps, count)
        ends = [place for place, gap in enumerate(gaps) if gap > pause]
        if ends and _usual([b - a for a, b in pairwise([-1, *ends])]) == count:
            return count
    return None


def _pause(gaps: Sequence[float], count: int) -> float:
    """The gap that lies between those within a sweep and those between sweeps, if they differ."""
    ranked = sorted(gap for gap in gaps if gap >= 0)
    sweeps = len(ranked) // count
    if count == 1 or not sweeps:
        return math.inf
    within, between = median(ranked[:-sweeps]), median(ranked[-sweeps:])
    return within + 0.6 * (between - within) if between > 3 * within + 0.01 else math.inf


def _by_values(sample: Sequence[Row]) -> int | None:
    """A GPU keeps its model, and its temperature changes slowly."""
    models = [(row[3].model, row[4].get("memory_total_bytes")) for row in sample]
    heat = [row[4].get("temperature_celsius", math.nan) for row in sample]

    def change(lag: int) -> float:
        return fmean(abs(a - b) for a, b in zip(heat, heat[lag:], strict=False))

    for count in range(2, min(_MOST_INFERRED, len(sample) // 3) + 1):
        if len({*models}) > 1 and models[count:] == models[:-count]:
            return count
        if change(1) > 1 and change(count) < change(1) / 4:
            return count
    return None


def _usual(lengths: list[int]) -> int | None:
    length, times = Counter(lengths).most_common(1)[0]
    return length if times >= 0.65 * len(lengths) and length <= _MOST_INFERRED else None
