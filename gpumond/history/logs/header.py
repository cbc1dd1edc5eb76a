"""Finds a table's header and delimiter."""

import csv
import re
from collections.abc import Sequence
from typing import NamedTuple

from gpumond.history.lines import Line
from gpumond.history.logs.cells import clean
from gpumond.history.logs.columns import NEEDED, recognize
from gpumond.model.errors import UserError

Delimiter = str | None  # None is any run of blanks, as dmon has it

_DELIMITERS = (",", ";", "\t", "|", None)
_SEARCHED = 200
_MAX_COLUMNS = 4096
_VALUE = re.compile(r"""[\s"'=]*[-0-9\[]""")
_INVISIBLE = re.compile(r"[\0\ufeff]|\x1b\[[0-9;?]{0,20}[A-Za-z]")
_DMON = {"pwr": "power.draw", "sm": "utilization.gpu", "mem": "utilization.memory"}


class Header(NamedTuple):
    number: int  # of its line; 0 where the user named the columns
    titles: tuple[str, ...]
    delimiter: Delimiter
    dmon: bool = False

    def lacks(self) -> list[str]:
        meanings = _meanings(self.titles)
        return [title for meaning, title in NEEDED.items() if meaning not in meanings]

    def complain(self) -> UserError:
        place = f"line {self.number}: the header" if self.number else "--columns"
        fix = "log it with dmon -s pucm" if self.dmon else "--columns can name it"
        return UserError(
            f"{place} has no column {' and no column '.join(self.lacks())} "
            f"among {', '.join(self.titles)[:200]}; {fix}"
        )


def split(line: str, delimiter: Delimiter) -> list[str]:
    line = _INVISIBLE.sub("", line)
    if '"' not in line or delimiter is None:
        return line.split(delimiter)
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return line.split(delimiter)
    # A spreadsheet that expected another delimiter keeps each line in one cell.
    return cells[0].split(delimiter) if len(cells) == 1 else cells


def as_header(line: Line, delimiters: Sequence[Delimiter] = _DELIMITERS) -> Header | None:
    """The line as a header, if it is one."""
    number, text = line
    best, most = None, 1
    for delimiter in delimiters:
        cells = split(_INVISIBLE.sub("", text).lstrip("#"), delimiter)
        titles = tuple(clean(cell)[:100] for cell in cells[:_MAX_COLUMNS])
        known = len(_meanings(titles))
        if known > most and (delimiter or not re.search("[,;|]", text)):
            best, most = Header(number, titles, delimiter), known
    if best and "gpu" in best.titles and {"pwr", "jpg", "enc", "mclk"} & {*best.titles}:
        return best._replace(titles=tuple(_DMON.get(t, t) for t in best.titles), dmon=True)
    return best


def find_header(lines: Sequence[Line], columns: Sequence[str]) -> Header:
    if columns:
        return _named(lines, tuple(columns))
    found = nearest = None
    for line in lines[:_SEARCHED]:
        # A title may have the words of a header, so it is the last one above the rows that counts.
        if found and _is_row(line[1], found):
            break
        if (header := as_header(line)) and not header.lacks():
            found = header
        elif header:
            nearest = max(nearest or header, header, key=lambda h: len(_meanings(h.titles)))
    if found:
        return found
    text = "".join(text for _, text in lines[:_SEARCHED])
    if re.search(r"\| NVIDIA-SMI \d|=NVSMI LOG=|<nvidia_smi_log>", text):
        raise UserError(
            "line 1: this is nvidia-smi's display, not a table; log with nvidia-smi -l 1 "
            "--format=csv --query-gpu=timestamp,index,utilization.gpu,utilization.memory,power.draw"
        )
    if nearest:
        raise nearest.complain()
    number, first = next(((n, text) for n, text in lines if text.strip()), (0, ""))
    if not first:
        raise UserError("the file is empty")
    raise UserError(
        f"line {number} is no header: {first.strip()[:60]!r}; name the columns, as in "
        "--columns timestamp,index,utilization.gpu,power.draw"
    )


def _is_row(text: str, header: Header) -> bool:
    cells = split(text, header.delimiter)
    return abs(len(cells) - len(header.titles)) < 3 and has_values(cells)


def has_values(cells: Sequence[str]) -> bool:
    return sum(_VALUE.match(cell) is not None for cell in cells[:100]) > 1


def _named(lines: Sequence[Line], titles: tuple[str, ...]) -> Header:
    def fitting(delimiter: Delimiter) -> int:
        return sum(len(split(text, delimiter)) == len(titles) for _, text in lines[:_SEARCHED])

    header = Header(0, titles, max(_DELIMITERS, key=fitting))
    if header.lacks():
        raise header.complain()
    return header


def _meanings(titles: Sequence[str]) -> set[str]:
    return {column.meaning for title in titles if (column := recognize(title))}
