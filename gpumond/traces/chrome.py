"""Streams the JSON of a Chrome trace, and steps over what is broken in it."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, cast

from gpumond.model.text import size

Json = dict[str, Any]

MAX_TRACE = 2 * 2**30  # uncompressed
MAX_VALUE = 16 * 2**20  # one event, or one other top-level value
CHUNKS_PER_FILL = 16  # a value is parsed again after each fill, so fills must be large
BROKEN = object()  # in place of a value that is not JSON
CUT_OFF = "cut off", None  # the last item of a file that ends too soon
_TOKEN = 16  # an error this near the buffer's end may be a literal that the next chunk completes
_SPACE = re.compile(r"\s*")
_SEPARATORS = re.compile(r"[\s,]*")
_AFTER_EVENT = re.compile(r'(?<=\})(?=\s*,\s*\{\s*"|\s*,?\s*\]\s*(,\s*"\w+"\s*:|\}\s*\Z|\Z))')
_NEXT_KEY = re.compile(r'(?="(traceEvents|distributedInfo|baseTimeNanoseconds)"\s*:)|\}\s*\Z')
_DECODER = json.JSONDecoder(strict=False)  # PyTorch does not escape control characters in names


def read_items(chunks: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """Each event as ("traceEvents", event), and the other items of the file as (key, value)."""
    try:
        yield from _Scanner(chunks).items()
    except EOFError:
        yield CUT_OFF


def check_size(length: int) -> None:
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
        else:
            for _ in self._members("{}"):
                if (key := self._value(_NEXT_KEY)) is BROKEN:
                    continue
                self._take(":")
                if key == "traceEvents":
                    yield from self._events()
                else:
                    yield str(key), self._value(_NEXT_KEY)
        if self._peek():
            raise self._broken("more follows the trace, so this is some other kind of file")

    def _events(self) -> Iterator[tuple[str, Any]]:
        for _ in self._members("[]"):
            yield "traceEvents", self._value(_AFTER_EVENT)

    def _members(self, brackets: str) -> Iterator[None]:
        self._take(brackets[0])
        while (mark := self._peek(_SEPARATORS)) != brackets[1]:
            if not mark:
                raise EOFError
            yield
        self._at += 1

    def _value(self, resume: re.Pattern[str]) -> Any:
        """After a broken value, reading goes on where `resume` matches."""
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except RecursionError:
                raise self._broken("nested too deeply") from None
            except ValueError as error:
                at = max(getattr(error, "pos", 0), self._at + 1)
                unfinished = "Unterminated" in str(error) or len(self._buffer) - at < _TOKEN
                found = resume.search(self._buffer, at)
                if len(self._buffer) - self._at > MAX_VALUE and (unfinished or not found):
                    problem = f"a value is not JSON or is over {size(MAX_VALUE)}"
                    raise self._broken(problem) from None
                if (unfinished or not found or found.end() == len(self._buffer)) and self._fill():
                    continue
                if not found:
                    raise EOFError from None
                # Each error counts the lines before it, so what has been read is dropped.
                self._buffer, self._at = self._buffer[found.start() :], 0
                return BROKEN
            # A number near the end of the buffer may go on in the next chunk.
            if len(self._buffer) - end > 2 or not self._fill():
                self._at = end
                return value

    def _take(self, mark: str) -> None:
        if not (found := self._peek()):
            raise EOFError
        if found != mark:
            raise self._broken(f"expected '{mark}'")
        self._at += 1

    def _peek(self, skipped: re.Pattern[str] = _SPACE) -> str:
        while True:
            self._at = cast(re.Match[str], skipped.match(self._buffer, self._at)).end()
            if self._at < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def _fill(self) -> bool:
        if not (chunk := "".join(islice(self._chunks, CHUNKS_PER_FILL))):
            return False
        self._read += len(chunk)
        check_size(self._read)
        self._buffer, self._at = self._buffer[self._at :] + chunk, 0
        return True

    def _broken(self, problem: str) -> ValueError:
        return ValueError(f"at character {self._read - len(self._buffer) + self._at}: {problem}")
