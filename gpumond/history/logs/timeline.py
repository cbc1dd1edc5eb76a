"""Gives each poll a time that runs forward, and tells appended runs apart."""

import math
from collections.abc import Sequence
from operator import sub

from gpumond.history.logs.rows import Rows
from gpumond.history.logs.times import MAX_CLOCK_STEP, TimeParser
from gpumond.history.options import Remarks
from gpumond.model.errors import UserError
from gpumond.model.gpu import Values
from gpumond.model.readings import POWER

CLASH = (
    "a GPU keeps having two readings for one time, as if of two nodes, and nothing tells them "
    "apart; log the host's name too, so that --node can choose, or a file for each node"
)
_MAX_SHIFTS = 1000
_MAX_TIED_ROWS = 20_000
_MAX_GAP = 300  # seconds; after a longer one, another run begins
_HOUR = 3600
# So many times in a row with two sets of readings show two nodes: where the times are too fine for
# rounding to explain it, and where it may but the power is far apart.
_MAX_CLASHES, _MAX_ROUNDED_CLASHES = 5, 60


class Timeline:
    """Appends to `times` and `runs` for each poll. A poll that is left out gets the time NaN."""

    def __init__(self, parser: TimeParser, interval: float | None, remarks: Remarks) -> None:
        self.times: list[float] = []
        self.runs: list[int] = []
        self.pending = 0  # how many of the last times may still change
        self._parser, self._interval, self._remarks = parser, interval, remarks
        self._polls = self._run = self._shifts = self._backwards = 0
        self._last = self._last_logged = -math.inf
        self._step, self._tied_step, self._shift = math.inf, 1.0, 0.0
        self._first_gpus: set[int] = set()
        self._tied: dict[int, Values] = {}  # the first readings at the last time, by GPU
        self._differ = self._far_apart = False  # whether later ones at that time do
        self._clashes = self._rounded_clashes = 0

    def add(self, rows: Rows, bounds: Sequence[int]) -> None:
        """Poll n is the rows from bounds[n] up to bounds[n + 1]."""
        starts = bounds[:-1]
        if self._interval:
            self.times += [(self._polls + n) * self._interval for n in range(len(starts))]
            self.runs += [0] * len(starts)
            self._polls += len(starts)
            return
        self._first_gpus = self._first_gpus or _gpus(rows, 0, bounds[1])
        lines = [rows.lines[start] for start in starts]
        parsed = self._parser.parse([rows.times[start] for start in starts], lines)
        steps = list(map(sub, parsed[1:], parsed))
        regular = steps and sum(steps) > 0 and min(steps) > 0 and max(steps) <= _MAX_GAP  # no NaN
        for poll, logged in enumerate(parsed):
            if poll and regular and self.pending == 1 and self.times[-1] == self._last:
                self.times += [time + self._shift for time in parsed[poll:]]  # the fast path
                self.runs += [self._run] * (len(parsed) - poll)
                self._last, self._step, self._backwards = self.times[-1], steps[-1], 0
                self._tied = _values(rows, bounds[-2], bounds[-1])
                break
            time = logged + self._shift
            if 0.0 <= time - self._last <= _MAX_GAP:
                self._backwards = 0
            else:
                time = self._after_jump(logged, rows, bounds[poll], bounds[poll + 1])
            if time == self._last:
                self._compare(_values(rows, bounds[poll], bounds[poll + 1]), lines[poll])
            elif time > self._last:
                self._check_clashes(time - self._last, lines[poll])
                self._tied = _values(rows, bounds[poll], bounds[poll + 1])
                if self.pending > 1:
                    self.spread_ties(time - self._last)
                self._step, self._last, self.pending = time - self._last, time, 0
            self.pending += 1
            self.times.append(time)
            self.runs.append(self._run)
        if self.pending * bounds[1] > _MAX_TIED_ROWS:
            if self.times[-1] == self._last:
                problem = "the time has long stood still; --interval can stand in for it"
                raise UserError(f"line {lines[-1]}: {problem}")
            self.pending = 0  # polls that are left out must not pile up in memory

    def spread_ties(self, gap: float = math.inf) -> None:
        """Polls that share a time, since the log rounds it, are spread up to the next time."""
        pending = range(len(self.times) - self.pending, len(self.times))
        tied = [poll for poll in pending if self.times[poll] == self._last]
        if len(tied) > 1:
            if gap > MAX_CLOCK_STEP:
                gap = min(self._tied_step * len(tied), MAX_CLOCK_STEP)
            self._tied_step = gap / len(tied)
            for count, poll in enumerate(tied):
                self.times[poll] += count * self._tied_step
        self.pending = 0

    def _compare(self, values: dict[int, Values], line: int) -> None:
        for gpu, later in values.items():
            if (first := self._tied.setdefault(gpu, later)) != later:
                low, high = sorted([first.get(POWER, 0), later.get(POWER, 0)])
                self._differ, self._far_apart = True, self._far_apart or 0 < low < high / 2
        if self._differ:
            self._remarks.count(
                "tie",
                f"line {line} has other readings for a GPU and time that came before; they are "
                "taken as a later poll whose time was rounded, and not as another node's",
            )

    def _check_clashes(self, step: float, line: int) -> None:
        rounded = step < 1.5 or self._last % 60 == step % 60 == 0
        self._clashes = self._clashes + 1 if self._differ and not rounded else 0
        self._rounded_clashes = self._rounded_clashes + 1 if self._far_apart else 0
        self._differ = self._far_apart = False
        if self._clashes >= _MAX_CLASHES or self._rounded_clashes >= _MAX_ROUNDED_CLASHES:
            raise UserError(f"line {line}: {CLASH}. If it is one node's, give --interval")

    def _after_jump(self, logged: float, rows: Rows, start: int, end: int) -> float:
        """The time of a poll that does not simply follow the one before."""
        time, line = logged + self._shift, f"line {rows.lines[start]}"
        if math.isnan(time):
            text = rows.times[start].strip()[:60]
            self._remarks.count("time", f"{line} is left out: {text!r} is no time")
            return time
        if time > self._last:
            self._run += time - self._last > 10 * self._step
            return time
        self._backwards = self._backwards + 1 if logged < self._last_logged else 1
        self._last_logged = logged
        if self._backwards == 10:
            raise UserError(f"{line}: the newest rows come first; sort them by time")
        if time < self._last - 5 and self._first_gpus.isdisjoint(_gpus(rows, start, end)):
            raise UserError(f"{line}: the rows are sorted by GPU; sort them by time")
        if time >= self._last - MAX_CLOCK_STEP:
            self._remarks.count("early", f"{line} is left out: it is older than the one before")
            return math.nan
        self._run, self._shifts = self._run + 1, self._shifts + 1
        if self._shifts == _MAX_SHIFTS:
            raise UserError(f"{line}: the time has gone back {_MAX_SHIFTS} times")
        self._remarks.count("run", f"{line}: the time goes back, so another run begins")
        # By whole hours, so that the detector's buckets fall as they would for this run alone.
        self._shift += (math.ceil((self._last - time) / _HOUR) + 1) * _HOUR
        self._remarks.shift(logged + self._shift - MAX_CLOCK_STEP, self._shift)
        return logged + self._shift


def _values(rows: Rows, start: int, end: int) -> dict[int, Values]:
    return {rows.identities[row].card.index: rows.values[row] for row in range(start, end)}


def _gpus(rows: Rows, start: int, end: int) -> set[int]:
    return {identity.card.index for identity in rows.identities[start:end]}
