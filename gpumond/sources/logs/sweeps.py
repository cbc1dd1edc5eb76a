"""Gathers rows into sweeps, one reading of each GPU, and gives each its time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gpumond.model.errors import UserError
from gpumond.sources.logs.options import Remarks
from gpumond.sources.logs.table import Row
from gpumond.sources.logs.times import SLACK, Clock

MAX_RUNS = 1000
_MAX_TIED_ROWS = 20_000
_RUN_GAP = 3600  # seconds put between two runs whose times overlap


class Sweep(NamedTuple):
    time: float
    rows: list[Row]
    run: int = 0


def gather(rows: Iterator[Row]) -> Iterator[list[Row]]:
    sweep: list[Row] = []
    seen: set[int] = set()
    last = -1
    for row in rows:
        index = row[3].index
        # The second test keeps the sweeps in step after a lost row.
        if index in seen or (index < last and row[2] != sweep[0][2] and row[2] != sweep[-1][2]):
            yield sweep
            sweep, seen = [], set()
        sweep.append(row)
        seen.add(last := index)
    if sweep:
        yield sweep


def evenly(sweeps: Iterator[list[Row]], interval: float) -> Iterator[Sweep]:
    return (Sweep(count * interval, rows) for count, rows in enumerate(sweeps))


def timed(sweeps: Iterator[list[Row]], clock: Clock, remarks: Remarks) -> Iterator[Sweep]:
    """Sweeps that share a time, since the log rounds it, are spread up to the next."""
    tied: list[Sweep] = []
    step = 1.0
    for sweep in _forward(sweeps, clock, remarks):
        if tied and sweep.time > tied[0].time:
            if len(tied) == 1:
                yield tied[0]
            else:
                gap = sweep.time - tied[0].time
                step = (gap if gap <= SLACK else min(step * len(tied), SLACK)) / len(tied)
                yield from _spread(tied, step)
            tied = []
        tied.append(sweep)
        if len(tied) * len(sweep.rows) > _MAX_TIED_ROWS:
            raise UserError(
                f"line {sweep.rows[0][0]}: the time has stood still since line "
                f"{tied[0].rows[0][0]}; --interval can stand in for it"
            )
    yield from _spread(tied, step)


def _spread(tied: list[Sweep], step: float) -> Iterator[Sweep]:
    return (sweep._replace(time=sweep.time + place * step) for place, sweep in enumerate(tied))


def _forward(sweeps: Iterator[list[Row]], clock: Clock, remarks: Remarks) -> Iterator[Sweep]:
    """Where the time goes back, what follows is another run, and is moved behind the last."""
    last, shift, run, backwards = -math.inf, 0.0, 0, 0
    before = -math.inf
    gpus: set[int] = set()  # those of the first sweep
    for rows in sweeps:
        number, _, stamp = rows[0][:3]
        try:
            time = clock.read(stamp) + shift
        except ValueError:
            remarks.count("time", f"line {number} is left out: {stamp.strip()[:60]!r} is no time")
            continue
        except UserError as error:
            raise UserError(f"line {number}: {error}") from None
        backwards, before = backwards + 1 if time - shift < before else 0, time - shift
        if backwards == 10:
            raise UserError(f"line {number}: the newest rows come first; sort them by time")
        gpus = gpus or {row[3].index for row in rows}
        if time < last - 5 and gpus.isdisjoint(row[3].index for row in rows):
            raise UserError(f"line {number}: the rows are sorted by GPU; sort them by time")
        if time < last - SLACK:
            if (run := run + 1) == MAX_RUNS:
                raise UserError(f"line {number}: the time has gone back {MAX_RUNS} times")
            remarks.count("run", f"line {number}: the time goes back, so another run begins")
            shift, time = shift + last + _RUN_GAP - time, last + _RUN_GAP
            remarks.shift(time - SLACK, shift)
        if time >= last:
            last = time
            yield Sweep(time, rows, run)
        else:
            remarks.count("early", f"line {number} is left out: it is older than the one before")
