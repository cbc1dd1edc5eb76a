"""What the reader of each format yields."""

from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    """Some of a log's rows, as columns of text. It has at least one row."""

    header_line: int  # 0 where the user named the columns
    titles: tuple[str, ...]
    columns: Sequence[Sequence[str]]
    lines: Sequence[int]  # each row's line number
    sections: Sequence[int]  # changes at a line that starts a poll, such as a repeated header
    comma_separated: bool = True  # if not, a comma in a cell is the file's decimal mark
    default_interval: float | None = None  # seconds, for a log with no times
