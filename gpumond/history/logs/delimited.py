"""Reads delimited tables: nvidia-smi's CSV, and what scripts and spreadsheets make of it."""

import re
from collections.abc import Iterator
from itertools import islice, takewhile
from statistics import mode

from gpumond.history.lines import BLOCK_SIZE, Block
from gpumond.history.logs import refusal
from gpumond.history.logs.cells import is_absent, is_cut
from gpumond.history.logs.columns import recognize
from gpumond.history.logs.header import VALUE, Header, find_header, has_values, parse_header, split
from gpumond.history.logs.records import leave_out
from gpumond.history.logs.table import Table
from gpumond.history.logs.times import is_time
from gpumond.history.options import MAX_GPUS, LogOptions, Remarks
from gpumond.model.errors import UserError

_HEADER_LINES = 200
_SAMPLE_LINES = 600
_MAX_HEADERS = 1000
_NUMBER = re.compile(r" *[0-9]")
_UNIX_TIME = re.compile(r"\s*1[0-9]{9}(\.?[0-9]+)?\s*")
_TITLE_WORD = re.compile(r"(?i)pow|pwr|watt|draw|util")
# `date -Ins` and Python's logging put a comma before the fraction of a second.
_FRACTION = re.compile(r"(:\d\d),(?=\d{6,9}[-+Z,]|\d{3},)")


def matches(head: str) -> bool:
    """Whether a header with utilization has rows under it. A job's message may have its words."""
    lines = list(islice(Block(1, head).lines(), _HEADER_LINES))
    line, header = find_header(lines, ()) or (0, None)
    if not header or header.utilization is None:
        return False
    return any(header.fits(text) for _, text in lines[line : line + 3])


def read(
    blocks: Iterator[Block],
    options: LogOptions,
    remarks: Remarks,
    hint: str = "",
) -> Iterator[Table]:
    block = next(blocks)
    lines = list(islice(block.lines(), _HEADER_LINES))
    if not (found := find_header(lines, options.columns)):
        raise UserError(refusal.no_header(lines))
    line, header = found
    if header.utilization is None:
        if line and not any(text.strip() for number, text in block.lines() if number > line):
            raise UserError(refusal.no_readings(line))
        raise UserError(
            f"{f'line {line}: the header' if line else '--columns'} has no column utilization.gpu "
            f"among {', '.join(header.titles)[:200]}; {hint or refusal.hint(header, lines[line:])}"
        )
    for _ in range(_MAX_HEADERS):  # an appended run may log other columns
        text = "".join(text for number, text in block.lines() if number > line)
        if len(text) < BLOCK_SIZE:
            text += next(blocks, Block(0, "")).text
        block = Block(line + 1, text)
        splitter = _Splitter(line, header, block, remarks)
        while True:
            if table := splitter.split_plain(block) or splitter.split_lines(block):
                yield table
            if splitter.next_header:
                line, header = splitter.next_header
                break
            if not (block := next(blocks, Block(0, ""))).text:
                return
    raise UserError(f"line {line}: the columns have changed {_MAX_HEADERS} times")


