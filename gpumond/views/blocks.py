"""Tables and overviews in words, and how a terminal shows them. page/ draws them as HTML."""

import textwrap
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from gpumond.model.text import printable
from gpumond.wording.terminal import WIDTH, paragraph, table

SIMULATED = "Simulated readings, not from a real GPU"
NAME_LENGTH = 70
Row = Sequence[str | None]  # None is a figure that is not known


class Table(NamedTuple):
    """One with no rows is only its notes."""

    key: str  # its id on the page
    title: str  # for the page
    header: Sequence[str]
    rows: Sequence[Row]
    notes: Sequence[str] = ()  # go below it
    # The column of long names, such as kernels'. A terminal cuts them, and the page puts it first.
    names: int = 0
    shares: Sequence[Mapping[str, float]] = ()  # for a bar in each row of the page
    marked: Sequence[int] = ()  # the rows of suspects
    parts: Sequence["Table"] = ()  # each row in detail, which the page folds away


class RowLimits(NamedTuple):
    calls: int
    ranks: int
    launches: int | None


class Overview(NamedTuple):
    """What is said of several runs together."""

    title: str
    sentences: Sequence[str]
    tables: Sequence[Table]


def draw(overview: Overview) -> str:
    head = [printable(f"{overview.title}."), *map(paragraph, overview.sentences)]
    return "\n\n".join(["\n".join(head), *map(draw_table, overview.tables)])


def draw_table(block: Table) -> str:
    lines = []
    if block.parts:
        header = [block.header[0], *block.parts[0].header]
        pairs = zip(block.rows, block.parts, strict=True)
        lines = [table(header, ([row[0], *each] for row, part in pairs for each in part.rows))]
    elif block.rows:
        rows = (
            [*_cut(row, block.names), "<- suspect" * (n in block.marked)]
            for n, row in enumerate(block.rows)
        )
        lines = [table([*block.header, ""], rows)]
    wrap = paragraph if block.key == "ranks" else partial(textwrap.fill, width=WIDTH)
    return "\n".join([*lines, *map(wrap, block.notes)])


def _cut(row: Row, column: int) -> Row:
    if not column or not (name := row[column]):
        return row
    name = name.removeprefix("void ").replace("at::native::", "")
    name = name if len(name) <= NAME_LENGTH else name[: NAME_LENGTH - 3] + "..."
    return [*row[:column], name, *row[column + 1 :]]
