"""A table's lines as rows of readings, one GPU a row."""

import re
from collections.abc import Callable, Generator, Iterator
from itertools import chain, takewhile
from operator import itemgetter

from gpumond.history.lines import MAX_LINE, Line
from gpumond.history.logs.alignment import cells_of, is_blank, is_stamp, trim
from gpumond.history.logs.cards import Cards
from gpumond.history.logs.cells import NO_CELL, clean
from gpumond.history.logs.columns import POWER, recognize
from gpumond.history.logs.header import Header, as_header, find_header
from gpumond.history.logs.layout import Layout, lay_out
from gpumond.history.logs.part import Part
from gpumond.history.options import LogOptions, Remarks
from gpumond.model.errors import UserError
from gpumond.model.gpu import Card

_SAMPLED = 1200  # lines that are looked at before the first is read
_MAX_HEADERS = 32
_POWER_WORD = re.compile(r"(?i)pow|pwr|watt|draw")

# A plain tuple, for speed: the line's number, how many headers and lines of `date` came before,
# the time, the GPU, its values, the readings that were rejected, and the node, job and phase.
Row = tuple[int, int, str, Card, dict[str, float], tuple[str, ...], tuple[str, ...]]


class Table:
    def __init__(self, lines: Iterator[Line], options: LogOptions, remarks: Remarks) -> None:
        self._lines, self._remarks = lines, remarks
        self._cards = Cards()
        self._layouts: dict[object, Layout] = {}
        self._block, self._stamp = 0, ""
        self._ahead = self._look_ahead([])
        self.layout = self._lay_out(find_header(self._ahead, options.columns))

    def first_times(self) -> list[str]:
        stamp_of = _stamp_picker(self.layout)
        return [stamp_of([*cells, NO_CELL]) for cells in self.layout.sample]

    def rows(self) -> Iterator[Row]:
        while True:
            ahead = iter(self._ahead)
            if not (header := (yield from self._rows(chain(ahead, self._lines)))):
                return
            self._ahead = self._look_ahead(list(ahead))
            self.layout = self._lay_out(header)

    def _look_ahead(self, ahead: list[Line]) -> list[Line]:
        room = 4 * MAX_LINE - sum(len(text) for _, text in ahead)
        while len(ahead) < _SAMPLED and room > 0 and (line := next(self._lines, None)):
            ahead.append(line)
            room -= len(line[1])
        return ahead

    def _lay_out(self, header: Header) -> Layout:
        if _shape(header) not in self._layouts:
            if len(self._layouts) == _MAX_HEADERS:
                raise UserError(f"line {header.number}: more than {_MAX_HEADERS} different headers")
            lines = list(takewhile(lambda line: not _replaces(line, header), self._ahead))
            self._layouts[_shape(header)] = lay_out(header, lines, self._remarks)
        return self._layouts[_shape(header)]

    def _rows(self, lines: Iterator[Line]) -> Generator[Row, None, Header | None]:
        """Ends with the header that changes the columns, if one comes."""
        layout = self.layout
        rejected: list[str] = []
        delimiter, width, stamp_of = layout.header.delimiter, layout.width, _stamp_picker(layout)
        parts = [Part(layout, gpu, self._cards, rejected) for gpu in layout.parts]
        cells: list[str] = []
        for number, line in lines:
            before, cells = cells, line.split(delimiter)
            try:
                if len(cells) != width or line[-1] != "\n" or line[0] == "#":
                    cells = self._mend(number, line, before)
                cells.append(NO_CELL)
                stamp = stamp_of(cells)
                for part in parts:
                    key = "\n".join(part.steady_cells(cells))  # quicker to look up than a tuple
                    card, steady, labels = part.seen.get(key) or part.read(key, cells, stamp)
                    values = steady.copy()
                    if part.restless:
                        part.add_restless(values, cells)
                    if (watts := part.watts_of(cells[part.power_place])) is not None:
                        values[POWER] = watts
                    elif not values and is_blank(line):
                        raise ValueError(line)
                    self._stamp, dropped = stamp, _drain(rejected) if rejected else ()
                    yield number, self._block, stamp, card, values, dropped, labels
            except ValueError:
                rejected.clear()
                cells = before
                if header := self._pass_over((number, line)):
                    return header
        return None

    def _mend(self, number: int, line: str, before: list[str]) -> list[str]:
        """The cells of a line that a plain split gets wrong. ValueError if it is no row."""
        layout = self.layout
        cells = cells_of(line, layout.header, layout.width - layout.carried)
        if layout.carried and len(cells) == layout.width - 1:
            cells.insert(0, self._stamp)
        if len(cells) != layout.width or line.startswith("#") or is_blank(line):
            raise ValueError(line)
        if not line.endswith("\n") and before and _is_cut(cells[-1], before[-2]):
            raise ValueError(line)
        return cells

    def _pass_over(self, line: Line) -> Header | None:
        (number, text), own = line, self.layout.header
        if self.layout.carried and is_stamp(text, own):
            self._block, self._stamp = self._block + 1, text
        elif number <= own.number or is_blank(text):
            pass
        elif _replaces(line, own):
            return as_header(line)
        elif text.startswith("#") or as_header(line, [own.delimiter]):
            self._block += not own.dmon  # dmon repeats its header wherever the page is full
        elif number == own.number + 1 and not re.search("[0-9]", text):
            pass  # the units
        elif not text.endswith("\n"):
            self._remarks.note(f"line {number}, the last, is cut off and left out")
        else:
            self._remarks.count("row", f"line {number} is left out: {text.strip()[:80]!r}")
        return None


def _shape(header: Header) -> object:
    return header.delimiter, *map(recognize, trim(list(header.titles), 1))


def _replaces(line: Line, own: Header) -> bool:
    """Whether a run that logs other columns was appended here."""
    if line[0] <= own.number or not own.number or not _POWER_WORD.search(line[1]):
        return False
    header = as_header(line, [own.delimiter]) or as_header(line)
    return header is not None and not header.lacks() and _shape(header) != _shape(own)


def _stamp_picker(layout: Layout) -> Callable[[list[str]], str]:
    date, time = layout.place("date"), layout.place("time")
    if date is None or time is None or not re.match(r"\d\d?:", clean(layout.sample[0][time])):
        return itemgetter(layout.width if time is None else time)
    return lambda cells: f"{clean(cells[date])} {clean(cells[time])}"


def _drain(names: list[str]) -> tuple[str, ...]:
    taken = tuple(names)
    names.clear()
    return taken


def _is_cut(last: str, before: str) -> bool:
    """Whether a file's last cell has lost the unit or the decimals that the one above has."""
    last, before = clean(last), clean(before)
    if not before[:1].isdigit() or not (last[:1].isdigit() or not last):
        return False
    if not last or last.lstrip("0123456789., ") != before.lstrip("0123456789., "):
        return True
    return "." in before and "." not in last and len(last) < before.index(".")
