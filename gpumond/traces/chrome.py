"""Streams the events of a Chrome trace, as PyTorch's profiler writes it."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, cast

from gpumond.model.errors import UserError
from gpumond.model.files import open_text
from gpumond.wording.text import size

MAX_TRACE = 2 * 2**30  # uncompressed
MAX_VALUE = 16 * 2**20  # one event, or one other top-level value
CHUNKS_PER_FILL = 16  # a value is parsed again after each fill, so fills must be large
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(strict=False)  # PyTorch does not escape control characters in names


def read_trace(path: str) -> Iterator[tuple[str, Any]]:
    """Each event as ("traceEvents", event), and the other items of the file as (key, value)."""
    try:
        with open_text(path) as chunks:
            _check_size(Path(path).stat().st_size if Path(path).is_file() else 0)
            yield from _Scanner(chunks).items()
    except (UserError, ValueError) as error:
        raise UserError(f"{path}: {error}") from None


def _check_size(length: int) -> None:
    if length > MAX_TRACE:
        raise ValueError(f"a trace may hold {size(MAX_TRACE)} at most; profile fewer steps")


class _Scanner:
    """Walks the two outer levels of the JSON, and leaves each value within to the json module."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks = chunks
        self._buffer, self._at = "", 0
        self._read = 0

    def items(self) -> Iterator[tuple[str, Any]]:
        if self._peek() == "[":
            yield from self._events()
        elif self._peek() == "{":
            for _ in self._members("{}"):
                key = self._value()
                self._take(":")
                if key == "traceEvents":
                    yield from self._events()
                else:
                    yield str(key), self._value()
        else:
            raise ValueError("not a PyTorch profiler trace; save one with export_chrome_trace()")
        if self._peek():
            raise self._broken("more follows the trace, so this is some other kind of file")

    def _events(self) -> Iterator[tuple[str, Any]]:
        for _ in self._members("[]"):
            yield "traceEvents", self._value()

    def _members(self, brackets: str) -> Iterator[None]:
        self._take(brackets[0])
        while self._peek() != brackets[1]:
            yield
            if self._peek() != brackets[1]:
                self._take(",")
        self._at += 1

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except RecursionError:
                raise self._broken("nested too deeply") from None
            except ValueError:
                if len(self._buffer) - self._at > MAX_VALUE or not self._fill():
                    problem = f"a value is not JSON, is cut off or is over {size(MAX_VALUE)}"
                    raise self._broken(problem) from None
            else:
                # A number near the end of the buffer may go on in the next chunk.
                if len(self._buffer) - end > 2 or not self._fill():
                    self._at = end
                    return value

    def _take(self, mark: str) -> None:
        if (found := self._peek()) != mark:
            raise self._broken(f"expected '{mark}'" if found else "the trace is cut off")
        self._at += 1

    def _peek(self) -> str:
        while True:
            self._at = cast(re.Match[str], _SPACE.match(self._buffer, self._at)).end()
            if self._at < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def _fill(self) -> bool:
        if not (chunk := "".join(islice(self._chunks, CHUNKS_PER_FILL))):
            return False
        self._read += len(chunk)
        _check_size(self._read)
        self._buffer, self._at = self._buffer[self._at :] + chunk, 0
        return True

    def _broken(self, problem: str) -> ValueError:
        return ValueError(f"at character {self._read - len(self._buffer) + self._at}: {problem}")
