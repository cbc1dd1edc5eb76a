"""Turns conditions that come and go into findings that are raised once and ended once."""

from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpumond.detect.constants import CONDITION_SAMPLES
from gpumond.model.evidence import Evidence
from gpumond.model.finding import Finding, Kind, Severity
from gpumond.model.gpu import Card


class Condition(NamedTuple):
    """Something that is amiss right now."""

    kind: Kind
    subject: Hashable  # tells apart the findings of one kind
    severity: Severity
    cause: str | None
    gpus: tuple[Card, ...]
    evidence: Evidence
    job_id: str | None = None
    start: float | None = None  # where it is known to be earlier than the first sight
    must_last: float = 0
    read_at: float | None = None  # the reading that shows it, so that a repeat counts once
    lingers: bool = True  # False where its absence is as certain as its presence
    may_be_training: bool = False  # links that are still coming up look the same


def of_card(
    kind: Kind, cause: str, card: Card, evidence: Evidence, lingers: bool = True
) -> Condition:
    """A warning, of which a card has one for each cause."""
    return Condition(kind, (card.key, cause), "warning", cause, (card,), evidence, lingers=lingers)


@dataclass
class _Entry:
    condition: Condition
    start: float
    seen_at: float
    job_id: str | None
    readings: int = 1
    misses: int = 0
    raised: float | None = None

    def finding(self, raised: float, end: float | None = None) -> Finding:
        condition = self.condition
        return Finding(
            condition.kind, condition.severity, condition.gpus, condition.gpus, self.start, raised,
            condition.evidence, condition.cause, self.job_id, end=end,
        )  # fmt: skip


class FindingTracker:
    def __init__(self, clear_after: float) -> None:
        self._clear_after = clear_after
        self._entries: dict[Hashable, _Entry] = {}

    @property
    def findings(self) -> list[Finding]:
        return [e.finding(e.raised) for e in self._entries.values() if e.raised is not None]

    def update(self, now: float, conditions: Sequence[Condition]) -> list[Finding]:
        """Takes every condition that there is now, and returns the findings that have ended."""
        if not (conditions or self._entries):
            return []
        present = {(condition.kind, condition.subject): condition for condition in conditions}
        for key, condition in present.items():
            self._see(key, condition, now)
        return self._expire(now, present)

    def forget(self) -> None:
        """Drops the findings without ending them, since they are carried over."""
        self._entries.clear()

    def stop_lingering(self, key: str) -> None:
        """That GPU's findings end with the next update, unless they still hold."""
        for entry in self._entries.values():
            if any(card.key == key for card in entry.condition.gpus):
                entry.condition = entry.condition._replace(lingers=False)

    def _see(self, key: Hashable, condition: Condition, now: float) -> None:
        entry = self._entries.get(key)
        if entry is None:
            start = now if condition.start is None else min(condition.start, now)
            entry = self._entries[key] = _Entry(condition, start, now, condition.job_id)
        entry.readings += condition.read_at != entry.condition.read_at
        entry.condition, entry.seen_at = condition, now
        lasted = now - entry.start >= condition.must_last and entry.readings >= CONDITION_SAMPLES
        if entry.raised is None and (lasted or not condition.must_last):
            entry.raised = now

    def _expire(self, now: float, present: Container[Hashable]) -> list[Finding]:
        ended = []
        for key, entry in [item for item in self._entries.items() if item[0] not in present]:
            entry.misses += 1
            gone = not entry.condition.lingers or now - entry.seen_at >= self._clear_after
            if entry.raised is None:
                if gone or entry.misses > entry.readings:
                    del self._entries[key]
            elif gone:
                end = entry.seen_at if entry.condition.lingers else now
                ended.append(entry.finding(entry.raised, end))
                del self._entries[key]
        return ended
