"""Turns a table's text into typed rows, each of one GPU, a whole column at a time."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain, compress, cycle, islice, repeat
from typing import Any, NamedTuple

from gpumond.history.logs.cells import CellParser, clean, is_absent
from gpumond.history.logs.columns import CLOCK_REASONS, RATIO_OR_PERCENT, Column
from gpumond.history.logs.layout import GPU_INDEX, Fields, Layout, find_layout
from gpumond.history.logs.table import Table
from gpumond.history.options import MAX_GPUS, Remarks
from gpumond.model.columns import Columns, chained
from gpumond.model.errors import UserError
from gpumond.model.gpu import Card, Fault, Values

UNNUMBERED = -1  # the index of a GPU that only the order of the rows can tell
# Besides readings' names, `Rows.rejected` has the faults that cells state, and ERROR in front of
# the name of a reading whose cell has another error.
FAULTS: tuple[Fault, ...] = "lost", "reset_needed"
ERROR = "error in "

_IDENTITY = "index", "uuid", "bus", "serial", "model", "job", "phase"
_STYLING = re.compile(r"\x1b\[[0-9;]*m|\0")
_MAX_CACHED = 1024
_MIN_PERCENTAGES = 8  # values over 1 in one table that show a column of ratios to be percent
_MAX_CACHED_CELLS = 50_000  # holds most of the values that a card's power takes

Cells = dict[str, list[Any]]  # the value or the Problem of each cell, by the reading's name


class Identity(NamedTuple):
    card: Card
    job: str | None  # empty where the log names no jobs, None where the GPU has none
    phase: str | None


class Rows(NamedTuple):
    """Parallel columns."""

    lines: Sequence[int]
    sections: Sequence[int]
    times: Sequence[str]
    identities: Sequence[Identity]
    values: Sequence[Values]
    rejected: Sequence[tuple[str, ...]]

    def cut(self, start: int, end: int | None = None) -> "Rows":
        return Rows._make(column[start:end] for column in self)

    def join(self, other: "Rows") -> "Rows":
        return Rows(
            [*self.lines, *other.lines],
            [*self.sections, *other.sections],
            [*self.times, *other.times],
            [*self.identities, *other.identities],
            chained([self.values, other.values]),
            [*self.rejected, *other.rejected],
        )

    def select(self, mask: Sequence[object]) -> "Rows":
        return Rows._make(list(compress(column, mask)) for column in self)


NO_ROWS = Rows((), (), (), (), (), ())


class RowParser:
    def __init__(self, remarks: Remarks) -> None:
        self._remarks = remarks
        self._layouts: dict[tuple[str, ...], Layout] = {}
        self._parsers: dict[tuple[Column, bool], CellParser] = {}
        self._cards: dict[int | str, Card] = {}
        self._identities: dict[tuple[object, ...], Identity | None] = {}

    def layout(self, table: Table) -> Layout:
        if table.titles not in self._layouts:
            self._layouts[table.titles] = find_layout(table, self._remarks)
        return self._layouts[table.titles]

    def parse(self, table: Table) -> Rows:
        if sum(map(len, self._parsers.values())) > _MAX_CACHED_CELLS:
            self._parsers.clear()
        layout, unreadable = self.layout(table), set[int]()
        labels = {meaning: table.columns[place] for meaning, (place, _) in layout.labels.items()}
        times = labels.get("time", [""] * len(table.lines))
        if "date" in labels and re.match(r"\d\d?:", clean(times[0])):
            dates = {text: clean(text) for text in set(labels["date"])}
            times = [f"{dates[d]} {t.strip()}" for d, t in zip(labels["date"], times, strict=True)]
        by_gpu = []
        for gpu, fields in layout.readings.items():
            if gpu is not None:
                labels = {m: labels[m] for m in ("job", "phase") if m in labels}
                labels["index"] = [str(gpu)] * len(times)
            identities = self._identify(labels, times, unreadable)
            whole, flawed = self._parse_columns(table, fields, layout.decimal_comma)
            values, rejected = _readings(whole, flawed, len(times), unreadable)
            if not fields.keys().isdisjoint(CLOCK_REASONS):
                values = list(map(_with_clock_reasons, values))
            by_gpu.append(Rows(table.lines, table.sections, times, identities, values, rejected))
        if unreadable:
            for row in sorted(unreadable):
                text = ",".join(column[row] for column in table.columns).strip()[:80]
                self._remarks.count("row", f"line {table.lines[row]} is left out: {text!r}")
            mask = [row not in unreadable for row in range(len(times))]
            by_gpu = [rows.select(mask) for rows in by_gpu]
        return by_gpu[0] if len(by_gpu) == 1 else Rows._make(map(_interleave, *by_gpu))

    def _parse_columns(
        self, table: Table, fields: Fields, decimal_comma: bool
    ) -> tuple[Cells, Cells]:
        """The columns that have only values, and those that have problems."""
        whole: Cells = {}
        flawed: Cells = {}
        for name, (place, column) in fields.items():
            parser = self._parser(column, decimal_comma)
            cells = parser.read(table.columns[place])
            if not parser.problems or parser.problems.isdisjoint(cells):
                whole[name] = cells
            elif cells.count("absent") < len(cells):
                flawed[name] = cells
        unsure = {name: one for name, one in fields.items() if one[1].unit == RATIO_OR_PERCENT}
        # DCGM's activities share one scale, since a low one looks the same on both. An idle GPU
        # reads near 0 on either, so this may show late in the log.
        as_percent = {name: (place, c._replace(unit="%")) for name, (place, c) in unsure.items()}
        if not any(
            _is_percent(table.columns[place], flawed[name], self._parser(column, decimal_comma))
            for name, (place, column) in as_percent.items()
            if name in flawed
        ):
            return whole, flawed
        titles = ", ".join(table.titles[place] for place, _ in sorted(unsure.values()))
        self._remarks.note(f"columns that are taken as percent: {titles}")
        fields |= as_percent
        return self._parse_columns(table, fields, decimal_comma)

    def _parser(self, column: Column, decimal_comma: bool) -> CellParser:
        if (key := (column, decimal_comma)) not in self._parsers:
            self._parsers[key] = CellParser(*key)
        return self._parsers[key]

    def _identify(
        self, labels: dict[str, Sequence[str]], times: Sequence[str], unreadable: set[int]
    ) -> list[Any]:
        """Each row's Identity, or None for a row that is added to `unreadable`."""
        names = tuple(name for name in _IDENTITY if name in labels)
        kind, columns = "".join(names), [labels[name] for name in names]
        known = self._identities
        if len(known) > _MAX_CACHED:
            known.clear()
        # The fast path, for the same GPUs in the same order in every poll.
        if (gpus := len(self._cards)) and all(cells[gpus:] == cells[:-gpus] for cells in columns):
            poll = list(map(known.get, zip(repeat(kind, gpus), *columns, strict=False)))
            if all(poll):
                return list(islice(cycle(poll), len(times)))
        keys = list(zip(repeat(kind, len(times)), *columns, strict=True))
        identities = list(map(known.get, keys))
        if not all(identities):
            for row, key in enumerate(keys):
                # A row of totals has no time, and the sum of the indexes.
                if key not in known and not re.fullmatch(r"\D+", times[row]):
                    known[key] = self._identity(dict(zip(names, key[1:], strict=True)))
                if (identity := known.get(key)) is None:
                    unreadable.add(row)
                identities[row] = identity
        return identities

    def _identity(self, cells: dict[str, str]) -> Identity | None:
        labels = {name: clean(text)[:100] for name, text in cells.items() if not is_absent(text)}
        index, uuid, bus, serial, model, job, phase = map(labels.get, _IDENTITY)
        model = model and " ".join(_STYLING.sub(" ", model).split())
        number = GPU_INDEX.fullmatch(index or "")
        name = int(number[1]) if number else None if "index" in cells else uuid or bus or serial
        if name is None and not cells.keys().isdisjoint(_IDENTITY[:4]):
            return None
        card = Card(UNNUMBERED, model=model) if name is None else self._card(name, uuid, bus, model)
        return Identity(card, job if "job" in cells else "", phase)

    def _card(self, name: int | str, uuid: str | None, bus: str | None, model: str | None) -> Card:
        known = self._cards.get(name)
        if any(card.uuid == uuid for card in self._cards.values() if card is not known):
            uuid = None  # a published log may have one placeholder for every UUID
        if known and uuid in (None, known.uuid) and model in (None, known.model):
            return known
        if not known and len(self._cards) == MAX_GPUS:
            raise UserError(f"there are more GPUs than the limit of {MAX_GPUS}")
        index = known.index if known else name if isinstance(name, int) else len(self._cards)
        self._cards[name] = Card(index, uuid, model, pci_bus_id=bus)
        return self._cards[name]


