"""Finds a delimited table's header and delimiter."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from gpumond.history.lines import Line
from gpumond.history.logs.cells import clean, is_cut
from gpumond.history.logs.columns import meaning_of, place_of
from gpumond.history.logs.records import Record, leave_out
from gpumond.history.options import Remarks
from gpumond.model.readings import GRAPHICS_ACTIVITY, POWER, UTILIZATION

Delimiter = str | None  # None is any run of blanks

DELIMITERS = (",", ";", "\t", "|", None)
_MAX_COLUMNS = 4096
VALUE = re.compile(r"""[\s"'=]*[-0-9\[]""")
_INVISIBLE = re.compile(r"[\0\ufeff]|\x1b\[[0-9;?]{0,20}[A-Za-z]")


class Header(NamedTuple):
    titles: tuple[str, ...]
    delimiter: Delimiter

    @property
    def meanings(self) -> list[str | None]:
        return [*map(meaning_of, self.titles)]

    @property
    def score(self) -> int:
        return len({*self.meanings} - {None})

    @property
    def utilization(self) -> int | None:
        """The place of the one column that a log must have."""
        return place_of(self.titles, UTILIZATION, GRAPHICS_ACTIVITY)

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


def is_numeric(cells: Sequence[str]) -> bool:
    """Tells a row from a sentence, which also splits at its blanks."""
    return 2 * len([*filter(VALUE.match, cells)]) > len(cells)


@lru_cache(16)
def parse_header(text: str) -> Header | None:
    """The line as a header, if it names two known columns, or is nvidia-smi's for utilization."""
    text = _INVISIBLE.sub("", text).lstrip("#")
    if re.fullmatch(r"utilization\.gpu( \[%\])?\s*", text):
        return Header((text.strip(),), ",")
    headers = (
        Header(tuple(clean(cell)[:100] for cell in split(text, mark, 1)[:_MAX_COLUMNS]), mark)
        for mark in DELIMITERS
        if (mark in text if mark else not re.search("[,;|]", text))
    )
    # A row or a job's message may have such words too, but among numbers.
    named = (h for h in headers if h.score > 1 and sum(map(_is_number, h.titles)) < 2)
    return max(named, key=lambda header: header.score, default=None)


def _is_number(text: str) -> bool:
    return text.rstrip("%").replace(".", "", 1).isdigit()


def find_header(lines: Sequence[Line], columns: tuple[str, ...]) -> tuple[int, Header] | None:
    """The best header, which may lack utilization, and its line: 0 if `columns` is given."""
    if columns:
        fits = {d: sum(len(split(t, d)) == len(columns) for _, t in lines) for d in DELIMITERS}
        return 0, Header(columns, max(fits, key=fits.__getitem__))
    found: tuple[int, Header] | None = None
    partial = []
    for number, text in lines:
        # A title may have the words of a header, so the last one above the rows counts.
        if found and found[1].fits(text):
            break
        if (header := parse_header(text)) and header.utilization is None:
            partial.append((number, header))
        elif header and not (found and POWER in {*found[1].meanings} - {*header.meanings}):
            found = number, header
    return found or max(partial, key=lambda candidate: candidate[1].score, default=None)


def named_rows(
    lines: Iterator[Line], is_header: Callable[[str], bool], remarks: Remarks
) -> Iterator[Record]:
    """The rows under the first header, for a table that its reader must rearrange."""
    header = next((text for _, text in lines if is_header(text)), "")
    mark = max(DELIMITERS, key=lambda mark: header.count(mark) if mark else 0.5)
    titles, above = [*map(clean, split(header, mark, 1))], ""
    for number, text in lines:
        cells = [*map(clean, split(text, mark, len(titles)))]
        if cells == titles or not any(cells):
            continue
        if len(cells) != len(titles) or (text[-1] != "\n" and is_cut(cells[-1], above)):
            leave_out((number, text), remarks)
        else:
            above = cells[-1]
            yield number, dict(zip(titles, cells, strict=True))
