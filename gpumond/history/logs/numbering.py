"""Numbers the GPUs of a log that has no index, by the order of its rows."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, groupby, pairwise
from statistics import fmean, median, mode

from gpumond.history.logs.rows import Identity, Rows
from gpumond.history.logs.times import TimeParser
from gpumond.history.options import MAX_GPUS, Remarks

_SAMPLE_ROWS = 1000
_MAX_INFERRED = 16


def number_gpus(
    blocks: Iterator[Rows], count: int | None, parser: TimeParser, remarks: Remarks
) -> Iterator[Rows]:
    rows = next(blocks)
    times, sample = parser.parse(rows.times, rows.lines), rows.cut(0, _SAMPLE_ROWS)
    gaps = [b - a for a, b in pairwise(times[:_SAMPLE_ROWS])]
    if not count:
        shown = _count_by_sections(sample) or _count_by_gaps(gaps)
        count = shown or _count_by_values(sample, gaps)
        if not shown and count > 1:
            remarks.doubt(
                f"That the rows are of {count} GPUs in turn is a guess from their values: "
                "--gpus sets the number, and logging the index settles it."
            )
        remarks.guessed_gpus = True
        remarks.note(
            f"no column tells the GPUs apart; as a guess, the rows are taken as {count} "
            f"GPU{'s in turn' if count > 1 else ''} (--gpus sets the number)"
        )
    pause, index, section, last = _pause(gaps, count), 0, rows.sections[0], math.nan
    for more in chain(blocks, [None]):
        # The last rows wait for the next block, since a pause is judged by what follows it.
        ready = max(0, len(times) - 2 * count - 1) if more else len(times)
        indexes = []
        for row, time, own in zip(range(ready), times, rows.sections, strict=False):
            if own != section or (
                index
                and abs(time - last) > pause
                and not _stalled(rows, times, row, index, count, pause)
            ):
                index, section = 0, own
            indexes.append(index)
            index, last = (index + 1) % count, time
        identities = list(map(_with_index, rows.identities, indexes))
        yield rows.cut(0, ready)._replace(identities=identities)
        if more:
            timed = pause < math.inf
            new = parser.parse(more.times, more.lines) if timed else [0.0] * len(more.lines)
            rows, times = rows.cut(ready).join(more), times[ready:] + new


def _stalled(
    rows: Rows, times: list[float], row: int, index: int, count: int, pause: float
) -> bool:
    """A pause in mid-poll is nvidia-smi stalling, or the end of a poll that lost a row.

    It is a stall if, counting on, the rows next pause just where a poll ends.
    """
    end = min(row + 2 * count + 1, len(times))
    pauses = (
        at
        for at in range(row + count - index, end)
        if abs(times[at] - times[at - 1]) > pause or rows.sections[at] != rows.sections[at - 1]
    )
    return (next(pauses, end) - row + index) % count == 0


@lru_cache(4 * MAX_GPUS)
def _with_index(identity: Identity, index: int) -> Identity:
    return identity._replace(card=identity.card._replace(index=index))


def _count_by_sections(sample: Rows) -> int | None:
    """A loop that repeats the header gives one poll after each."""
    lengths = [len(list(rows)) for _, rows in groupby(sample.sections)]
    return _usual(lengths) if len(lengths) > 2 else None


def _count_by_gaps(gaps: Sequence[float]) -> int | None:
    """The rows of a poll are closer in time than one poll is to the next."""
    for count in range(2, min(_MAX_INFERRED, len(gaps)) + 1):
        pause = _pause(gaps, count)
        ends = [place for place, gap in enumerate(gaps) if gap > pause]
        if ends and _usual([b - a for a, b in pairwise([-1, *ends])]) == count:
            return count
    return None


def _count_by_values(sample: Rows, gaps: Sequence[float]) -> int:
    """A GPU keeps its model, and its temperature changes slowly."""
    sizes = (values.get("memory_total_bytes") for values in sample.values)
    models = list(zip((one.card.model for one in sample.identities), sizes, strict=True))
    heat = [values.get("temperature_celsius", math.nan) for values in sample.values]

    # Rows that are each a second or more apart are of one GPU, unless most of them differ.
    # That one row in several differs is then a pause in its work, such as a checkpoint.
    typical = median if all(gap >= 1 for gap in gaps) else fmean

    def change(lag: int) -> float:
        return typical(abs(a - b) for a, b in zip(heat, heat[lag:], strict=False))

    for count in range(2, min(_MAX_INFERRED, len(heat) // 3) + 1):
        if len({*models}) > 1 and models[count:] == models[:-count]:
            return count
        if change(1) > 1 and change(count) < change(1) / 4:
            return count
    return 1


def _pause(gaps: Sequence[float], count: int) -> float:
    """A threshold between the gaps within a poll and those between polls, if they differ."""
    ranked = sorted(gap for gap in gaps if gap >= 0)
    polls = len(ranked) // count
    if count == 1 or not polls:
        return math.inf
    within, between = median(ranked[:-polls]), median(ranked[-polls:])
    return within + 0.6 * (between - within) if between > 3 * within + 0.01 else math.inf


def _usual(lengths: list[int]) -> int | None:
    length = mode(lengths)
    is_usual = lengths.count(length) >= 0.65 * len(lengths)
    return length if is_usual and length <= _MAX_INFERRED else None
