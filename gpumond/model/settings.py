"""How a package declares its settings. Each becomes a flag, a variable and a TOML key."""

import dataclasses
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from gpumond.model.errors import UserError

T = TypeVar("T")

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = re.compile(r"([0-9]{1,12}(?:\.[0-9]{0,12})?|\.[0-9]{1,12})(ms|s|m|h|d)")


def setting(default: str, parse: Callable[[str], T], help: str, name: str | None = None) -> T:
    """A field of a frozen dataclass. `parse` raises ValueError saying what it expected."""
    metadata = {"default": default, "parse": parse, "help": help, "name": name}
    return dataclasses.field(default=parse(default), metadata=metadata)


def parsed(parse: Callable[[str], T], text: str, place: str) -> T:
    """`place` is the flag, variable or key that a refusal names."""
    try:
        return parse(text)
    except ValueError as error:
        raise UserError(f"{place}: {error}, not {text[:80]!r}") from None


def seconds(text: str) -> float:
    """Reads 500ms, 2s or 1m30s; a bare number is in seconds."""
    text = text.strip()
    if text[-1:].isdigit() and _PART.fullmatch(text + "s"):
        return float(text)
    if not text or _PART.sub("", text):
        raise ValueError("expected a duration such as 500ms, 2s or 1m")
    return math.fsum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text))


def duration(least: str = "0s", most: str = "1d") -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not seconds(least) <= (value := seconds(text)) <= seconds(most):
            raise ValueError(f"expected a duration from {least} to {most}")
        return value

    return parse


def number(least: float, most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            raise ValueError(f"expected a number from {least:g} to {most:g}")
        return value

    return parse


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (value := number(least, most)(text)).is_integer():
            raise ValueError("expected a whole number")
        return int(value)

    return parse


def one_of(*words: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in words:
            raise ValueError(f"expected one of {', '.join(filter(None, words))}")
        return text

    return parse


def some_of(*words: str) -> Callable[[str], frozenset[str]]:
    def parse(text: str) -> frozenset[str]:
        return frozenset(map(one_of(*words), text.replace(",", " ").split()))

    return parse


def switch(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("expected true or false")
    return text.lower() in ("true", "yes", "on", "1")


def optional_path(text: str) -> Path | None:
    if "\0" in text:
        raise ValueError("expected a path")
    return Path(text) if text else None
