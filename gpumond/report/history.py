"""The findings of a whole run, from verdicts that each know only the present."""

from collections.abc import Callable
from typing import NamedTuple

from gpumond.model.finding import Finding, Verdict
from gpumond.model.gpu import Card
from gpumond.report.place import Place

MAX_FINDINGS = 200  # that have ended; beyond that, the longest are kept


class Holdup(NamedTuple):
    """A time in which some GPUs waited for others, on whichever nodes."""

    suspects: tuple[Place, ...]
    waiters: tuple[Place, ...]
    start: float
    end: float
    waiting_ratio: float
    cause: str | None


class FindingLog:
    def __init__(self) -> None:
        self.left_out = 0
        self._time = 0.0
        self._ended: list[Finding] = []
        self._lasting: tuple[Finding, ...] = ()

    def add(self, time: float, verdict: Verdict) -> None:
        self._time, self._lasting = time, verdict.findings
        self._ended += verdict.ended
        while len(self._ended) > MAX_FINDINGS:
            self._ended.remove(min(self._ended, key=lambda f: self._end(f) - f.start))
            self.left_out += 1

    def findings(self) -> list[Finding]:
        return sorted([*self._ended, *self._lasting], key=lambda finding: finding.start)

    def holdups(self, place: Callable[[Card], Place]) -> tuple[Holdup, ...]:
        return tuple(
            Holdup(
                tuple(map(place, finding.suspects)),
                tuple(place(card) for card in finding.gpus if card not in finding.suspects),
                finding.start,
                self._end(finding),
                finding.waiting_ratio,
                finding.cause,
            )
            for finding in self.findings()
            if finding.kind in ("power_util_mismatch", "straggler") and finding.waiting_ratio
        )

    def _end(self, finding: Finding) -> float:
        return self._time if finding.end is None else finding.end
