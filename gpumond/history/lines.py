"""A file's text in blocks of whole lines, so that readers can work on many rows at once."""

import io
from collections.abc import Iterator
from typing import NamedTuple

from gpumond.history.options import Remarks
from gpumond.model.errors import UserError
from gpumond.model.files import open_text

MAX_LINE = 2**20
BLOCK_SIZE = 2**16  # characters

Line = tuple[int, str]  # its number, and its text with the line end


class Block(NamedTuple):
    start: int  # the number of its first line
    text: str  # every line ends in \n, except perhaps the file's last

    def lines(self) -> Iterator[Line]:
        return enumerate(io.StringIO(self.text), self.start)


def read_blocks(path: str, remarks: Remarks) -> Iterator[Block]:
    """What comes before damage to the file is kept, with a note."""
    number, text = 1, ""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    with open_text(path) as chunks:
        while True:
            try:
                text += newlines.decode(next(chunks))
            except StopIteration:
                break
            except UserError as error:
                if not (last := number + text.count("\n") - 1):
                    raise
                remarks.note(f"what follows line {last} {error}")
                break
            # Only the line that crosses the end of a block can be too long.
            start, end = text.rfind("\n", 0, BLOCK_SIZE) + 1, text.find("\n", BLOCK_SIZE) + 1
            if (end or len(text)) - start > MAX_LINE:
                line = number + text.count("\n", 0, start)
                raise UserError(f"line {line} is longer than the limit of 1 MiB")
            while end:
                yield Block(number, text[:end])
                number, text = number + text.count("\n", 0, end), text[end:]
                end = text.find("\n", BLOCK_SIZE) + 1
    if text := text + newlines.decode("", final=True):
        yield Block(number, text)
