"""A file's text in blocks of whole lines, so that readers can work on many rows at once."""

import io
from collections.abc import Iterator
from typing import NamedTuple

from gpumond.history.options import Remarks
from gpumond.model.errors import UserError
from gpumond.model.files import TruncatedError, open_text

MAX_LINE = 2**20
BLOCK_SIZE = 2**16  # characters

Line = tuple[int, str]  # its number, and its text with the line end


class Block(NamedTuple):
    start: int  # the number of its first line
    text: str  # every line ends in \n, except perhaps the file's last

    def lines(self) -> Iterator[Line]:
        return enumerate(io.StringIO(self.text), self.start)


def read_blocks(path: str, remarks: Remarks) -> Iterator[Block]:
    number, text = 1, ""
    for chunk in _chunks(path, remarks):
        text += chunk
        while end := text.find("\n", BLOCK_SIZE, MAX_LINE + BLOCK_SIZE) + 1:
            _check_last_line(number, text[: end - 1])
            yield Block(number, text[:end])
            number, text = number + text.count("\n", 0, end), text[end:]
        _check_last_line(number, text)
    if text:
        yield Block(number, text)


def _check_last_line(start: int, text: str) -> None:
    if len(text) - text.rfind("\n") > MAX_LINE:
        number = start + text.count("\n")
        raise UserError(f"line {number} is longer than the limit of 1 MiB")


def _chunks(path: str, remarks: Remarks) -> Iterator[str]:
    """With \\n for every line end. What comes before damage to the file is kept."""
    newlines, lines = io.IncrementalNewlineDecoder(None, translate=True), 0
    try:
        with open_text(path) as chunks:
            for chunk in map(newlines.decode, chunks):
                lines += chunk.count("\n")
                yield chunk
    except UserError as error:
        if not lines:
            raise
        if isinstance(error, TruncatedError):
            remarks.note(f"the file was cut off after line {lines}, or is still being written")
        else:
            remarks.note(f"what follows line {lines} {error}")
    yield newlines.decode("", final=True)
