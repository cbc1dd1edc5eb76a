"""A finding as JSON, which every view of it is drawn from, and the order of findings."""

from collections.abc import Iterable
from typing import TypedDict

from gpumond.model.finding import Finding, Kind, Severity
from gpumond.model.grouping import grouped
from gpumond.model.port import PortFault
from gpumond.wording.evidence import describe
from gpumond.wording.next_steps import next_step
from gpumond.wording.ranks import ProcessJson, process_json

_SEVERITIES = "critical", "warning", "info"
# Causes and kinds. A remedy covers those after it: a replacement, a reboot, a reset, a repair.
_GRAVEST_FIRST = (
    *("remap_failed", "lost", "unanswering", "uncontained_ecc", "xid_reset", "reset_needed"),
    # No reset mends these, and they slow the GPU now, while a warning of a fault can wait.
    *("power_brake", "hardware_slowdown", "thermal", "hot_idle"),
    *("gpu_fault", "nvlink_degraded", "network_fault", "throttled"),
)


class _Optional(TypedDict, total=False):
    source: str  # `flight_recorder`, for a hang that was found in dumps
    port: str  # of a `network_fault`: the InfiniBand or RoCE port, such as mlx5_3
    pods: list[str]  # under Kubernetes: those that hold the suspects, as `NAMESPACE/POD`
    advice_number: int  # in a report: the advice, counted from 1, on the same problem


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
    finding: Finding, node: str | None, offset: float = 0, owner: bool = False, over: bool = False
) -> FindingJson:
    """`offset` is added to its times. `owner` and `over` are those of `next_step`."""
    result: FindingJson = {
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
        "start": finding.start + offset,
        "raised": finding.raised + offset,
        "end": None if finding.end is None else finding.end + offset,
        "waiting_ratio": finding.waiting_ratio,
        "evidence": describe(finding),
        "advice": next_step(finding, owner, over),
    }
    if isinstance(finding.evidence, PortFault):
        result["port"] = finding.evidence.port
    if finding.pods:
        result["pods"] = list(finding.pods)
    return result


def gravest_first(findings: Iterable[FindingJson]) -> list[FindingJson]:
    def rank(finding: FindingJson) -> tuple[int, int]:
        names = finding["cause"], finding["kind"]
        places = (place for place, name in enumerate(_GRAVEST_FIRST) if name in names)
        return _SEVERITIES.index(finding["severity"]), next(places, len(_GRAVEST_FIRST))

    return sorted(findings, key=rank)


def blamed(finding: FindingJson) -> tuple[int, ...]:
    """The suspects, or a finding's only GPU. Empty where no GPU stands out."""
    if finding["kind"] == "network_fault":  # its GPUs are only near the port
        return ()
    return tuple(finding["suspects"] or (finding["gpus"] if len(finding["gpus"]) == 1 else ()))


def by_gpu(findings: Iterable[FindingJson]) -> list[list[FindingJson]]:
    """Groups of findings that blame the same GPUs. The gravest leads each, and the whole."""
    ranked = enumerate(gravest_first(findings))
    return list(grouped((blamed(one) or place, one) for place, one in ranked).values())
