"""A log's times, in any spelling, as Unix seconds."""

import math
import re
from collections.abc import Sequence
from datetime import date, datetime, timedelta, timezone
from itertools import pairwise

from gpumond.history.logs.cells import clean, split_number
from gpumond.model.errors import UserError

SLACK = 60  # a clock may be set back by this many seconds and still be the same run's

_DAY = 86400
_EPOCH = 1e8  # a smaller number counts from the log's own start
_CLOCK = re.compile(r"(.*?)(\d\d?):(\d\d?)(?::(\d\d?(?:[.,]\d+)?))?(?![\d.,])(.*)", re.ASCII)
_COMPACT = re.compile(
    r"((?:19|20)\d\d[-/.]?\d\d[-/.]?\d\d)[-_T ]?(\d\d)[-_.]?(\d\d)[-_.]?(\d\d(?:[.,]\d+)?)(\D.*|)",
    re.ASCII,
)
_SECONDS = re.compile(r"[0-5][0-9](?:\.[0-9]+)?\n?")
_MINUTES = re.compile(r"(\d\d):(\d\d[.,]\d)", re.ASCII)  # what Excel leaves of nvidia-smi's time
_OFFSET = re.compile(r"(?:utc|gmt)?([-+])(\d\d?):?(\d\d)?(?!\d)")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_SERIAL_DAYS = range(36526, 73051)  # 2000 to 2099, as spreadsheets count


def is_time(text: str) -> bool:
    """A time of day, with or without a date; a bare number might be anything."""
    text = clean(text)
    if len(text) > 60 or not (match := _CLOCK.fullmatch(text) or _COMPACT.fullmatch(text)):
        return False
    return len(re.findall(r"[a-z]{5,}", text.lower())) < 3 and match[4] is not None


