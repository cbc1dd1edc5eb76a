"""An nvidia-smi log, or a script's, as frames."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from operator import itemgetter

from gpumond.history.lines import Line
from gpumond.history.logs import holdings, order, sweeps
from gpumond.history.logs.cards import UNNUMBERED
from gpumond.history.logs.cells import LOST, clean, is_absent
from gpumond.history.logs.table import Row, Table
from gpumond.history.logs.times import Clock
from gpumond.history.options import MAX_GPUS, LogOptions, Remarks
from gpumond.model.errors import UserError
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation
from gpumond.model.snapshot import Frame, Origin

_MISSED_SWEEPS = 20  # after which a GPU has left its job
# Calling a NamedTuple takes twice as long as this, which is a tenth of the time for a row.
_new, _UNKNOWN = tuple.__new__, Gpu(Card(0))[3:]


def read_table(
    lines: Iterator[Line], options: LogOptions, remarks: Remarks
) -> tuple[Origin, Iterator[Frame]]:
    table = Table(lines, options, remarks)
    rows, node = table.rows(), options.node
    if own := _first(table, "node"):
        node = node or own
        rows = _of_node(rows, node, chosen=bool(options.node))
    interval = options.interval or _default_interval(table, remarks)
    if (first := next(rows, None)) is None:
        raise UserError("; ".join(["no row can be read", *remarks.notes()[:1]]))
    rows = chain([first], rows)
    if first[3].index == UNNUMBERED:
        count = options.gpus or _count(table)
        rows = order.numbered(rows, count, lambda: _lenient(_clock(table, options)), remarks)
    if interval:
        timed, dated = sweeps.evenly(sweeps.gather(rows), interval), False
    else:
        clock = _clock(table, options)
        timed, dated = sweeps.timed(sweeps.gather(rows), clock, remarks), clock.dated
        for note in clock.notes:
            remarks.note(note)
    named = table.layout.place("job") is not None
    return Origin(node, dated=dated), _frames(timed, options, named)


def _default_interval(table: Table, remarks: Remarks) -> float | None:
    header = table.layout.header
    if table.layout.place("time") is not None:
        return None
    if not header.dmon:
        raise UserError(
            f"{f'line {header.number}: the header' if header.number else '--columns'} has no "
            "column timestamp; say how often the GPUs were read, as in --interval 1s"
        )
    remarks.note("the log has no times; dmon's default of 1 s is assumed (--interval sets it)")
    return 1


def _count(table: Table) -> int | None:
    text = _first(table, "count") or ""
    return int(text) if text in map(str, range(1, MAX_GPUS + 1)) else None


def _first(table: Table, meaning: str) -> str | None:
    place = table.layout.place(meaning)
    return None if place is None else _label(table.layout.sample[0][place])


def _clock(table: Table, options: LogOptions) -> Clock:
    _, column = table.layout.shared.get("time", (None, None))
    unit = column.scale if column and column.unit else None
    return Clock(table.first_times(), unit, options.date_order)


def _lenient(clock: Clock) -> order.Times:
    def read(text: str) -> float:
        try:
            return clock.read(text)
        except (ValueError, UserError):
            return math.nan

    return read


def _of_node(rows: Iterator[Row], node: str, chosen: bool) -> Iterator[Row]:
    other, found = None, False
    for row in rows:
        if (other := _label(row[6][0]) or node) == node:
            found = True
            yield row
        elif not chosen:
            raise UserError(
                f"line {row[0]} is of node {other[:60]}, and those before of {node[:60]}; "
                "choose one with --node"
            )
    if not found:
        raise UserError(f"no row is of node {node}; the last is of {other}")


def _frames(timed: Iterator[sweeps.Sweep], options: LogOptions, named: bool) -> Iterator[Frame]:
    identify = itemgetter(3, 6)
    held: dict[int, tuple[Card, str | None]] = {}
    allocation, phase = Allocation(), None
    last: object = None
    last_run = same = 0
    for time, rows, run in timed:
        shape = list(map(identify, rows))
        same = same + 1 if shape == last and run == last_run else 0
        if same in (0, _MISSED_SWEEPS):
            if same or run != last_run:
                held = {}
            held |= {
                card.index: (card, _label(job) if named else "") for card, (_, job, _) in shape
            }
            allocation = holdings.allocation(dict(held.values()), options.groups, run)
            last, last_run, phase = shape, run, _label(rows[0][6][2])
        gpus = [
            _marked(row, time) if row[5] else _new(Gpu, (row[3], row[4], time) + _UNKNOWN)  # noqa: RUF005
            for row in rows
        ]
        yield _new(Frame, (time, tuple(gpus), allocation, phase))


def _marked(row: Row, time: float) -> Gpu:
    if LOST in row[5]:
        return Gpu(row[3], fault="lost", fault_since=time)
    return Gpu(row[3], row[4], time, row[5])


@lru_cache(64)
def _label(text: str) -> str | None:
    return None if is_absent(text) else clean(text)[:100]
