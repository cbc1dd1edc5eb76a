"""Picks what nvidia-smi and the kernel say of a failed GPU out of a log of any format."""

import re
from collections import deque
from collections.abc import Iterator

from gpumond.history.lines import Block
from gpumond.history.logs.cells import fault_in
from gpumond.history.logs.records import time_in, time_line
from gpumond.history.logs.table import Message, Table

_MAX_PENDING = 10_000
_MARKS = (
    "Xid", "fallen off the bus", "Unable to determine the device handle", "Reboot the system to",
    "Failed to initialize NVML", "NVIDIA-SMI has failed", "No devices were found",
)  # fmt: skip
_MARK = re.compile("|".join(_MARKS))
_XID = re.compile(r"\bXid \([^)]{1,40}\): (\d{1,3})\b")
_BUS = re.compile(r"([0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2})(?:\.\d|\))")
_INDEX = re.compile(r"(?i)\bGPU ?(\d{1,3})(?:: |\s|$)")


class MessageFilter:
    """Takes the messages out of the text, and hands them on with the tables that it becomes."""

    def __init__(self) -> None:
        self._pending: deque[Message] = deque()
        self._time = ""

    def blocks(self, blocks: Iterator[Block]) -> Iterator[Block]:
        before = ""
        for block in blocks:
            if any(mark in block.text for mark in _MARKS):
                self._time = time_line(before[before.rfind("\n", 0, -1) + 1 :]) or self._time
                yield Block(block.start, "".join(self._filter(*line) for line in block.lines()))
            else:
                yield block
            before = block.text

    def tables(self, tables: Iterator[Table]) -> Iterator[Table]:
        """A table gets the messages up to its last row, and the last table gets the rest."""
        table = next(tables, None)
        while table:
            following, taken = next(tables, None), []
            while self._pending and not (following and self._pending[0].line > table.lines[-1]):
                taken.append(self._pending.popleft())
            yield table._replace(messages=taken) if taken else table
            table = following

    def first(self) -> Message | None:
        return self._pending[0] if self._pending else None

    def _filter(self, number: int, text: str) -> str:
        mark = _MARK.search(text)
        xid = mark and _XID.search(text)
        if not mark or (mark[0] == "Xid" and not xid):
            self._time = time_line(text) or self._time
            return text
        if len(self._pending) == _MAX_PENDING:
            self._pending.pop()  # the first and the latest say how long it lasted
        bus, index = _BUS.search(text), _INDEX.search(text)
        self._pending.append(
            Message(
                number,
                text.strip()[:200],
                time_in(text[: mark.start()][-200:]),
                self._time,
                int(index[1]) if index and not xid else None,
                bus and bus[1],
                None if xid else "lost" if mark[0] == "fallen off the bus" else fault_in(text),
                int(xid[1]) if xid else None,
            )
        )
        return "\n"