def _is_percent(texts: Sequence[str], as_ratios: list[Any], percent: CellParser) -> bool:
    pairs = zip(texts, as_ratios, strict=True)
    over = (percent[text] for text, cell in pairs if cell == "impossible")
    count = sum(not isinstance(value, str) and value > 0.015 for value in over)
    return count >= _MIN_PERCENTAGES or count > len(texts) / 20


def _readings(
    whole: Cells, flawed: Cells, count: int, unreadable: set[int]
) -> tuple[Sequence[Values], list[tuple[str, ...]]]:
    """Each row's values, and the names of those that are rejected."""
    rejected: list[tuple[str, ...]] = [()] * count
    if whole and not flawed:
        return Columns(whole), rejected
    values = list(map(dict, Columns(whole) if whole else repeat({}, count)))
    for name, cells in flawed.items():
        for row, cell in enumerate(cells):
            if not isinstance(cell, str):
                values[row][name] = cell
            elif cell == "unreadable":
                unreadable.add(row)
            elif cell == "failing":
                rejected[row] += (ERROR + name,)
            elif cell != "absent":
                rejected[row] += (cell if cell in FAULTS else name,)
    return values, rejected


def _with_clock_reasons(readings: Values) -> Values:
    values = dict(readings)
    if bits := [values.pop(name) * bit for name, bit in CLOCK_REASONS.items() if name in values]:
        values.setdefault("clock_reasons", sum(bits))
    return values


def _interleave(*columns: Iterable[Any]) -> list[Any]:
    return list(chain.from_iterable(zip(*columns, strict=True)))
