"""A progress bar on standard error, fed by the files that are being read."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISREG

from gpumond.model.files import on_read
from gpumond.model.text import size, span
from gpumond.traces.flight.load import is_a

DELAY_SECONDS = 1.5  # shorter work needs no sign of life
REDRAW_SECONDS = 0.1
_CELLS = 30


@contextmanager
def progress(paths: Sequence[str], label: str = "Reading") -> Iterator[None]:
    """Only on a terminal. Print nothing inside: the bar is erased at the end."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    sized = all(path != "-" and is_a(path, S_ISREG) for path in paths)
    bar = _Bar(label, sum(Path(path).stat().st_size for path in paths) if sized else 0)
    token = on_read.set(bar.advance)
    try:
        yield
    finally:
        on_read.reset(token)
        bar.erase()


class _Bar:
    def __init__(self, label: str, total: int) -> None:
        """The total is 0 where it is not known, as with a pipe."""
        self._label, self._total, self._done = label, total, 0
        self._start = time.monotonic()
        self._due = self._start + DELAY_SECONDS
        self._width = 0

    def advance(self, count: int) -> None:
        self._done += count
        if (now := time.monotonic()) >= self._due:
            self._due = now + REDRAW_SECONDS
            self._draw(f"{self._label} {self._state(now - self._start)}")

    def erase(self) -> None:
        if self._width:
            self._draw("", end="\r")

    def _state(self, elapsed: float) -> str:
        if not (self._total and self._done):
            return f"{size(self._done)} in {span(elapsed)}"
        share = min(self._done / self._total, 1)
        cells = ("#" * round(share * _CELLS)).ljust(_CELLS, "-")
        return f"{share:4.0%} [{cells}] {span(elapsed / share - elapsed)} left"

    def _draw(self, text: str, end: str = "") -> None:
        with suppress(OSError):  # a terminal that is gone must not cost the result
            descriptor = sys.stderr.fileno()
            room = (os.get_terminal_size(descriptor).columns or 80) - 1  # a wrapped line would stay
            line = text.ljust(self._width)[:room]
            self._width = len(line)
            os.write(descriptor, f"\r{line}{end}".encode())
