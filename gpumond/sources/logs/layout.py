"""Which cell of a row holds what, going by the header and the first rows."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

from gpumond.model.errors import UserError
from gpumond.model.readings import READINGS
from gpumond.sources.logs.cards import INDEX
from gpumond.sources.logs.cells import Cells, clean, is_absent, split_number
from gpumond.sources.logs.columns import LIMIT, POWER, REASONS, UTILIZATION, Column, recognize
from gpumond.sources.logs.header import Header, split
from gpumond.sources.logs.lines import Line
from gpumond.sources.logs.options import MAX_GPUS, Remarks
from gpumond.sources.logs.times import is_time

Places = dict[str, tuple[int, Column]]  # by meaning

_VALUE = re.compile(r"""[\s"'=]*[-0-9\[]""")


class Layout(NamedTuple):
    header: Header
    width: int
    shared: Places  # what is said of the whole row
    parts: dict[int | None, Places]  # by GPU where a row holds them all, or else under None
    commas: bool  # the decimal mark
    carried: bool  # a row that lacks its first cell has the time of the row before
    sample: list[list[str]]

    def place(self, meaning: str) -> int | None:
        return self.shared[meaning][0] if meaning in self.shared else None


def lay_out(header: Header, lines: Sequence[Line], remarks: Remarks) -> Layout:
    titles, rows, carried = _align(header, lines)
    commas = any("," in cell for row in rows[:20] for cell in row) and header.delimiter != ","
    columns = [recognize(title) for title in titles]
    if not any(column and column.meaning == "time" for column in columns):
        _find_time(columns, rows)
    wide = any(c and c.meaning == UTILIZATION and c.gpu is not None for c in columns)
    shared: Places = {}
    parts: dict[int | None, Places] = {}
    # A column with values beats one without, and then the better name wins.
    for _, _, place, column in sorted(
        (all(is_absent(row[place]) for row in rows), column.rank, place, column)
        for place, column in enumerate(columns)
        if column and (wide or column.gpu is None)
    ):
        texts = [row[place] for row in rows[:400] if not is_absent(row[place])]
        if column.meaning in READINGS or column.meaning in REASONS:
            places = parts.setdefault(column.gpu, {})
            if column.meaning not in places and _reads(column, titles[place], texts, remarks):
                places[column.meaning] = place, _with_unit(column, titles[place], texts, remarks)
        elif column.gpu is None:
            shared.setdefault(_identity(column, texts), (place, column))
    if wide:
        parts.pop(None, None)
    for meaning, title in (UTILIZATION, "utilization.gpu"), (POWER, "power.draw"):
        if not any(meaning in places for places in parts.values()):
            found = next(p for p, c in enumerate(columns) if c and c.meaning == meaning)
            raise UserError(
                f"line {header.number + 1}: the column {titles[found]} should hold {title}, "
                f"but has {clean(rows[0][found])[:40]!r}; --columns can name them anew"
            )
    return Layout(header, len(titles), shared, parts, commas, carried, rows)


def _align(header: Header, lines: Sequence[Line]) -> tuple[list[str], list[list[str]], bool]:
    """The titles, the rows that fit them, and whether rows share a time in front of the first."""
    titles = trim(list(header.titles), 1)
    width = len(titles)
    rows = _data(header, lines, width)
    meanings = [column and column.meaning for column in map(recognize, titles)]
    widths = Counter(map(len, rows.values()))
    longer = [cells for cells in rows.values() if len(cells) == width + 1 and is_time(cells[0])]
    if meanings[0] not in ("time", "date") and len(longer) * MAX_GPUS >= len(rows):
        return ["timestamp", *titles], longer, widths[width] > len(longer) / 2
    fitting = [cells for cells in rows.values() if len(cells) == width]
    carried = meanings[0] == "time" and widths[width - 1] > len(fitting) / 2 > 1
    if len(fitting) * 10 < len(rows) and not carried:
        usual = widths.most_common(1)[0][0]
        number = next(number for number, cells in rows.items() if len(cells) == usual)
        named = f"the header on line {header.number}" if header.number else "--columns"
        raise UserError(f"line {number} has {usual} columns, but {named} names {width}")
    stamps = [text for _, text in lines if is_stamp(text, header)]
    if "time" not in meanings and len(stamps) * MAX_GPUS >= len(rows) and len(stamps) > 1:
        return ["timestamp", *titles], [[s, *row] for s, row in zip(cycle(stamps), fitting)], True
    return titles, fitting, carried


def _data(header: Header, lines: Sequence[Line], width: int) -> dict[int, list[str]]:
    rows = {
        number: trim(split(text, header.delimiter), width)
        for number, text in lines
        if number > header.number and not is_blank(text) and not text.startswith("#")
    }
    if not rows:
        raise UserError(f"there are no readings after line {header.number}")
    return {
        number: cells
        for number, cells in rows.items()
        if sum(_VALUE.match(cell) is not None for cell in cells[:40]) > 1
    } or rows


def is_blank(text: str) -> bool:
    return not text.strip(' \t\n\0\x1a\ufeff,;|"-=:')


def trim(cells: list[str], width: int) -> list[str]:
    """Without the empty cells that a spreadsheet or a last delimiter leaves."""
    while len(cells) > width and not cells[-1].strip():
        cells.pop()
    return cells


def is_stamp(text: str, header: Header) -> bool:
    """A line that `date` wrote between the rows."""
    return len(text) < 60 and text.count(header.delimiter or ",") < 2 and is_time(text)


def _find_time(columns: list[Column | None], rows: list[list[str]]) -> None:
    for place, column in enumerate(columns):
        if (not column or column.meaning == "date") and is_time(rows[len(rows) // 2][place]):
            columns[place] = Column("time")
            return


def _identity(column: Column, texts: list[str]) -> str:
    """A column called gpu may hold any of the things that tell GPUs apart."""
    if column.meaning != "index" or not texts:
        return column.meaning
    text = clean(texts[len(texts) // 2])
    if text.startswith(("GPU-", "MIG-")) and len(text) > 8:
        return "uuid"
    if text.count(":") == 2:
        return "bus"
    if len({*texts}) == len(texts) > 20:
        return "row number"
    return "index" if INDEX.fullmatch(text) else "model"


def _reads(column: Column, title: str, texts: list[str], remarks: Remarks) -> bool:
    cells, unread = Cells(column, []), 0
    for text in texts:
        try:
            cells[text]
        except ValueError:
            unread += 1
    if 2 * unread > len(texts):
        remarks.note(f"the column {title} is left out: {clean(texts[0])[:40]!r} is not understood")
    return 2 * unread <= len(texts)


def _with_unit(column: Column, title: str, texts: list[str], remarks: Remarks) -> Column:
    """Where nothing names the unit, the values may rule out the one that nvidia-smi uses."""
    try:
        numbers, units = zip(*map(split_number, texts), strict=True)
    except ValueError:
        return column
    if column.unit or any(units):
        return column
    if column.scale == 0.01 and max(numbers) <= 1 and any(0 < n < 1 for n in numbers):
        unit, words = "ratio", "a share from 0 to 1"
    elif column.meaning in (POWER, LIMIT) and min(numbers) > 5000 and "." not in title:
        unit, words = "mw", "milliwatts"
    elif "bytes" in column.units and sorted(numbers)[len(numbers) // 2] > 2**22:
        unit, words = "bytes", "bytes"
    else:
        return column
    remarks.note(f"the column {title} is taken as {words}")
    return column._replace(unit=unit)
