"""Finds a delimited table's header and delimiter."""

import csv
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from gpumond.history.lines import Line
from gpumond.history.logs.cells import clean
from gpumond.history.logs.columns import REQUIRED, recognize
from gpumond.model.errors import UserError

Delimiter = str | None  # None is any run of blanks

_DELIMITERS = (",", ";", "\t", "|", None)
_MAX_COLUMNS = 4096
VALUE = re.compile(r"""[\s"'=]*[-0-9\[]""")
_INVISIBLE = re.compile(r"[\0\ufeff]|\x1b\[[0-9;?]{0,20}[A-Za-z]")


class Header(NamedTuple):
    titles: tuple[str, ...]
    delimiter: Delimiter

    @property
    def meanings(self) -> list[str | None]:
        return [column.meaning if column else None for column in map(recognize, self.titles)]

    @property
    def score(self) -> int:
        return len({*self.meanings} - {None})

    @property
    def missing(self) -> list[str]:
        return [title for meaning, title in REQUIRED.items() if meaning not in self.meanings]

    def fits(self, text: str) -> bool:
        cells = split(text, self.delimiter, len(self.titles))
        return abs(len(cells) - len(self.titles)) < 3 and has_values(cells)


def split(line: str, delimiter: Delimiter, width: int = _MAX_COLUMNS) -> list[str]:
    """Beyond `width`, the empty cells that a spreadsheet or a last delimiter leaves are dropped."""
    line = _INVISIBLE.sub("", line).rstrip("\n")
    cells = line.split(delimiter)
    if '"' in line and delimiter and len(line) < csv.field_size_limit():
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if len(cells) == 1:  # a spreadsheet that expected another delimiter quoted the whole line
            cells = cells[0].split(delimiter)
    while len(cells) > width and not cells[-1].strip():
        cells.pop()
    return cells


def has_values(cells: Sequence[str]) -> bool:
    return sum(VALUE.match(cell) is not None for cell in cells[:100]) > 1


@lru_cache(16)
def parse_header(text: str) -> Header | None:
    """The line as a header, if it names at least two known columns."""
    text = _INVISIBLE.sub("", text).lstrip("#")
    headers = (
        Header(tuple(clean(cell)[:100] for cell in split(text, mark, 1)[:_MAX_COLUMNS]), mark)
        for mark in _DELIMITERS
        if (mark in text if mark else not re.search("[,;|]", text))
    )
    return max((h for h in headers if h.score > 1), key=lambda h: h.score, default=None)


def find_header(lines: Sequence[Line], columns: tuple[str, ...]) -> tuple[int, Header]:
    """The best header, which may lack required columns, and its line: 0 if `columns` is given."""
    if columns:
        fits = {d: sum(len(split(t, d)) == len(columns) for _, t in lines) for d in _DELIMITERS}
        return 0, Header(columns, max(fits, key=fits.__getitem__))
    found: tuple[int, Header] | None = None
    partial = []
    for number, text in lines:
        # A title may have the words of a header, so the last one above the rows counts.
        if found and found[1].fits(text):
            break
        if (header := parse_header(text)) and header.missing:
            partial.append((number, header))
        elif header:
            found = number, header
    if found:
        return found
    if any(re.search(r"\| NVIDIA-SMI \d|=NVSMI LOG=|<nvidia_smi_log>", t) for _, t in lines):
        raise UserError(
            "line 1: this is nvidia-smi's display, not a table; log with nvidia-smi -l 1 "
            "--format=csv --query-gpu=timestamp,index,utilization.gpu,utilization.memory,power.draw"
        )
    if partial:
        return max(partial, key=lambda candidate: candidate[1].score)
    number, text = next((line for line in lines if line[1].strip()), lines[0])
    if "\0" in text or "\3\4" in text:
        raise UserError("this is not UTF-8 or UTF-16 text; save the sheet as CSV, or unpack it")
    raise UserError(
        f"line {number} is no header: {text.strip()[:60]!r}; name the columns, as in "
        "--columns timestamp,index,utilization.gpu,power.draw"
    )
