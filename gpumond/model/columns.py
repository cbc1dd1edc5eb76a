"""One GPU's readings in order of time. A log has them as columns, and a node as rows."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, compress, repeat
from operator import itemgetter
from typing import Any

from gpumond.model.gpu import Values


class Columns(Sequence[Values]):
    """Readings that all have the same names. A row is only built when it is asked for."""

    def __init__(self, by_name: Mapping[str, list[float]]) -> None:
        self.by_name = by_name

    def __len__(self) -> int:
        return len(next(iter(self.by_name.values())))

    def __getitem__(self, rows: int | slice) -> Any:
        chosen: dict[str, Any] = {name: column[rows] for name, column in self.by_name.items()}
        return Columns(chosen) if isinstance(rows, slice) else chosen

    def __iter__(self) -> Iterator[Values]:
        # Copying a dict is far quicker than building one, and many columns never change.
        rows = list(map(dict.copy, repeat(self[0], len(self)))) if self else []
        for name, column in self.by_name.items():
            if rows and column.count(column[0]) < len(rows):
                for row, value in zip(rows, column, strict=True):
                    row[name] = value
        return iter(rows)


def chained(parts: Sequence[Sequence[Values]]) -> Sequence[Values]:
    """One after the other, and still as columns if they all have the same."""
    if len(parts := list(filter(None, parts))) == 1:
        return parts[0]
    tables = [part.by_name for part in parts if isinstance(part, Columns)]
    if not tables or sum(table.keys() == tables[0].keys() for table in tables) < len(parts):
        return list(chain.from_iterable(parts))
    whole: dict[str, list[float]] = {name: [] for name in tables[0]}
    for table in tables:
        for name, column in table.items():
            whole[name] += column
    return Columns(whole)


def names_in(readings: Sequence[Values]) -> Collection[str]:
    return readings.by_name if isinstance(readings, Columns) else set[str]().union(*readings)


def column_of(name: str, readings: Sequence[Values]) -> list[float]:
    """One reading's values, without the rows that lack it."""
    if type(readings) is Columns:  # isinstance is slow for a Sequence
        return readings.by_name.get(name, [])
    try:
        return list(map(itemgetter(name), readings))
    except KeyError:
        return [values[name] for values in readings if name in values]


def column_with(
    name: str, readings: Sequence[Values], *beside: Sequence[float]
) -> tuple[Sequence[float], ...]:
    """The same, and the same rows of the columns `beside` it."""
    if len(column := column_of(name, readings)) == len(readings):
        return column, *beside
    has = [name in values for values in readings] if column else []
    return column, *(list(compress(other, has)) for other in beside)
