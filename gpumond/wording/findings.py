"""A finding as JSON, which every view of it is drawn from."""

from collections.abc import Callable
from typing import Any

from gpumond.model.finding import Finding
from gpumond.wording.evidence import describe
from gpumond.wording.next_steps import next_step
from gpumond.wording.ranks import process_json

Advise = Callable[[Finding], str]


def finding_json(
    finding: Finding, node: str | None, clock_offset: float = 0, advise: Advise = next_step
) -> dict[str, Any]:
    return {
        "kind": finding.kind,
        "severity": finding.severity,
        "cause": finding.cause,
        "node": node,
        "job_id": finding.job_id,
        "gpus": [card.index for card in finding.gpus],
        "suspects": [card.index for card in finding.suspects],
        "gpu_uuids": [card.uuid for card in finding.gpus],
        "suspect_uuids": [card.uuid for card in finding.suspects],
        "processes": [process_json(one) for one in finding.processes],
        "start": finding.start + clock_offset,
        "raised": finding.raised + clock_offset,
        "end": None if finding.end is None else finding.end + clock_offset,
        "waiting_ratio": finding.waiting_ratio,
        "evidence": describe(finding),
        "advice": advise(finding),
    }
