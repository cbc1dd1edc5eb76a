"""Gathers rows into sweeps, one reading of each GPU, and gives each its time."""

import math
from collections.abc import Iterator

from gpumond.history.logs.table import Row
from gpumond.history.logs.times import SLACK, Clock
from gpumond.history.options import Remarks
from gpumond.model.errors import UserError

MAX_SHIFTS = 1000
_MAX_TIED_ROWS = 20_000
_HOLE = 300  # seconds
_HOUR = 3600

Sweep = tuple[float, list[Row], int]  # the time, the rows, and the number of their run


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
    return ((count * interval, rows, 0) for count, rows in enumerate(sweeps))


def timed(sweeps: Iterator[list[Row]], clock: Clock, remarks: Remarks) -> Iterator[Sweep]:
    """Sweeps that share a time, since the log rounds it, are spread up to the next."""
    tied: list[Sweep] = []
    last, step = math.inf, 1.0
    for sweep in _forward(sweeps, clock, remarks):
        time, rows, _ = sweep
        if time > last and len(tied) == 1:
            yield tied.pop()
        elif time > last:
            step = (time - last if time - last <= SLACK else min(step * len(tied), SLACK)) / len(
                tied
            )
            yield from _spread(tied, step)
            tied = []
        elif len(tied) * len(rows) > _MAX_TIED_ROWS:
            raise UserError(
                f"line {rows[0][0]}: the time has long stood still; --interval can stand in for it"
            )
        tied.append(sweep)
        last = time
    yield from _spread(tied, step)


def _spread(tied: list[Sweep], step: float) -> Iterator[Sweep]:
    return ((time + place * step, rows, run) for place, (time, rows, run) in enumerate(tied))


def _forward(sweeps: Iterator[list[Row]], clock: Clock, remarks: Remarks) -> Iterator[Sweep]:
    """After a hole, another run begins. So it does where the time goes back, and is moved on."""
    last = before = -math.inf
    step, shift = math.inf, 0.0
    run = shifts = backwards = 0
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
            run, shifts = run + 1, shifts + 1
            if shifts == MAX_SHIFTS:
                raise UserError(f"line {number}: the time has gone back {MAX_SHIFTS} times")
            remarks.count("run", f"line {number}: the time goes back, so another run begins")
            # By whole hours, so that the detector's buckets fall as they would for this run alone.
            more = (math.ceil((last - time) / _HOUR) + 1) * _HOUR
            shift, time = shift + more, time + more
            remarks.shift(time - SLACK, shift)
        elif time - last > max(_HOLE, 10 * step):
            run += 1
        if time >= last:
            last, step = time, time - last or step
            yield time, rows, run
        else:
            remarks.count("early", f"line {number} is left out: it is older than the one before")
