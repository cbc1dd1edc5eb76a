"""Standard output and standard error, either of which may be full or closed."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TextIO

from gpumond.host import journald
from gpumond.model.errors import UserError
from gpumond.model.text import printable


class ReaderGone(UserError):
    """The pipe's reader has closed it, as `head` does."""


class _Guarded:
    """Raises UserError, so that no failure to print is taken for another or swallowed."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        if not self._stream:
            raise UserError("cannot write to standard output: it is closed")
        with self._failures(self._stream):
            return self._stream.write(text)

    def flush(self) -> None:
        if self._stream:
            with self._failures(self._stream):
                self._stream.flush()

    def isatty(self) -> bool:
        return bool(self._stream and self._stream.isatty())

    @contextmanager
    def _failures(self, stream: TextIO) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._stream = None
            _abandon(stream)
            kind = ReaderGone if isinstance(error, BrokenPipeError) else UserError
            raise kind(f"cannot write to standard output: {error.strerror}") from None


@contextmanager
def guarded_stdout() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with redirect_stdout(_Guarded(sys.stdout)) as guarded:
        try:
            yield
        finally:
            guarded.flush()


def complain(problem: str) -> None:
    if sys.stderr:
        line = f"{journald.prefix(journald.ERROR)}gpumond: {printable(problem)}"
        try:
            print(line, file=sys.stderr, flush=True)
        except OSError:
            _abandon(sys.stderr)


def _abandon(stream: TextIO) -> None:
    """Or Python would flush it again at exit, and replace our exit code with 120."""
    with suppress(OSError):
        stream.close()
