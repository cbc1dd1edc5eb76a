"""Cells of text as numbers in base units."""

import re
from collections.abc import Sequence
from typing import Any, Literal
from unicodedata import normalize

from gpumond.history.logs.columns import MAXIMA, Column
from gpumond.model.gpu import Fault
from gpumond.model.readings import MIB

Problem = Literal["absent", "impossible", "unreadable"] | Fault

_LONGEST_NUMBER = 40  # characters
_SMI_UNITS = "%", "W", "MiB", "MHz"
_ABSENT = re.compile(
    r"\[.*\]|#.*|-*|[\u2013\u2014]|\?+|n/?a|n\.a\.|<na>|nan|null|none|nil|err(or)?!?"
    r"|gpu (is lost|requires reset)"
    r"|unknown( error)?|not (supported|available)|(n/a|nan|none) ?(%|w|mib|mhz|c)",
    re.IGNORECASE,
)
_WORDS = {"active": 1, "not active": 0, "yes": 1, "no": 0, "true": 1, "false": 0}
_NUMBER = re.compile(r"([-+]?(?:[0-9.,]*[0-9][.,]?(?:e[-+]?[0-9]+)?|inf))(\D*)")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}([.,])[0-9]{3}(\1[0-9]{3})*")
_NOISE = re.compile(r"[\s'\u2019\ufffd\u00b0\u200b\ufeff\0]")


def clean(text: str) -> str:
    """Without the padding, quotes and = that spreadsheets put round a cell."""
    return text.strip().removeprefix("=").strip("\"'\u200b\ufeff\0 \t")


def is_absent(text: str) -> bool:
    return _ABSENT.fullmatch(clean(text)) is not None


def fault_in(text: str) -> Fault | None:
    """What an error of NVML's, as the tools print it, says of the GPU."""
    text = text.lower()
    if "gpu is lost" in text:
        return "lost"
    if "requires reset" in text:
        return "reset_needed"
    return "failing" if re.search(r"unknown error|err!", text) and "nvml:" not in text else None


def split_number(text: str, whole: bool = False) -> tuple[float, str]:
    """The number and its unit. In a column of `whole` numbers, 1,980 and 1.980 are both 1980."""
    text = _NOISE.sub("", normalize("NFKC", clean(text)[:100])).lower().replace("\u2212", "-")
    if len(text) > _LONGEST_NUMBER or not (match := _NUMBER.fullmatch(text)):
        raise ValueError(text)
    digits, unit = match.groups()
    grouped = _THOUSANDS.fullmatch(digits)
    if grouped and (whole or grouped[2]):
        digits = digits.replace(grouped[1], "")
    elif "." in digits and "," in digits:
        digits = digits.replace(min(".,", key=digits.rindex), "")
    return float(digits.replace(",", ".")), unit


class CellParser(dict[str, float | Problem]):
    """The value of each text in a column, or else its problem. Most texts come again and again."""

    def __init__(self, column: Column, decimal_comma: bool = False) -> None:
        self.problems: set[Problem] = set()  # that any text has had
        self._column, self._decimal_comma = column, decimal_comma
        self._scale, self._maximum = column.scale, MAXIMA.get(column.meaning, 1.0)
        units = (unit for unit in _SMI_UNITS if column.units.get(unit.lower()) == column.scale)
        self._suffix = next(units, "")

    def read(self, texts: Sequence[str]) -> list[Any]:
        if texts and texts[0] == texts[-1] and texts.count(texts[0]) == len(texts):
            return [self[texts[0]]] * len(texts)  # comparing is quicker than hashing
        return list(map(self.__getitem__, texts))

    def __missing__(self, text: str) -> float | Problem:
        try:  # the fast path, for a value as nvidia-smi writes it
            number = float(text.removesuffix(self._suffix)) * self._scale
        except ValueError:
            number = -1
        is_plain = 0.0 <= number <= self._maximum and not self._decimal_comma
        value = number if is_plain else self._interpret(text)
        if len(text) <= _LONGEST_NUMBER:
            self[text] = value
        if isinstance(value, str):
            self.problems.add(value)
        return value

    def _interpret(self, text: str) -> float | Problem:
        if is_absent(text):
            return fault_in(text) or "absent"
        if (number := _parse(clean(text).lower(), self._column, self._decimal_comma)) is None:
            return fault_in(text) or "unreadable"
        return number if 0 <= number <= self._maximum else "impossible"


def _parse(text: str, column: Column, decimal_comma: bool) -> float | None:
    whole = column.scale in (MIB, 1e6)  # the driver gives whole MiB and MHz
    try:
        if "" in column.units and (text in _WORDS or (text.startswith("0x") and len(text) < 20)):
            return _WORDS[text] if text in _WORDS else int(text, 16)
        number, unit = split_number(text, whole and (decimal_comma or "," in text))
        return number * (column.units[unit] if unit else column.scale)
    except (ValueError, KeyError):
        return None


def is_cut(last: str, above: str) -> bool:
    """Whether a file's last cell has lost the unit or the decimals that the one above has."""
    last, above = clean(last), clean(above)
    if not above[:1].isdigit() or not (last[:1].isdigit() or not last):
        return False
    if not last or last.lstrip("0123456789., ") != above.lstrip("0123456789., "):
        return True
    return "." in above and "." not in last and len(last) < above.index(".")
