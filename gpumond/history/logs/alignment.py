"""Fits a table's rows to its header, where a script has put the time in its own way."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

from gpumond.history.lines import Line
from gpumond.history.logs.columns import recognize
from gpumond.history.logs.header import Header, has_values, split
from gpumond.history.logs.times import is_time
from gpumond.history.options import MAX_GPUS
from gpumond.model.errors import UserError

_UNIX_TIME = re.compile(r"\s*1[0-9]{9}(\.?[0-9]+)?\s*")
# `date -Ins` and Python's logging put a comma before the fraction of a second.
_FRACTION = re.compile(r"(:\d\d),(?=\d{6,9}[-+Z,]|\d{3},)")


class Alignment(NamedTuple):
    titles: list[str]  # with one more in front if the header does not name the time there
    rows: list[list[str]]
    carried: bool  # a row that lacks the first cell has the time that was last given


def align(header: Header, lines: Sequence[Line]) -> Alignment:
    titles = trim(list(header.titles), 1)
    width, rows = len(titles), _data(header, lines, len(titles))
    meanings = [column and column.meaning for column in map(recognize, titles)]
    widths = Counter(map(len, rows.values()))
    fitting = [cells for cells in rows.values() if len(cells) == width]
    longer = [
        cells
        for cells in rows.values()
        if len(cells) == width + 1
        and all(map(_is_time, cells[: 1 + (meanings[0] in ("time", "date"))]))
    ]
    if len(longer) * MAX_GPUS >= len(rows):
        return Alignment(["timestamp", *titles], longer, len(fitting) > len(longer) / 2)
    carried = meanings[0] == "time" and widths[width - 1] > len(fitting) / 2 > 1
    if len(fitting) * 10 < len(rows) and not carried:
        usual = widths.most_common(1)[0][0]
        number = next(number for number, cells in rows.items() if len(cells) == usual)
        named = f"the header on line {header.number}" if header.number else "--columns"
        raise UserError(f"line {number} has {usual} columns, but {named} names {width}")
    stamps = [text for _, text in lines if is_stamp(text, header)]
    if "time" not in meanings and len(stamps) > 2 and len(stamps) * MAX_GPUS >= len(rows):
        stamped = [[stamp, *cells] for stamp, cells in zip(cycle(stamps), fitting)]
        return Alignment(["timestamp", *titles], stamped, True)
    return Alignment(titles, fitting, carried)


def cells_of(text: str, header: Header, width: int) -> list[str]:
    cells = trim(split(text, header.delimiter), width)
    if len(cells) > width and header.delimiter == "," and (match := _FRACTION.search(text)):
        own = recognize(header.titles[0])
        if text[match.end() + 3] != "," or (own and own.meaning == "time"):
            return trim(split(_FRACTION.sub(r"\1.", text, 1), ","), width)
    return cells


def trim(cells: list[str], width: int) -> list[str]:
    """Without the empty cells that a spreadsheet or a last delimiter leaves."""
    while len(cells) > width and not cells[-1].strip():
        cells.pop()
    return cells


def is_blank(text: str) -> bool:
    return not text.strip(' \t\n\0\x1a\ufeff,;|"-=:`')


def is_stamp(text: str, header: Header) -> bool:
    """A line that `date` wrote between the rows."""
    return text.count(header.delimiter or ",") < 2 and _is_time(text)


def _is_time(text: str) -> bool:
    return is_time(text) or _UNIX_TIME.fullmatch(text) is not None


def _data(header: Header, lines: Sequence[Line], width: int) -> dict[int, list[str]]:
    rows = {
        number: cells_of(text, header, width)
        for number, text in lines
        if number > header.number and not is_blank(text) and not text.startswith("#")
    }
    if not rows:
        raise UserError(f"there are no readings after line {header.number}")
    return {number: cells for number, cells in rows.items() if has_values(cells)} or rows
