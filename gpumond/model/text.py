"""Numbers and other people's text, as people read them."""

from collections.abc import Iterable, Sized
from datetime import datetime
from itertools import groupby

_LONGEST_RANGES = 32


def printable(text: str) -> str:
    """Spells out control characters, so that a name cannot steer a terminal or forge a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def ranges(numbers: Iterable[int]) -> str:
    """0-3, 5, 6"""
    parts: list[str] = []
    for _, pairs in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    return ", ".join(parts)


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """ranks 0-3, 7; short even for a thousand scattered ones"""
    distinct = set(numbers)
    text = ranges(distinct)
    if len(text) > _LONGEST_RANGES:
        text = f"{text[:_LONGEST_RANGES].rpartition(',')[0]}, ... ({len(distinct)} in all)"
    return f"{noun}{'s' * (len(distinct) > 1)} {text}"


def abridged(names: Iterable[str], most: int = 8) -> str:
    """n1, n2 and 5 more, with each name once"""
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - most
    return ", ".join(distinct[:most]) + (f" and {more} more" if more > 0 else "")


def gpu_names(indexes: Iterable[int]) -> str:
    """GPU 7, or GPUs 0-6"""
    distinct = set(indexes)
    return f"GPU{'s' if len(distinct) != 1 else ''} {ranges(distinct)}"


def span(seconds: float) -> str:
    for unit, length in ("days", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f}".removesuffix(".0") + f" {unit}"
    return f"{seconds:.0f} s"


def moment(seconds: float) -> str:
    """In local time, with the zone."""
    return f"{datetime.fromtimestamp(seconds).astimezone():%Y-%m-%d %H:%M %Z}"


def size(count: float) -> str:
    for unit, length in ("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if count >= length:
            return f"{count / length:.1f} {unit}"
    return f"{count:.0f} B"


def energy(joules: float) -> str:
    return f"{joules / 3.6e6:.2f} kWh" if joules >= 3.6e6 else f"{joules / 3600:.1f} Wh"


def agree(subjects: Sized, verb: str) -> str:
    return f"{verb}s" if len(subjects) == 1 else verb
