"""What the reader of each format yields."""

from collections.abc import Sequence
from typing import NamedTuple

from gpumond.model.gpu import Fault


class Message(NamedTuple):
    """A line that reports a failure. With neither fault nor XID, no GPU could be read."""

    line: int
    text: str
    time: str  # its own, if it has one
    time_above: str  # of the last line that `date` wrote
    gpu: int | None
    bus: str | None  # without the function, as XIDs give it
    fault: Fault | None
    xid: int | None


class Table(NamedTuple):
    """Some of a log's rows, as columns of text. It has at least one row."""

    header_line: int  # 0 where the user named the columns
    titles: tuple[str, ...]
    columns: Sequence[Sequence[str]]
    lines: Sequence[int]  # each row's line number
    sections: Sequence[int]  # changes at a line that starts a poll, such as a repeated header
    comma_separated: bool = True  # if not, a comma in a cell is the file's decimal mark
    default_interval: float | None = None  # seconds, for a log with no times
    labels: Sequence[str] = ()  # each row's, where something else than a column names its source
    messages: Sequence[Message] = ()

    def select(self, rows: Sequence[int], messages: Sequence[Message]) -> "Table":
        return self._replace(
            columns=[[cells[row] for row in rows] for cells in self.columns],
            lines=[self.lines[row] for row in rows],
            sections=[self.sections[row] for row in rows],
            labels=(),
            messages=messages,
        )

    def join(self, other: "Table") -> "Table":
        return self._replace(
            columns=[[*a, *b] for a, b in zip(self.columns, other.columns, strict=True)],
            lines=[*self.lines, *other.lines],
            sections=[*self.sections, *other.sections],
            labels=(),
            messages=[*self.messages, *other.messages],
        )
