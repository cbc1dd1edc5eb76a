"""Turns signs that come and go into findings that are raised once and ended once."""

from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from gpumond.model.finding import Finding, Kind, Severity
from gpumond.model.gpu import Card

_READINGS = 3  # that a sign must be seen in, if it has to last


class Sign(NamedTuple):
    """Something that is amiss right now."""

    kind: Kind
    subject: Hashable  # tells apart the findings of one kind
    severity: Severity
    cause: str | None
    gpus: tuple[Card, ...]
    evidence: str
    advice: str
    job_id: str | None = None
    start: float | None = None  # where it is known to be earlier than the first sight
    must_last: float = 0
    read_at: float | None = None  # the reading that shows it, so that a repeat counts once
    lingers: bool = True  # False where its absence is as certain as its presence


@dataclass
class _Entry:
    sign: Sign
    start: float
    seen_at: float
    job_id: str | None
    readings: int = 1
    misses: int = 0
    raised: float | None = None

    def finding(self, raised: float, end: float | None = None) -> Finding:
        sign = self.sign
        return Finding(
            sign.kind, sign.severity, sign.gpus, sign.gpus, self.start, raised,
            sign.evidence, sign.advice, sign.cause, self.job_id, end=end,
        )  # fmt: skip


class Register:
    def __init__(self, clear_after: float) -> None:
        self._clear_after = clear_after
        self._entries: dict[Hashable, _Entry] = {}

    @property
    def findings(self) -> list[Finding]:
        return [e.finding(e.raised) for e in self._entries.values() if e.raised is not None]

    def update(self, now: float, signs: Iterable[Sign]) -> list[Finding]:
        """Takes every sign that there is now, and returns the findings that have ended."""
        present = {(sign.kind, sign.subject): sign for sign in signs}
        for key, sign in present.items():
            self._see(key, sign, now)
        return self._expire(now, present)

    def _see(self, key: Hashable, sign: Sign, now: float) -> None:
        entry = self._entries.get(key)
        if entry is None:
            start = now if sign.start is None else min(sign.start, now)
            entry = self._entries[key] = _Entry(sign, start, now, sign.job_id)
        entry.readings += sign.read_at != entry.sign.read_at
        entry.sign, entry.seen_at = sign, now
        lasted = now - entry.start >= sign.must_last and entry.readings >= _READINGS
        if entry.raised is None and (lasted or not sign.must_last):
            entry.raised = now

    def _expire(self, now: float, present: Container[Hashable]) -> list[Finding]:
        ended = []
        for key, entry in [item for item in self._entries.items() if item[0] not in present]:
            entry.misses += 1
            gone = not entry.sign.lingers or now - entry.seen_at >= self._clear_after
            if entry.raised is None:
                if gone or entry.misses > entry.readings:
                    del self._entries[key]
            elif gone:
                ended.append(
                    entry.finding(entry.raised, entry.seen_at if entry.sign.lingers else now)
                )
                del self._entries[key]
        return ended
