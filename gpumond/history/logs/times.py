"""A log's times, in any spelling, as Unix seconds."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import pairwise
from statistics import median_high

from gpumond.history.logs.cells import clean, split_number
from gpumond.model.errors import UserError

MAX_CLOCK_STEP = 60  # seconds that a clock may be set back within one run

_DAY = 86400
_MIN_UNIX_TIME = 1e8  # a smaller number counts from the log's own start
_NO_YEAR = 1972  # a leap year, for dates that give none
# Each gives the text before the time of day, the hour, minute and second, and the text after.
_CLOCK = re.compile(r"(.*?)(\d\d?):(\d\d?)(?::(\d\d?(?:[.,]\d+)?))?(?![\d.,])(.*)", re.ASCII)
_COMPACT = re.compile(
    r"((?:19|20)\d\d[-/.]?\d\d[-/.]?\d\d)[-_T ]?(\d\d)[-_.]?(\d\d)[-_.]?(\d\d(?:[.,]\d+)?)(\D.*|)",
    re.ASCII,
)
_UP_TO_MINUTE = re.compile(r"[^:]*:\d\d")
_SMI_DATE = re.compile(r"(20\d\d)/?(\d\d)/?(\d\d) ")
_YEAR_LAST = re.compile(r"(?<![\d/.-])(\d\d?)([-/. ]) ?(\d\d?)[-/. ] ?(\d\d|\d{4})(?!\d)")
# The year comes first, or there is no date, or the month is named.
_UNAMBIGUOUS = re.compile(r"(?i)^\D*((19|20)\d\d|$)|jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec")
_MINUTES = re.compile(r"(\d\d):(\d\d[.,]\d)", re.ASCII)  # what Excel leaves of nvidia-smi's time


def is_time(text: str) -> bool:
    """A time of day, with or without a date; a bare number might be anything."""
    text = clean(text)
    if len(text) > 60 or not (match := _CLOCK.fullmatch(text) or _COMPACT.fullmatch(text)):
        return False
    return len(re.findall(r"[a-z]{5,}", text.lower())) < 3 and match[4] is not None


class TimeParser:
    """Parses one log's times in their order, since a time may depend on the one before."""

    def __init__(self, sample: Sequence[str], unit: float | None, date_order: str | None) -> None:
        self.dated = True
        self.note: str | None = None
        self._date_order, self._unit = date_order, unit
        self._last, self._wrapped = -math.inf, 0.0
        self._minute: tuple[object, tuple[float, ...]] = None, ()
        self._parse_hour_cached = lru_cache(1)(self._parse_hour)  # dateutil is slow
        self._counts_days = unit is None and _are_spreadsheet_days(sample)
        if self._counts_days:
            self.note = "the times are taken as a spreadsheet's count of days"
        for text in sample[:: max(1, len(sample) // 50)]:  # a later date may show the order
            with suppress(UserError):
                self.parse([text], [0])
        self._last, self._wrapped = -math.inf, 0.0

    def parse(self, texts: Sequence[str], lines: Sequence[int]) -> list[float]:
        """NaN stands for a text that is no time."""
        times: list[float] = []
        minute, start = None, 0  # the last text up to its seconds, and the time of that
        for text in texts:
            head, _, tail = text.rpartition(":")
            try:
                if head == minute and 0.0 <= (seconds := _float(tail)) < 60.0:
                    self._last = start + seconds
                else:
                    self._last, minute = self._parse(clean(text)), None
                    if _UP_TO_MINUTE.fullmatch(head) and 0.0 <= (seconds := _float(tail)) < 60.0:
                        minute, start = head, round(self._last - seconds)
                times.append(self._last)
            except (ValueError, OverflowError, OSError):
                times.append(math.nan)
            except UserError as error:
                raise UserError(f"line {lines[len(times)]}: {error}") from None
        return times

    def _parse(self, text: str) -> float:
        if len(text) > 60:
            raise ValueError(text)
        if not (match := _CLOCK.fullmatch(text) if ":" in text else _COMPACT.fullmatch(text)):
            if match := _MINUTES.fullmatch(text):
                return self._unwrap(int(match[1]) * 60 + float(match[2].replace(",", ".")), 3600)
            return self._parse_number(text)
        before, hour, minute, second, after = match.groups()
        if (key := (before, hour, minute, after)) != self._minute[0]:
            self._minute = key, self._minute_starts(before, int(hour), int(minute), after)
        seconds, starts = float((second or "0").replace(",", ".")), self._minute[1]
        if seconds >= 62:
            raise ValueError(text)
        if len(starts) == 1:
            return self._unwrap(starts[0] + seconds, _DAY)
        # When summer time ends, an hour's local times come twice.
        return starts[starts[0] + seconds < self._last - 2] + seconds

    def _unwrap(self, seconds: float, period: float) -> float:
        self.dated = False
        if seconds + self._wrapped < self._last - MAX_CLOCK_STEP:
            self._wrapped += period
        return seconds + self._wrapped

    def _minute_starts(self, before: str, hour: int, minute: int, after: str) -> tuple[float, ...]:
        """The minute's first and second occurrence or, with no date, its seconds since midnight."""
        if not after and (date := _SMI_DATE.fullmatch(before)):
            moment = datetime(int(date[1]), int(date[2]), int(date[3]), hour, minute)
        else:
            moment = self._parse_hour_cached(before, hour, after).replace(minute=minute)
        if moment.year == _NO_YEAR:
            self.dated = False
            if not re.search("[0-9]", before):
                return (moment.hour * 3600 + minute * 60,)
        if not 1970 <= moment.year < 2200:
            raise ValueError(before)
        return moment.timestamp(), moment.replace(fold=1).timestamp()

    def _parse_hour(self, before: str, hour: int, after: str) -> datetime:
        from dateutil.parser import parse  # nvidia-smi's own dates do not pay for this import

        before = _YEAR_LAST.sub(self._year_first, re.sub(r"[^ -~]|[\[\]()_]", " ", before))
        if not _UNAMBIGUOUS.search(before):  # dateutil would guess
            raise ValueError(before)
        # dateutil reads UTC+2 as POSIX does, two hours west.
        after = re.sub(r"[^ -~]|[\[\]()]|(?i:utc|gmt)(?=[-+])", " ", after)
        text = f"{before.rstrip('-T:, ')} {hour:02}:00:00 {after}"
        return parse(text, default=datetime(_NO_YEAR, 1, 1), tzinfos=self._zone)

    def _zone(self, name: str | None, offset: int | None) -> int | None:
        if name and offset is None:
            self.note = f"times in {name} are taken as local; set TZ if they are not"
        return offset

    def _year_first(self, date: re.Match[str]) -> str:
        first, second, year = int(date[1]), int(date[3]), int(date[4]) + 2000 * (len(date[4]) == 2)
        orders = {"dmy": (year, second, first), "mdy": (year, first, second)}
        if first != second and not self._date_order:
            if max(first, second) > 12 or date[2] == ".":
                datetime(*orders[order := "mdy" if second > 12 else "dmy"])  # it must be a date
                self._date_order = order
            else:
                away = {o: abs(datetime(*d).timestamp() - self._last) for o, d in orders.items()}
                self._date_order = next((order for order in away if away[order] < 2 * _DAY), None)
            if not self._date_order:
                raise UserError(
                    f"the date {date[0]} can be read in two ways; "
                    "give --date-order dmy or --date-order mdy"
                )
        return datetime(*orders[self._date_order or "dmy"]).date().isoformat()

    def _parse_number(self, text: str) -> float:
        number, unit = (n, "") if (n := _float(text)) >= 0 else split_number(text)
        if unit not in ("", "s") or not 0 <= number < 1e19:
            raise ValueError(text)
        if self._counts_days:
            moment = datetime(1899, 12, 30) + timedelta(milliseconds=round(number * _DAY * 1000))
            return moment.timestamp()
        number *= self._unit or 1
        while number > 1e10:  # milliseconds, microseconds or nanoseconds
            number /= 1000
        self.dated &= number >= _MIN_UNIX_TIME
        return number


def _float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _are_spreadsheet_days(sample: Sequence[str]) -> bool:
    """Whether these count days since 1900, from 2000 to 2099, in steps of minutes at most."""
    try:
        numbers = [split_number(text)[0] for text in sample[:300]]
    except ValueError:
        return False
    steps = [b - a for a, b in pairwise(numbers) if b > a]
    return bool(steps) and all(36526 <= n < 73051 for n in numbers) and median_high(steps) < 0.005
