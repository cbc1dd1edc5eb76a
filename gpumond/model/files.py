"""Opens a user's file, whatever its compression and Unicode encoding."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from io import BufferedIOBase, BufferedReader, FileIO
from pathlib import Path
from typing import Any, cast

from webencodings import iter_decode
from xopen import xopen

from gpumond.model.errors import UserError

_CHUNK_BYTES = 2**16
_READ_AHEAD_BYTES = 2**13

# The progress bar, if there is one. It is told how many more of a file's stored bytes were read.
on_read: ContextVar[Callable[[int], object] | None] = ContextVar("on_read", default=None)


@contextmanager
def open_text(path: str) -> Iterator[Iterator[str]]:
    """The text in chunks, with its line ends unchanged. A path of - is standard input.

    It is UTF-8 unless a byte order mark says UTF-16. A failure to open or to read raises a
    UserError, to which the caller adds the file's name.
    """
    with open_bytes(path) as chunks:
        yield iter_decode(chunks, "utf-8")[0]


@contextmanager
def open_bytes(path: str) -> Iterator[Iterator[bytes]]:
    """The unpacked bytes in chunks. It fails as `open_text` does."""
    with ExitStack() as stack:
        with _as_user_error():
            metered = (report := on_read.get()) and path != "-" and Path(path).is_file()
            source = stack.enter_context(_Metered(FileIO(path))) if metered else path
            file = stack.enter_context(cast(BufferedIOBase, xopen(source, "rb", threads=0)))
        yield _reported(file, source, report) if report else _chunks(file)


class _Metered(BufferedReader):
    """Keeps a decompressor from reading far ahead, so that the position tells the progress."""

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(size and min(size, _READ_AHEAD_BYTES))

    def readinto(self, buffer: Any, /) -> int:
        return super().readinto(memoryview(buffer)[:_READ_AHEAD_BYTES])


def _reported(
    file: BufferedIOBase, source: _Metered | str, report: Callable[[int], object]
) -> Iterator[bytes]:
    """A file counts as it is stored, since its unpacked size is not known beforehand."""
    done = 0
    for chunk in _chunks(file):
        position = done + len(chunk) if isinstance(source, str) else max(source.tell(), done)
        report(position - done)
        done = position
        yield chunk


def _chunks(file: BufferedIOBase) -> Iterator[bytes]:
    position = 0
    with _as_user_error():
        try:
            while chunk := file.read1(_CHUNK_BYTES):
                position += len(chunk)
                yield chunk
        except EOFError:
            # A killed job's recording has no gzip trailer, and xopen's gzip reader drops the
            # whole read that meets the end. So that last part is read again, byte by byte.
            with suppress(OSError):  # a pipe cannot seek
                file.seek(position)
                yield from iter(partial(file.read1, 1), b"")
            raise


@contextmanager
def _as_user_error() -> Iterator[None]:
    try:
        yield
    except EOFError:
        raise UserError("cannot be read: it is cut off, or still being written") from None
    except Exception as error:  # the decompressors' errors have no common base class
        raise UserError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None
