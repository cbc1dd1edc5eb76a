"""Which column of a table holds what, and in which unit, going by the titles and first rows."""

import re
from collections.abc import Sequence
from statistics import median_high
from typing import NamedTuple

from gpumond.history.logs.cells import CellParser, clean, is_absent, split_number
from gpumond.history.logs.columns import CLOCK_REASONS, MAXIMA, Column, recognize
from gpumond.history.logs.table import Table
from gpumond.history.logs.times import is_time
from gpumond.history.options import Remarks
from gpumond.model.errors import UserError
from gpumond.model.readings import (
    GRAPHICS_ACTIVITY,
    LIMIT,
    MEMORY_ACTIVITY,
    MEMORY_USED,
    POWER,
    UTILIZATION,
)

Fields = dict[str, tuple[int, Column]]  # a column's position and description, by its meaning
Readings = dict[int | None, Fields]  # by GPU where a row holds them all, or else under None

GPU_INDEX = re.compile(r"(?i)(?:gpu|cuda|nvidia|card|device)?[-_: ]?([0-9]{1,6})(?:[.,]0+)?")

_SAMPLE_ROWS = 300
_MAX_LISTED = 12
_CHECKED = {UTILIZATION: "utilization.gpu", POWER: "power.draw"}


class Layout(NamedTuple):
    labels: Fields  # time, index, job and all else that is no reading
    readings: Readings
    decimal_comma: bool


def find_layout(table: Table, remarks: Remarks) -> Layout:
    titles, sample = table.titles, [column[:_SAMPLE_ROWS] for column in table.columns]
    absent = {text for text in set().union(*sample) if is_absent(text)}
    texts = [[text for text in column if text not in absent] for column in sample]
    columns = _recognize_all(table)
    labels: Fields = {}
    readings: Readings = {}
    explained: set[int] = set()
    # A column with values beats one without, and then the better name wins.
    for place in sorted(columns, key=lambda place: (not texts[place], columns[place].rank)):
        column, title, cells = columns[place], titles[place], texts[place]
        if column.meaning not in MAXIMA and column.meaning not in CLOCK_REASONS:
            if column.gpu is None and (cells or column.meaning == "job"):
                labels.setdefault(_label_kind(column, cells), (place, column))
        elif column.meaning not in (fields := readings.setdefault(column.gpu, {})):
            if CellParser(column).read(cells).count("unreadable") > len(cells) / 2:
                text = clean(cells[0])[:40]
                remarks.note(f"the column {title} is left out: {text!r} is not understood")
                explained.add(place)
            else:
                fields[column.meaning] = place, _infer_unit(column, title, cells, remarks)
    readings = _with_utilization(readings, remarks)
    _check_fit(table, columns, readings)
    used = {(c.meaning, c.gpu) for f in (labels, *readings.values()) for _, c in f.values()}
    explained |= {place for place, c in columns.items() if (c.meaning, c.gpu) in used}
    if unused := [t for p, t in enumerate(titles) if t and texts[p] and p not in explained]:
        more = f" and {len(unused) - _MAX_LISTED} more" if len(unused) > _MAX_LISTED else ""
        remarks.note(f"columns that are not used: {', '.join(unused[:_MAX_LISTED])}{more}")
    for fields in readings.values():
        _drop_occupancy(fields, titles, sample, remarks)
    has_commas = any("," in "".join(texts[place]) for place in columns)
    return Layout(labels, readings, has_commas and not table.comma_separated)


def _with_utilization(readings: Readings, remarks: Remarks) -> Readings:
    for fields in readings.values():
        if UTILIZATION not in fields and GRAPHICS_ACTIVITY in fields:
            fields[UTILIZATION] = fields[GRAPHICS_ACTIVITY]  # both are the time that kernels ran
            remarks.note("the graphics engine's activity is taken as utilization")
    gpus = sorted(g for g, fields in readings.items() if g is not None and UTILIZATION in fields)
    if {UTILIZATION, POWER} <= {*readings.get(None, {})}:
        gpus = [gpu for gpu in gpus if POWER in readings[gpu]]
    return {gpu: readings[gpu] for gpu in gpus} or {None: readings.get(None, {})}


def _check_fit(table: Table, columns: dict[int, Column], readings: Readings) -> None:
    """A log may have no power, but text in its column shows that the header does not fit."""
    for gpu, fields in readings.items():
        for place, column in columns.items():
            wanted = _CHECKED.get(column.meaning)
            is_share = column.meaning in (UTILIZATION, GRAPHICS_ACTIVITY)
            unusable = is_share and UTILIZATION not in fields
            if unusable or (wanted and column.gpu == gpu and column.meaning not in fields):
                raise UserError(
                    f"line {table.lines[0]}: the column {table.titles[place]} should hold "
                    f"{wanted or 'a share'}, but has {clean(table.columns[place][0])[:40]!r}; "
                    "--columns can name them anew"
                )


def _recognize_all(table: Table) -> dict[int, Column]:
    columns = {p: column for p, title in enumerate(table.titles) if (column := recognize(title))}
    if all(column.meaning != "time" for column in columns.values()):
        for place, cells in enumerate(table.columns):
            free = place not in columns or columns[place].meaning == "date"
            if free and is_time(cells[len(cells) // 2]):
                return columns | {place: Column("time")}
    return columns


def _label_kind(column: Column, texts: list[str]) -> str:
    """A column called gpu may hold any of the things that tell GPUs apart."""
    if column.meaning != "index":
        return column.meaning
    text = clean(texts[len(texts) // 2])
    if text.startswith(("GPU-", "MIG-")) and len(text) > 8:
        return "uuid"
    if text.count(":") == 2:
        return "bus"
    if len({*texts}) == len(texts) > 16 and column.rank > 0:
        return "row number"
    return "index" if GPU_INDEX.fullmatch(text) else "model"


def _infer_unit(column: Column, title: str, texts: list[str], remarks: Remarks) -> Column:
    """Where neither title nor cells name the unit, the values may rule out the usual one."""
    try:
        numbers, units = zip(*map(split_number, set(texts)), strict=True)
    except ValueError:
        return column
    if column.unit or any(units):
        return column
    if column.scale == 0.01 and max(numbers) <= 1 and any(0 < n < 1 for n in numbers):
        unit, words = "ratio", "a share from 0 to 1"
    elif column.meaning in (POWER, LIMIT) and min(numbers) > 5000:
        unit, words = "mw", "milliwatts"
    elif "bytes" in column.units and median_high(split_number(t)[0] for t in texts) > 2**22:
        unit, words = "bytes", "bytes"
    else:
        return column
    remarks.note(f"the column {title} is taken as {words}")
    return column._replace(unit=unit)


def _drop_occupancy(
    fields: Fields, titles: Sequence[str], sample: list[Sequence[str]], remarks: Remarks
) -> None:
    """Some scripts call used over total "memory utilization"."""
    names = MEMORY_ACTIVITY, MEMORY_USED, "memory_total_bytes"
    found = [fields[name] for name in names if name in fields]
    if len(found) < len(names) or "." in (title := titles[found[0][0]]):  # nvidia-smi's own
        return
    numbers = (CellParser(column).read(sample[place]) for place, column in found)
    rows = (row for row in zip(*numbers, strict=True) if str not in map(type, row))
    errors = [
        abs(share - used / total) for share, used, total in rows if total and used > 0.03 * total
    ]
    if len(errors) > 10 and max(errors) < 0.011:
        del fields[MEMORY_ACTIVITY]
        remarks.note(f"the column {title} is left out: it is how full memory is, not how busy")
