"""What the readers share that pick readings out of a tool's display, among any other output."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice, pairwise

from gpumond.history.lines import Block, Line
from gpumond.history.logs.table import Table
from gpumond.history.logs.times import MAX_CLOCK_STEP, TimeParser
from gpumond.history.options import LogOptions, Remarks
from gpumond.model.errors import UserError

TIME = "timestamp"
LABEL = "label"  # as a record's last cell, it becomes `Table.labels`
Record = tuple[int, dict[str, str]]  # a line's number, and one GPU's cells by their titles

_TABLE_ROWS = 1000
_MAX_TIED_POLLS = 10  # a second of a quick logger
_MAX_WIDTH = 4096  # no tool's row is wider, and patterns are slow on a huge line
_ESCAPE = re.compile(r"\x1b(?:\[[0-9;?]{0,20}[A-Za-z]|\(B|[78=>])|[\0\x0f\ufeff]")
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
# As ctime, `date` and its usual formats write a time.
_STAMP = re.compile(
    r"[A-Z][a-z]{2},? (?:[A-Z][a-z]{2} +\d\d?|\d\d? [A-Z][a-z]{2} \d{4})"
    rf" {_CLOCK}(?: [AP]M)?(?: (?!GPU)[A-Z]{{3,5}}\b| [-+]\d{{2,4}})?(?: \d{{4}}\b)?"
    rf"|\b(?:\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}[ T_-])?{_CLOCK}(?:Z|[-+]\d\d:?\d\d)?"
    r"|\b1\d{9}(?:\d{3}|\.\d+)?\b"
)
_LABEL = re.compile(r"(?i)[\W\d_]*(?:(?:current )?(?:time|date|timestamp)[\W_]*)?")


def plain_lines(blocks: Iterable[Block]) -> Iterator[Line]:
    """Without a terminal's colours and cursor movements."""
    for start, raw in blocks:
        for number, text in Block(start, _ESCAPE.sub("", raw).replace("\xa0", " ")).lines():
            yield number, text[-_MAX_WIDTH:]


def find_time(text: str) -> re.Match[str] | None:
    return _STAMP.search(text)


def time_in(text: str) -> str:
    return match[0] if text and (match := find_time(text)) else ""


def time_line(text: str) -> str:
    """The time on a line that says nothing else. A job's own dated messages say more."""
    match = find_time(text) if len(text) < 100 else None
    alone = match and _LABEL.fullmatch(text, 0, match.start())
    return match[0] if match and alone and not re.search(r"\w", text[match.end() :]) else ""


def leave_out(line: Line, remarks: Remarks) -> None:
    number, text = line
    if text.endswith("\n"):
        remarks.count("row", f"line {number} is left out: {text.strip()[:80]!r}")
    else:
        remarks.note(f"line {number}, the last, is cut off and left out")


def as_tables(
    records: Iterator[Record], options: LogOptions, default_interval: float | None = None
) -> Iterator[Table]:
    """Each record has a TIME, which is empty where it is not known."""
    batch = list(islice(records, _TABLE_ROWS))
    if not options.interval:
        if _dates_only_the_run(batch):
            records = ((n, cells | {TIME: ""}) for n, cells in chain(batch, records))
            batch = list(islice(records, _TABLE_ROWS))
        # A log that starts in mid-poll has lost the time of its first rows.
        if first := next((n for n, (_, cells) in enumerate(batch, 1) if cells[TIME]), None):
            del batch[: first - 1]
        elif batch and not default_interval:
            raise UserError(
                "the log has no times; say how often the GPUs were read, as in --interval 1s"
            )
    while batch:
        for titles, alike in groupby(batch, lambda record: tuple(record[1])):
            lines, rows = zip(*alike, strict=True)
            columns = list(zip(*map(dict.values, rows), strict=True))
            sections = [0] * len(lines)
            labels = columns.pop() if titles[-1] == LABEL else ()
            own = titles[: len(columns)]
            yield Table(lines[0], own, columns, lines, sections, False, default_interval, labels)
        batch = list(islice(records, _TABLE_ROWS))


def _dates_only_the_run(batch: list[Record]) -> bool:
    """Whether many polls share each time, and not because it is rounded to seconds."""
    polls = Counter(
        (cells[TIME], cells.get("index"), cells.get("hostname"), cells.get(LABEL))
        for _, cells in batch
        if cells[TIME]
    )
    if max(polls.values(), default=0) <= _MAX_TIED_POLLS or None in {poll[1] for poll in polls}:
        return False
    texts = list(dict.fromkeys(time for time, *_ in polls))
    times = TimeParser(texts, None, "dmy").parse(texts, [0] * len(texts))
    return not any(0 < later - time <= MAX_CLOCK_STEP for time, later in pairwise(times))