class Clock:
    """Reads one log's times in their order, since a time may depend on the one before."""

    def __init__(self, sample: Sequence[str], unit: float | None, order: str | None) -> None:
        self.dated = True
        self.notes: list[str] = []
        self._order, self._unit = order, unit
        self._rewind()
        self._serial = unit is None and _are_serial_days(sample)
        if self._serial:
            self.notes.append("the times are taken as a spreadsheet's count of days")
        for text in sample[:: max(1, len(sample) // 50)]:  # a later date may show the order
            try:
                self.read(text)
            except (ValueError, UserError):
                continue
        self._rewind()

    def _rewind(self) -> None:
        self._last, self._laps = -math.inf, 0.0
        self._minute: tuple[object, tuple[float, ...]] = None, ()
        self._head: str | None = None  # the last text, up to its seconds
        self._head_time = 0

    def read(self, text: str) -> float:
        """Raises ValueError for what is no time."""
        head, _, tail = text.rpartition(":")
        if head == self._head and _SECONDS.fullmatch(tail):  # the usual case, made quick
            self._last = self._head_time + float(tail)
            return self._last
        text, self._head = clean(text), None
        if len(text) > 60:
            raise ValueError(text)
        try:
            if match := _CLOCK.fullmatch(text) if ":" in text else _COMPACT.fullmatch(text):
                self._last = self._of_clock(*match.groups())
                if head and match[4] and not match[5]:
                    self._head, self._head_time = head, round(self._last - _float(match[4]))
            elif match := _MINUTES.fullmatch(text):
                self._last = self._lapped(int(match[1]) * 60 + _float(match[2]), 3600)
            else:
                self._last = self._of_number(text)
        except (OverflowError, OSError):
            raise ValueError(text) from None
        return self._last

    def _of_clock(self, before: str, hour: str, minute: str, second: str, after: str) -> float:
        key = before, hour, minute, after
        if key != self._minute[0]:
            self._minute = key, self._starts(f"{before} {after}", after, int(hour), int(minute))
        seconds, starts = _float(second or "0"), self._minute[1]
        if seconds >= 62:
            raise ValueError(second)
        if len(starts) == 1:
            return self._lapped(starts[0] + seconds, _DAY)
        # When summer time ends, an hour's local times come twice.
        return starts[starts[0] + seconds < self._last - 2] + seconds

    def _lapped(self, seconds: float, lap: float) -> float:
        self.dated = False
        if seconds + self._laps < self._last - SLACK:
            self._laps += lap
        return seconds + self._laps

    def _starts(self, words: str, after: str, hour: int, minute: int) -> tuple[float, ...]:
        """When the minute began: its first and second coming or, with no date, since midnight."""
        words, zone = words.lower(), None
        if offset := _OFFSET.search(after.lower()):
            away = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
            zone = timezone(away if offset[1] == "+" else -away)
            words = "".join(words.rsplit(offset[0], 1))
        names = re.findall(r"[a-z]+", words.replace("a.m.", "am").replace("p.m.", "pm"))
        if "am" in names or "pm" in names:
            hour = hour % 12 + 12 * ("pm" in names)
        if zone is None and {"z", "utc", "gmt"} & {*names}:
            zone = timezone.utc
        numbers = re.findall(r"[0-9]+", words)
        months = [_MONTHS.index(name[:3]) + 1 for name in names if name[:3] in _MONTHS]
        if not numbers and not months and minute < 60:
            return (hour * 3600 + minute * 60,)
        day = self._date(numbers, months, words)
        if zone is None and not self.notes and (name := _zone_name(names)):
            self.notes.append(f"times in {name} are taken as local; set TZ if they are not")
        moment = datetime(day.year, day.month, day.day, hour, minute, tzinfo=zone)
        return moment.timestamp(), moment.replace(fold=1).timestamp()

    def _date(self, numbers: list[str], months: list[int], words: str) -> date:
        if len(numbers) == 1 and len(digits := numbers[0]) == 8:
            numbers = [digits[:4], digits[4:6], digits[6:]]
        if months and len(numbers) == 1:  # as in syslog
            self.dated = False
            numbers.append("1972")
        if months:
            day, year = numbers[::-1] if numbers and len(numbers[0]) == 4 else numbers
            return date(_year(year), months[0], int(day))
        first, second, third = numbers
        if len(first) == 4:
            return date(int(first), int(second), int(third))
        one, two, full_year = int(first), int(second), _year(third)
        if one != two and not self._order:
            self._order = self._find_order(one, two, full_year, words)
        return date(full_year, *((one, two) if self._order == "mdy" else (two, one)))

    def _find_order(self, one: int, two: int, year: int, words: str) -> str:
        if min(one, two) > 12 or max(one, two) > 31 or not min(one, two):
            raise ValueError(words)
        if one > 12 or two > 12 or "." in words.split()[0]:
            return "mdy" if two > 12 else "dmy"
        for order, month, day in ("mdy", one, two), ("dmy", two, one):
            if abs(datetime(year, month, day).timestamp() - self._last) < 2 * _DAY:
                return order
        raise UserError(
            f"the date {words.split()[0]} can be read in two ways; "
            "give --date-order dmy or --date-order mdy"
        )

    def _of_number(self, text: str) -> float:
        try:
            number = float(text)
        except ValueError:
            number, unit = split_number(text)
            if unit not in ("", "s"):
                raise
        if not 0 <= number < 1e19:
            raise ValueError(text)
        if self._serial:
            moment = datetime(1899, 12, 30) + timedelta(milliseconds=round(number * _DAY * 1000))
            return moment.timestamp()
        if self._unit:
            number *= self._unit
        while number > 1e10:  # milliseconds, microseconds or nanoseconds
            number /= 1000
        if number < _EPOCH:
            self.dated = False
        return number


def _float(text: str) -> float:
    return float(text.replace(",", "."))


def _year(text: str) -> int:
    if not 1970 <= (year := int(text) + 2000 * (len(text) == 2)) < 2200:
        raise ValueError(text)
    return year


def _zone_name(names: list[str]) -> str | None:
    others = (name for name in names if name[:3] not in (*_MONTHS, *_WEEKDAYS))
    return next((name.upper() for name in others if len(name) in (3, 4)), None)


def _are_serial_days(sample: Sequence[str]) -> bool:
    try:
        numbers = [split_number(text)[0] for text in sample]
    except ValueError:
        return False
    steps = sorted(b - a for a, b in pairwise(numbers) if b > a)
    in_range = all(_SERIAL_DAYS.start <= number < _SERIAL_DAYS.stop for number in numbers)
    return in_range and bool(steps) and steps[len(steps) // 2] < 0.005
