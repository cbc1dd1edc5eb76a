"""Slurm's host lists, such as gpu[001-003,007],login. Device files are written the same way."""

import re
from collections.abc import Iterator
from itertools import product
from math import prod

MAX_NAMES = 2**18

_ITEM = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def expand(text: str) -> Iterator[str]:
    """Stops at an item that is malformed, or that would take the list past MAX_NAMES."""
    room = MAX_NAMES
    for item in _ITEM.findall(text):
        parts = re.split(r"[\[\]]", item)
        ranges = [_ranges(part) for part in parts[1::2]]
        room -= (count := prod(sum(len(span) for span, _ in spans) for spans in ranges))
        if room < 0 or not count:
            return
        digits = [[f"{n:0{width}}" for span, width in spans for n in span] for spans in ranges]
        for choice in product(*digits):
            parts[1::2] = choice
            yield "".join(parts)


def numbers(text: str) -> list[int]:
    """0-2,5 as [0, 1, 2, 5]"""
    return [int(number) for number in expand(f"[{text}]") if number.isdecimal()]


def _ranges(text: str) -> list[tuple[range, int]]:
    """Each range, and the width that its numbers are padded to."""
    spans = []
    for part in text.split(","):
        if not (match := _RANGE.fullmatch(part)):
            return []
        spans.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return spans
