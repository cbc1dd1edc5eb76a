"""A finding as JSON, which every view of it is drawn from."""

from collections.abc import Callable
from typing import TypedDict

from gpumond.model.finding import Finding, Kind, Severity
from gpumond.wording.evidence import describe
from gpumond.wording.next_steps import next_step
from gpumond.wording.ranks import ProcessJson, process_json

Advise = Callable[[Finding], str]


class _Optional(TypedDict, total=False):
    source: str  # `flight_recorder`, for a hang that was found in dumps
    advice_number: int  # in a report: the advice, counted from 1, on the same stall or hang


class FindingJson(_Optional):
    """A problem that gpumond has detected. It is the same in every document."""

    kind: Kind
    severity: Severity
    cause: str | None
    node: str | None
    job_id: str | None
    gpus: list[int]  # the NVML indexes of all affected GPUs
    suspects: list[int]  # those of them to look at first
    gpu_uuids: list[str | None]  # `gpus` as UUIDs, each null where a log has none
    suspect_uuids: list[str | None]  # `suspects` likewise
    processes: list[ProcessJson]  # on those GPUs, where known; from dumps, every rank
    start: float  # when it began
    raised: float  # when it was reported
    end: float | None  # null while it lasts
    waiting_ratio: float | None  # the share of the time since `start` that the other GPUs waited
    evidence: str
    advice: str  # the next step


def finding_json(
    finding: Finding, node: str | None, clock_offset: float = 0, advise: Advise = next_step
) -> FindingJson:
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


def reported(
    finding: Finding, node: str | None, over: bool, offset: float = 0, advise: Advise = next_step
) -> FindingJson:
    """If the run is `over`, the next step cannot be to look at its processes."""
    result = finding_json(finding, node, offset, advise)
    if over:
        result["advice"] = advise(finding._replace(end=finding.raised))
    return result