class _Splitter:
    """Splits the lines under one header into columns."""

    def __init__(self, line: int, header: Header, sample: Block, remarks: Remarks) -> None:
        self._line, self._header, self._remarks = line, header, remarks
        self._titles, self._carries_time = self._align(sample)
        # A number in this column tells a row from a header or other text.
        self._probe = (header.utilization or 0) + len(self._titles) - len(header.titles)
        self._section, self._last_row = 0, [""]
        self.next_header: tuple[int, Header] | None = None

    def split_plain(self, block: Block) -> Table | None:
        """The fast path, for a block that has nothing but whole, unquoted rows."""
        text, mark, width = block.text, self._header.delimiter, len(self._titles)
        if not mark or self._carries_time or text[-1] != "\n" or any(c in text for c in '"#'):
            return None
        flat = text.replace("\n", f"{mark}\n{mark}")  # each line end becomes a cell of its own
        count, cells = (len(flat) - len(text)) // 2, flat.split(mark)
        *columns, ends = (cells[place : -1 : width + 1] for place in range(width + 1))
        if ends != ["\n"] * count or not all(map(_NUMBER.match, set(columns[self._probe]))):
            return None
        self._last_row = [column[-1] for column in columns]
        lines = range(block.start, block.start + count)
        sections = [self._section] * count
        return Table(self._line, self._titles, columns, lines, sections, mark == ",")

    def split_lines(self, block: Block) -> Table | None:
        rows, mark, width = [], self._header.delimiter, len(self._titles)
        for number, text in block.lines():
            cells = text[:-1].split(mark)
            plain = len(cells) == width and text[-1] == "\n" and text[0] != "#" and '"' not in text
            if (plain and _NUMBER.match(cells[self._probe])) or (cells := self._row(number, text)):
                self._last_row = cells
                rows.append((number, self._section, *cells))
            elif self.next_header:
                break
        if not rows:
            return None
        lines, sections, *columns = zip(*rows, strict=True)
        return Table(self._line, self._titles, columns, lines, sections, mark == ",")

    def _row(self, number: int, text: str) -> list[str]:
        """The cells of a line that a plain split gets wrong. There are none if it is no row."""
        if _is_blank(text) or (number == self._line + 1 and not re.search("[0-9]|N/A", text)):
            return []  # the line under the header may give the units
        if self._carries_time and self._is_time_line(text):
            self._section, self._last_row = self._section + 1, [text, self._last_row[-1]]
            return []
        cells = self._cells(text, len(self._titles) - self._carries_time)
        if self._carries_time and len(cells) == len(self._titles) - 1:
            cells.insert(0, self._last_row[0])
        fits = len(cells) == len(self._titles) and text[0] != "#"
        if fits and (VALUE.match(cells[self._probe]) or is_absent(cells[self._probe])):
            if text[-1] == "\n" or not is_cut(cells[-1], self._last_row[-1]):
                return cells
        elif header := self._other_header(text):
            self.next_header = number, header
            return []
        elif text[0] == "#" or parse_header(text):
            self._section += 1
            return []
        leave_out((number, text), self._remarks)
        return []

    def _align(self, sample: Block) -> tuple[tuple[str, ...], bool]:
        """The titles, with one more for a time that a script put in front of the rows, and
        whether rows that lack the time take it from the lines above."""
        titles, meanings = self._header.titles, self._header.meanings
        width, lines = len(titles), islice(sample.lines(), _SAMPLE_LINES)
        own = list(takewhile(lambda line: not self._other_header(line[1]), lines))
        rows = {n: self._cells(t, width) for n, t in own if not _is_blank(t) and t[0] != "#"}
        if not rows:
            raise UserError(refusal.no_readings(self._line))
        rows = {number: cells for number, cells in rows.items() if has_values(cells)} or rows
        widths = [len(cells) for cells in rows.values()]
        fitting, times = widths.count(width), 1 + (meanings[0] in ("time", "date"))
        longer = sum(len(c) == width + 1 and all(map(_is_time, c[:times])) for c in rows.values())
        if longer * MAX_GPUS >= len(rows):
            return ("timestamp", *titles), fitting > longer / 2
        if meanings[0] == "time" and widths.count(width - 1) > fitting / 2 > 1:
            return titles, True
        if fitting * 10 < len(rows):
            number = [*rows][widths.index(mode(widths))]
            named = f"the header on line {self._line}" if self._line else "--columns"
            raise UserError(f"line {number} has {mode(widths)} columns, but {named} names {width}")
        time_lines = 0 if "time" in meanings else sum(self._is_time_line(t) for _, t in own)
        if time_lines > 2 and time_lines * MAX_GPUS >= len(rows):
            return ("timestamp", *titles), True
        return titles, False

    def _cells(self, text: str, width: int) -> list[str]:
        cells = split(text, mark := self._header.delimiter, width)
        match = _FRACTION.search(text) if len(cells) > width and mark == "," else None
        if match and (text[match.end() + 3] != "," or self._header.meanings[0] == "time"):
            return split(_FRACTION.sub(r"\1.", text, 1), mark, width)
        return cells

    def _is_time_line(self, text: str) -> bool:
        """Whether `date` wrote this line between the rows."""
        return text.count(self._header.delimiter or ",") < 2 and _is_time(text)

    def _other_header(self, text: str) -> Header | None:
        own, new = self._header, self._line and _TITLE_WORD.search(text) and parse_header(text)
        if not new or new == own or new.utilization is None:
            return None
        same = [*map(recognize, new.titles)] == [*map(recognize, own.titles)]
        return None if same and new.delimiter == own.delimiter else new


def _is_blank(text: str) -> bool:
    return not text.strip(' \t\n\0\x1a\ufeff,;|"-=:`')


def _is_time(text: str) -> bool:
    return is_time(text) or _UNIX_TIME.fullmatch(text) is not None
