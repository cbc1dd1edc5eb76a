"""Opens a user's file, whatever its compression and Unicode encoding."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import BufferedIOBase
from typing import cast

from webencodings import iter_decode
from xopen import xopen

from gpumond.model.errors import UserError

_CHUNK_BYTES = 2**16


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
    with _as_user_error():
        file = cast(BufferedIOBase, xopen(path, "rb", threads=0))
    with file:
        yield _chunks(file)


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
