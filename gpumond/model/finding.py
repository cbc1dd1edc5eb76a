"""What the detector concludes."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from gpumond.model.gpu import Card

Kind = Literal[
    "power_util_mismatch",
    "straggler",
    "hang",
    "idle_allocation",
    "stray_process",
    "throttled",
    "nvlink_degraded",
    "gpu_fault",
    "sensor_fault",
]
Severity = Literal["info", "warning", "critical"]
State = Literal["idle", "working", "waiting", "unknown"]


class Finding(NamedTuple):
    kind: Kind
    severity: Severity
    gpus: tuple[Card, ...]  # all that are concerned, the suspects among them
    suspects: tuple[Card, ...]
    start: float
    raised: float
    evidence: str
    advice: str
    cause: str | None = None
    job_id: str | None = None
    waiting_ratio: float | None = None
    end: float | None = None

    def as_json(self, node: str | None, clock_offset: float = 0) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "severity": self.severity,
            "cause": self.cause,
            "node": node,
            "job_id": self.job_id,
            "gpus": [card.index for card in self.gpus],
            "suspects": [card.index for card in self.suspects],
            "gpu_uuids": [card.uuid for card in self.gpus],
            "suspect_uuids": [card.uuid for card in self.suspects],
            "start": self.start + clock_offset,
            "raised": self.raised + clock_offset,
            "end": None if self.end is None else self.end + clock_offset,
            "waiting_ratio": self.waiting_ratio,
            "evidence": self.evidence,
            "advice": self.advice,
        }


class Verdict(NamedTuple):
    states: Mapping[str, State] = {}  # by Card.key; absent is unknown
    waiting: Mapping[str, float] = {}  # share of the recent time spent waiting, where it is known
    findings: tuple[Finding, ...] = ()  # those that last
    ended: tuple[Finding, ...] = ()  # those that ended with this frame
