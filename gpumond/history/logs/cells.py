"""A cell's text as a number in base units."""

import re
from unicodedata import normalize

from gpumond.history.logs.columns import HIGHS, UNSURE, Column
from gpumond.model.readings import MIB

NO_CELL = "[no column]"
LOST = "lost"

_REMEMBERED = 4096
_STRAYS = 8  # values over 1 in a column of shares, after which it is one of percentages
_SMI_UNITS = "%", "W", "MiB", "MHz"
_ABSENT = re.compile(
    r"\[.*\]|#.*|-*|[\u2013\u2014?]|n/?a|n\.a\.|<na>|nan|null|none|nil|err(or)?!?|unknown( error)?"
    r"|not (supported|available)|(n/a|nan|none) ?(%|w|mib|mhz|c)",
    re.IGNORECASE,
)
_WORDS = {"active": 1, "not active": 0, "yes": 1, "no": 0, "true": 1, "false": 0}
_NUMBER = re.compile(r"([-+]?(?:[0-9.,]*[0-9][.,]?(?:e[-+]?[0-9]+)?|inf))(\D*)")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([.,])[0-9]{3}(\1[0-9]{3})*")
_NOISE = re.compile(r"[\s'\u2019\ufffd\u00b0\u200b\ufeff]")


def clean(text: str) -> str:
    """Without the padding and the guards that spreadsheets put round a cell."""
    return text.strip().removeprefix("=").strip("\"'\u200b\ufeff \t")


def is_absent(text: str) -> bool:
    return _ABSENT.fullmatch(clean(text)) is not None


def is_percent(share: float) -> bool:
    """A ratio of two counters may overshoot 1 a little."""
    return 1.5 < share <= 100


def split_number(text: str, whole: bool = False) -> tuple[float, str]:
    """The number and its unit. In a column of `whole` numbers, 1,980 and 1.980 are both 1980."""
    text = _NOISE.sub("", normalize("NFKC", clean(text)[:100])).lower().replace("\u2212", "-")
    if len(text) > 40 or not (match := _NUMBER.fullmatch(text)):
        raise ValueError(text)
    digits, unit = match.groups()
    grouped = _GROUPED.fullmatch(digits)
    if grouped and (whole or grouped[2]):
        digits = digits.replace(grouped[1], "")
    elif "." in digits and "," in digits:
        digits = digits.replace(min(".,", key=digits.rindex), "")
    return float(digits.replace(",", ".")), unit


class Cells(dict[str, float | None]):
    """Look a text up for its value: None if it has none, ValueError if it is no number.

    A value that cannot be true is None too, and its reading is appended to `rejected`.
    So is LOST, where nvidia-smi says that.
    """

    __slots__ = "_column", "_commas", "_high", "_rejected", "_scale", "_strays", "_suffix"

    def __init__(self, column: Column, rejected: list[str], commas: bool = False) -> None:
        self._column, self._scale, self._rejected = column, column.scale, rejected
        self._high = HIGHS.get(column.meaning, 1.0)
        self._commas = commas  # the file's decimal mark, so that a dot may group thousands
        self._strays = 0
        units = column.units
        self._suffix = next((u for u in _SMI_UNITS if units.get(u.lower()) == self._scale), "")

    def read(self, text: str) -> float | None:
        """For what is too rarely the same twice to be worth remembering."""
        value = self._plain(text)
        return self[text] if value is None else value

    def __missing__(self, text: str) -> float | None:
        if (value := self._plain(text)) is None:
            if "GPU is lost" in text:
                self._rejected.append(LOST)
                return None
            if (value := self._parse(text)) is not None and not 0 <= value <= self._high:
                if self._turns_out_percent(value):
                    return self[text]
                self._rejected.append(self._column.meaning)
                return None
        if len(text) < 50:
            if len(self) == _REMEMBERED:
                self.clear()
            self[text] = value
        return value

    def _turns_out_percent(self, value: float) -> bool:
        """The first rows may be of an idle GPU, which reads near 0 on either scale."""
        if self._column.unit != UNSURE or not is_percent(value):
            return False
        self._strays += 1
        if self._strays == _STRAYS:
            self._column, self._scale = self._column._replace(unit="%"), 0.01
            self.clear()
        return self._strays == _STRAYS

    def _plain(self, text: str) -> float | None:
        """A possible value as nvidia-smi writes it. None leaves the text to `_parse`."""
        try:
            value = float(text.rstrip().removesuffix(self._suffix)) * self._scale
        except ValueError:
            return None
        return value if 0.0 <= value <= self._high and not self._commas else None

    def _parse(self, text: str) -> float | None:
        word, units = clean(text).lower(), self._column.units
        if is_absent(word):
            return None
        if "" in units and word in _WORDS:
            return _WORDS[word]
        if "" in units and word.startswith("0x") and len(word) < 20:
            return int(word, 16)
        whole = self._scale in (MIB, 1e6)  # the driver gives whole MiB and MHz
        number, unit = split_number(word, whole and (self._commas or "," in word))
        if unit and unit not in units:
            raise ValueError(text)
        return number * (units[unit] if unit else self._scale)
