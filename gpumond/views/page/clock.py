"""A run's moments as the page gives them: elapsed, and on the clock. page/timeline.js agrees."""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import datetime, timezone
from math import floor
from typing import NamedTuple

from gpumond.analysis.run.summary import Summary

HOUR, DAY = 3600, 86400
PROBE_SECONDS = 1800  # a clock that is set stays so for longer: a log's runs are an hour apart
MAX_PROBES = 20_000


class Setting(NamedTuple):
    offset: float  # a frame's time plus this, read as UTC, is what the clock showed
    zone: str


class Clock:
    """In the local zone, in which a log's times were read, so that they come back as logged."""

    def __init__(self, summary: Summary) -> None:
        self.start, self.end = summary.start or 0, summary.end or 0
        self.dated = all(origin.dated for origin in summary.origins)
        self._offsets = summary.clock_offsets

    def elapsed(self, time: float) -> str:
        """1:05, or 0:01:05 in a run of hours, or 0d 00:01 in a run of days."""
        minutes, second = divmod(floor(max(time - self.start, 0) + 0.5), 60)
        hours, minute = divmod(minutes, 60)
        if self.end - self.start < HOUR:
            return f"{minutes}:{second:02}"
        if self.end - self.start < 2 * DAY:
            return f"{hours}:{minute:02}:{second:02}"
        return f"{hours // 24}d {hours % 24:02}:{minute:02}"

    def wall(self, time: float) -> str | None:
        """Of the same whole second as `elapsed`, so that the two tick together."""
        if not (setting := self._setting(time)):
            return None
        time = self.start + floor(time - self.start + 0.5)
        shown = datetime.fromtimestamp(time + setting.offset, timezone.utc)
        return f"{shown:%Y-%m-%d %H:%M:%S} {setting.zone}"

    def settings(self) -> Iterator[tuple[float, Setting | None]]:
        """Each with its first elapsed second. Summer time and appended runs set the clock."""
        seconds = range(int(self.start), int(self.end) + 2)
        step = max(PROBE_SECONDS, len(seconds) // MAX_PROBES)
        yield 0, (current := self._setting(self.start))
        for n in range(0, len(seconds), step):
            part = seconds[n : n + step]
            while part and self._setting(part[-1]) != current:
                part = part[bisect_left(part, True, key=lambda t: self._setting(t) != current) :]
                yield part[0] - self.start, (current := self._setting(part[0]))

    def _setting(self, time: float) -> Setting | None:
        """None without dates, or where files' own clocks disagree."""
        shift, *others = {offset(time) for offset in self._offsets} or {0}
        if others or not self.dated:
            return None
        local = datetime.fromtimestamp(time + shift, timezone.utc).astimezone()
        east = (local.replace(tzinfo=timezone.utc) - local).total_seconds()
        name = f"{local:%Z}"
        return Setting(shift + east, name if name.isalpha() else f"UTC{local:%z}")
