"""When a run was in which of the phases that it marked."""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

MAX_PHASES, OTHER_PHASES = 100, "(other phases)"
MAX_SPANS = 1000  # for the charts; beyond that, the longest are kept


class Span(NamedTuple):
    phase: str
    start: float
    end: float


class Phases:
    def __init__(self) -> None:
        self.spans: list[Span] = []
        self._seen: set[str | None] = {None}
        # The stretches whose readings are still in open buckets, and when each ended.
        self._names: list[str | None] = []
        self._ends: list[float] = []

    def add(self, time: float, phase: str | None) -> None:
        """The time since the frame before belongs to this phase."""
        if phase not in self._seen and len(self._seen) > MAX_PHASES:
            phase = OTHER_PHASES
        self._seen.add(phase)
        if self._names and phase == self._names[-1]:
            self._ends[-1] = time
            if phase is not None:
                self.spans[-1] = self.spans[-1]._replace(end=time)
            return
        if phase is not None:
            if len(self.spans) == MAX_SPANS:
                self.spans.sort(key=lambda span: span.start - span.end)
                del self.spans[MAX_SPANS // 2 :]
            self.spans.append(Span(phase, self._ends[-1] if self._ends else time, time))
        self._names.append(phase)
        self._ends.append(time)

    def at(self, time: float) -> str | None:
        return self._names[bisect_left(self._ends, time, hi=len(self._ends) - 1)]

    def forget(self, until: float) -> None:
        over = bisect_right(self._ends, until, hi=len(self._ends) - 1)
        del self._names[:over], self._ends[:over]
