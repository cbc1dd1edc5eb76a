"""One GPU's cells of a row. Most of them soon repeat, and so are read only once."""

import re
from operator import itemgetter

from gpumond.history.logs.cards import IDENTITY, Cards
from gpumond.history.logs.cells import NO_CELL, Cells
from gpumond.history.logs.columns import POWER, REASONS, RESTLESS
from gpumond.history.logs.layout import Layout
from gpumond.model.gpu import Card

_LABELS = "node", "job", "phase"
_REMEMBERED = 8192  # rows, of all GPUs together
_LONGEST = 500  # characters in a row that is remembered

Steady = tuple[Card, dict[str, float], tuple[str, ...]]  # the values are without power and RESTLESS


class Part:
    """`gpu` is None unless a row holds all GPUs. Impossible readings are named in `rejected`."""

    def __init__(self, layout: Layout, gpu: int | None, cards: Cards, rejected: list[str]) -> None:
        places = dict(layout.parts[gpu])
        self.power_place, power = places.pop(POWER)
        self.watts_of = Cells(power, rejected, layout.commas).read
        self.restless = [
            (name, Cells(places[name][1], rejected, layout.commas).read, places.pop(name)[0])
            for name in RESTLESS
            if name in places
        ]
        self._plan = [
            (name, Cells(column, rejected, layout.commas), place)
            for name, (place, column) in places.items()
            if name not in REASONS or "clock_reasons" not in places
        ]
        self._has_reasons = any(name in REASONS for name, _, _ in self._plan)
        self._identity = None if gpu is None else (str(gpu), *[NO_CELL] * (len(IDENTITY) - 1))
        identity, labels = _places(layout, IDENTITY), _places(layout, _LABELS)
        self._identity_of, self._labels_of = itemgetter(*identity), itemgetter(*labels)
        used = {*identity, *labels, *(place for _, _, place in self._plan)}
        self.steady_cells = itemgetter(*used)
        self.seen: dict[str, Steady] = {}
        self._room = _REMEMBERED // len(layout.parts)
        self._cards, self._rejected = cards, rejected

    def read(self, key: str, cells: list[str], stamp: str) -> Steady:
        """For a key that is not in `seen`. ValueError if they are no row."""
        values = {}
        for name, known, place in self._plan:
            if (value := known[cells[place]]) is not None:
                values[name] = value
        if self._has_reasons:
            _join_reasons(values)
        identity = self._identity or self._identity_of(cells)
        card = self._cards.get(identity) or self._meet(identity, stamp)
        steady = card, values, self._labels_of(cells)
        if not self._rejected and len(key) <= _LONGEST:
            if len(self.seen) >= self._room:
                self.seen.clear()
            self.seen[key] = steady
        return steady

    def add_restless(self, values: dict[str, float], cells: list[str]) -> None:
        for name, read, place in self.restless:
            if (value := read(cells[place])) is not None:
                values[name] = value

    def _meet(self, identity: tuple[str, ...], stamp: str) -> Card:
        if stamp != NO_CELL and not re.search("[0-9]", stamp):
            raise ValueError(stamp)  # a row of totals has the sum of the indexes
        return self._cards[identity]


def _places(layout: Layout, meanings: tuple[str, ...]) -> list[int]:
    """A column that the log lacks is at the end of the row, where NO_CELL is put."""
    return [layout.width if (place := layout.place(one)) is None else place for one in meanings]


def _join_reasons(values: dict[str, float]) -> None:
    if bits := [values.pop(name) * bit for name, bit in REASONS.items() if name in values]:
        values["clock_reasons"] = sum(bits)
