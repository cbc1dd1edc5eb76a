"""The lines of a file, whatever its compression, encoding and line ends."""

import codecs
import importlib
import io
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from gpumond.history.options import Remarks
from gpumond.model.errors import UserError

MAX_LINE = 2**20

Line = tuple[int, str]  # its number, and its text with the line end

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}
_FOREIGN = {
    b"PK\x03\x04": "this is a zip archive or a workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "this is a workbook; save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "this is compressed with zstd; try zstdcat FILE | gpumond analyze -",
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_lines(path: str, remarks: Remarks) -> Iterator[Line]:
    """A path of - is standard input."""
    number = 0
    damage: list[type[Exception]] = [OSError, zlib.error, UnicodeError]
    with ExitStack() as stack:
        try:
            file = stack.enter_context(_open(path))
            for magic, name in _COMPRESSIONS.items():
                if file.peek(8).startswith(magic):
                    module = importlib.import_module(name)
                    damage.append(getattr(module, "LZMAError", OSError))
                    file = stack.enter_context(module.open(file))
            text = io.TextIOWrapper(file, _encoding(file.peek(8)[:8]), errors="replace")
            for number, line in enumerate(iter(partial(text.readline, MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise UserError(f"line {number} is longer than the limit of 1 MiB")
                yield number, line
        except EOFError:
            remarks.note(f"the file was cut off after line {number}, or is still being written")
        except tuple(damage) as error:
            reason = getattr(error, "strerror", None) or error
            if not number:
                raise UserError(f"cannot be read: {reason}") from None
            remarks.note(f"nothing after line {number} can be read: {reason}")


def _open(path: str) -> io.BufferedReader:
    if "\0" in path:
        raise UserError("not a path")
    return io.BufferedReader(io.FileIO(0, closefd=False) if path == "-" else io.FileIO(path))


def _encoding(start: bytes) -> str:
    for magic, problem in _FOREIGN.items():
        if start.startswith(magic):
            raise UserError(problem)
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if all(start[::2]) and not any(start[1::2]):
        return "utf-16-le"
    if all(start[1::2]) and not any(start[::2]):
        return "utf-16-be"
    return "utf-8-sig"  # of the 8-bit encodings, the cells that matter are ASCII
