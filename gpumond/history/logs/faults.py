"""Gives a log's frames its GPUs' faults: messages, XIDs, error cells and rows that stop."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from copy import copy

from gpumond.history.logs.columns import XID
from gpumond.history.logs.rows import ERROR, FAULTS, Rows
from gpumond.history.logs.table import Message
from gpumond.history.logs.times import TimeParser
from gpumond.history.options import MAX_GPUS, Remarks
from gpumond.model.columns import Columns, names_in
from gpumond.model.errors import UserError
from gpumond.model.gpu import Card, Fault, Gpu, Xid
from gpumond.model.readings import UTILIZATION
from gpumond.model.snapshot import Frame
from gpumond.model.xids import explain

# Loggers drop a row or fail a call now and then, so it takes more to give a GPU up.
_BAD_POLLS = 3
_SILENT_SECONDS = 60
_DAY = 86400
_YEAR = 365 * _DAY


class FaultTracker:
    """A fault stands until its GPU gives readings again."""

    def __init__(self, messages: deque[Message], times: TimeParser, remarks: Remarks) -> None:
        self._messages, self._times, self._remarks = messages, times, remarks
        self._last: Frame | None = None
        self._start = math.inf
        self._unplaced: Message | None = None  # it names no GPU that the log has
        # All by the GPU's index.
        self._cards: dict[int, Card] = {}
        self._read_at: dict[int, float] = {}
        self._missed: Counter[int] = Counter()
        self._errors: Counter[int] = Counter()
        self._faults: dict[int, tuple[Fault, float]] = {}
        self._last_xids: dict[int, int] = {}
        self._new_xids: dict[int, list[Xid]] = {}

    def can_skip(self, rows: Rows) -> bool:
        """Whether polls like the last one would pass unchanged."""
        pending = self._messages or self._faults or self._missed or self._errors or self._last_xids
        is_whole = isinstance(rows.values, Columns) or all(rows.values)
        return is_whole and not (pending or any(rows.rejected) or XID in names_in(rows.values))

    def skip_to(self, frame: Frame) -> None:
        self._last, self._read_at = frame, dict.fromkeys(self._read_at, frame.time)

    def forget(self, index: int) -> None:
        """For a GPU that the log no longer covers."""
        for known in self._cards, self._read_at, self._missed, self._errors, self._faults:
            known.pop(index, None)

    def frames(self, frame: Frame, last_line: int) -> Iterator[Frame]:
        """The poll's frame, after those of times at which the log has only messages."""
        self._start, due = min(self._start, frame.time), []
        while self._messages and self._messages[0].line <= last_line:
            time = self._time_of(message := self._messages.popleft())
            if self._last and self._last.time < time < frame.time - 1:
                yield self._without_readings(message, time, self._last)
            else:
                due.append((message, time))
        gpus = {gpu.card.index: self._from_cells(gpu, frame.time) for gpu in frame.gpus}
        self._missed.update(self._cards.keys() - gpus.keys())
        for message, time in due:
            self._take(message, time, frame.time)
        if self._unplaced and len(self._missed) == 1:
            ((index, polls),) = self._missed.items()
            if polls >= _BAD_POLLS and not self._cards[index].pci_bus_id:
                self._apply(self._unplaced, index, frame.time)
                self._unplaced = None
        yield self._completed(frame, gpus)

    def finish(self) -> Iterator[Frame]:
        while self._last and self._messages:
            time, last = self._time_of(message := self._messages.popleft()), self._last
            frame = self._without_readings(message, time, last)
            if frame != last:
                yield frame
        if unplaced := self._unplaced:
            self._remarks.doubt(
                f"Line {unplaced.line} reports a fault of a GPU that the rows do not identify "
                f"({unplaced.text!r}): look in the kernel log, and log pci.bus_id too."
            )

    def _time_of(self, message: Message) -> float:
        """NaN where it has no time that fits the log's."""
        try:
            # A copy, since a parser's state follows the times that it has seen.
            (time,) = copy(self._times).parse([message.time or message.time_above], [message.line])
        except UserError:
            return math.nan
        last = self._last.time if self._last else self._start
        time -= self._remarks.clock_offset(last)
        earliest = last - _YEAR if message.time else last  # `date` may have run long before
        return time if earliest < time < last + _DAY else math.nan

    def _without_readings(self, message: Message, time: float, last: Frame) -> Frame:
        now = time if time > last.time else last.time
        self._take(message, time, now)
        if now > last.time:
            self._missed.update(self._cards.keys())
        gpus = {gpu.card.index: gpu._replace(xids=()) for gpu in last.gpus if now == last.time}
        return self._completed(last._replace(time=now), gpus)

    def _from_cells(self, gpu: Gpu, now: float) -> Gpu:
        index, rejected = gpu.card.index, gpu.rejected
        self._cards[index] = gpu.card
        if XID in gpu.values:  # DCGM repeats the last XID for as long as there is no other
            values = dict(gpu.values)
            if (code := int(values.pop(XID))) and code != self._last_xids.get(index):
                self._new_xids.setdefault(index, []).append(Xid(code, now))
                if now == self._start:
                    self._remarks.note(f"GPU {index}'s XID {code} may be older than the log")
            self._last_xids[index], gpu = code, gpu._replace(values=values)
        errors = [name for name in rejected if name.startswith(ERROR)]
        fault = next((fault for fault in FAULTS if fault in rejected), None)
        # One sensor may fail on a GPU that works.
        if len(errors) > 1 or ERROR + UTILIZATION in errors:
            self._errors[index] += 1
            fault = fault or ("failing" if self._errors[index] >= _BAD_POLLS else None)
        else:
            self._errors.pop(index, None)
        if fault:
            self._faults[index] = fault, self._faults.get(index, (fault, now))[1]
        elif gpu.values:
            self._read_at[index] = now
            self._faults.pop(index, None)
            self._missed.pop(index, None)
        elif index in self._read_at:
            self._missed[index] += 1
        if not rejected:
            return gpu
        return gpu._replace(rejected=tuple(n for n in rejected if n not in (*errors, XID)))

    def _take(self, message: Message, time: float, now: float) -> None:
        if not (message.fault or message.xid):
            said = f"Line {message.line} says that a reading failed ({message.text!r})"
            self._remarks.doubt(f"{said}: look for a fault of the driver.", topic="driver")
        elif time < self._start - _SILENT_SECONDS and self._times.dated:
            said = f"Line {message.line} reports a fault from before the log's first reading"
            self._remarks.doubt(f"{said} ({message.text!r}): it may still stand.", topic="old")
        elif (index := self._index_of(message)) is not None:
            self._apply(message, index, time if self._start <= time < now else now)
        elif message.xid and explain(message.xid).origin == "application":
            self._remarks.count("xid", f"line {message.line} has an XID: {message.text}")
        else:
            self._unplaced = self._unplaced or message

    def _index_of(self, message: Message) -> int | None:
        for index, card in self._cards.items():
            on_bus = card._replace(pci_bus_id=(card.pci_bus_id or "").partition(".")[0])
            if message.bus and on_bus.is_named(message.bus):
                return index
        if message.gpu is not None and message.gpu < MAX_GPUS:
            self._cards.setdefault(message.gpu, Card(message.gpu))
            return message.gpu
        return None

    def _apply(self, message: Message, index: int, time: float) -> None:
        if message.xid:
            self._new_xids.setdefault(index, []).append(Xid(message.xid, time))
        elif message.fault:
            self._faults.setdefault(index, (message.fault, time))

    def _completed(self, frame: Frame, gpus: dict[int, Gpu]) -> Frame:
        for index, polls in self._missed.items():
            silent = frame.time - self._read_at.get(index, -math.inf)
            if polls >= _BAD_POLLS and silent >= _SILENT_SECONDS:
                gpus[index] = Gpu(self._cards[index])
        for index, (fault, since) in self._faults.items():
            gpus[index] = Gpu(self._cards[index], fault=fault, fault_since=since)
        while self._new_xids:
            index, xids = self._new_xids.popitem()
            gpus[index] = gpus.get(index, Gpu(self._cards[index]))._replace(xids=tuple(xids))
        self._last = frame._replace(gpus=tuple(gpus.values()))
        return self._last
