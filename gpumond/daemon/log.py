"""The log: JSON, or readable on a terminal. A log that is full or closed stops nothing."""

import contextlib
import os
import queue
import sys
import threading
from typing import Any

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor

from gpumond.host import journald
from gpumond.model.text import printable

BACKLOG_LINES = 1000  # past that, lines are dropped


class Writer:
    def __init__(self) -> None:
        self._lines: queue.Queue[str | None] = queue.Queue(BACKLOG_LINES)
        self._thread = threading.Thread(target=self._drain, name="log", daemon=True)
        self._thread.start()

    def info(self, line: str) -> None:
        self._put(journald.prefix(journald.INFO) + line)

    def warning(self, line: str) -> None:
        self._put(journald.prefix(journald.WARNING) + line)

    def error(self, line: str) -> None:
        self._put(journald.prefix(journald.ERROR) + line)

    def close(self) -> None:
        self._put(None)
        self._thread.join(timeout=0.3)

    def _put(self, line: str | None) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(line)

    def _drain(self) -> None:
        while (line := self._lines.get()) is not None:
            with contextlib.suppress(OSError):
                os.write(2, f"{line}\n".encode(errors="backslashreplace"))


def logger(writer: Writer) -> FilteringBoundLogger:
    rendering: list[Processor] = [structlog.processors.JSONRenderer()]
    if sys.stderr and sys.stderr.isatty():
        rendering = [_as_text, structlog.dev.ConsoleRenderer(sort_keys=False)]
    # For the whole process, since the HTTP server logs too.
    structlog.configure(
        logger_factory=lambda *_: writer,
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,
            *rendering,
        ],
    )
    log: FilteringBoundLogger = structlog.get_logger().bind()
    return log


def _as_text(_logger: Any, _method: str, event: EventDict) -> EventDict:
    return {
        name: printable(value) if isinstance(value, str) and name != "exception" else value
        for name, value in event.items()
        if value is not None
    }
