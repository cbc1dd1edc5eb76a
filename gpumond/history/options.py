"""The user's options for reading a log, and the reader's notes about it."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

MAX_GPUS = 256


@dataclass(frozen=True)
class LogOptions:
    columns: tuple[str, ...] = ()
    groups: Sequence[frozenset[int]] = ()
    power_limit: float | None = None
    interval: float | None = None
    gpus: int | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    node: str | None = None


class Remarks:
    """All that was assumed, skipped or moved. It is complete once the frames have run out."""

    def __init__(self) -> None:
        self.outage: str | None = None  # why no GPU could be read as a recording ended
        self.guessed_gpus = False  # whether their number is a guess
        self._doubts: dict[str, str] = {}
        self._first: dict[str, str] = {}
        self._counts: Counter[str] = Counter()
        self._shifts: list[tuple[float, float]] = []

    def note(self, text: str) -> None:
        self._first.setdefault(text, text)

    def count(self, topic: str, text: str) -> None:
        """Keeps the first text of each topic, and counts the others."""
        self._first.setdefault(topic, text)
        self._counts[topic] += 1

    def doubt(self, sentence: str, topic: str = "") -> None:
        """For what keeps the log from being judged in full. The first of each topic is kept."""
        self._doubts.setdefault(topic or sentence, sentence)

    def unchecked(self) -> list[str]:
        return [*filter(None, [self.outage]), *self._doubts.values()]

    def notes(self) -> list[str]:
        return [
            text + (f" (and {more} more like it)" if (more := self._counts[topic] - 1) > 0 else "")
            for topic, text in self._first.items()
        ]

    def shift(self, since: float, seconds: float) -> None:
        """From this frame time on, frames are so many seconds ahead of the file's own clock."""
        self._shifts.append((since, seconds))

    def clock_offset(self, time: float) -> float:
        """Add it to a frame's time for the time that the file gives."""
        place = bisect_right(self._shifts, time, key=lambda shift: shift[0])
        return -self._shifts[place - 1][1] if place else 0
