"""The findings that a job's nodes and the recording rules raised, rebuilt from their series."""

from collections.abc import Iterable, Iterator
from typing import cast, get_args

from gpumond.analysis.run.findings import Holdup
from gpumond.detect.constants import LAPSE_SECONDS
from gpumond.history.prometheus.client import Series
from gpumond.history.prometheus.job_history import NodeHistory
from gpumond.history.prometheus.promql import Labels, number
from gpumond.model.evidence import Scraped
from gpumond.model.finding import HELD_UP, Finding, Kind, Severity
from gpumond.model.gpu import Card
from gpumond.model.grouping import grouped
from gpumond.model.rank import Diagnosis, HostCause, Shortage

_NO_NAME = {"__name__": ""}


def raised(node: NodeHistory, step: float, start: float, end: float) -> Iterator[Finding]:
    """Those that overlap the run. A kind that this version does not know is left out."""
    seen = grouped(
        ((began, _identity(labels)), (time, labels))
        for labels, points in node.events["start"]
        for began, time in {value: time for time, value in points}.items()
    )
    for (began, _), sightings in seen.items():
        last = max(time for time, _ in sightings)
        each = [labels for time, labels in sightings if time == last]  # one for each GPU
        head = max(each, key=lambda labels: ("host_cause" in labels, "rank" in labels))
        ended, ratio = (_value(node.events[key], each, last) for key in ("end", "ratio"))
        lasts = ended >= end - LAPSE_SECONDS if ended else last >= end - step
        if (ended or last) <= start or began >= end or head["kind"] not in get_args(Kind):
            continue
        severity = head["severity"] if head["severity"] in get_args(Severity) else "warning"
        yield Finding(
            cast(Kind, head["kind"]),
            cast(Severity, severity),
            gpus=_cards(node, each),
            suspects=_cards(node, (one for one in each if one["role"] == "suspect")),
            start=max(began, start),
            raised=max(began, start),
            evidence=Scraped(number(head["xid"])),
            cause=head.get("cause"),
            job_id=head.get("job_id"),
            waiting_ratio=ratio,
            end=None if lasts else min(ended or last, end),
            processes=tuple(_rank(node, head)),
        )


def across_nodes(one: Holdup, job_id: str, end: float) -> Iterator[tuple[str | None, Finding]]:
    """A verdict of the rules, as a finding on each node that has a suspect."""
    for node in dict.fromkeys(ref.node for ref in one.suspects):
        finding = Finding(
            "power_util_mismatch" if one.cause in ("host_stall", "pauses") else "straggler",
            "info" if one.cause == "pauses" else "warning",
            gpus=tuple(ref.card for ref in one.refs if ref.node == node),
            suspects=tuple(ref.card for ref in one.suspects if ref.node == node),
            start=one.start,
            raised=one.start,
            evidence=Scraped(suspects=one.suspects, waiters=one.waiters),
            cause=one.cause,
            job_id=job_id,
            waiting_ratio=round(one.waiting_ratio, 3),
            end=one.end if one.end < end else None,
        )
        yield node, finding


def with_pods(finding: Finding, node: NodeHistory, step: float, end: float) -> Finding:
    """Names the job's pods that held the suspects while the finding lasted."""
    suspects = () if finding.kind == "stray_process" else finding.suspects
    pods = {
        # Unless Prometheus honours labels, the plain ones are of gpumond's own pod.
        "/".join(labels[f"exported_{name}"] or labels[name] for name in ("namespace", "pod"))
        for labels, points in node.events["pods"]
        if node.gpus[labels["gpu"]].card in suspects
        and any(finding.start < time < (finding.end or end) + step for time, _ in points)
    }
    return finding._replace(pods=tuple(sorted(pods)))


def _value(series: list[Series], each: list[Labels], at: float) -> float | None:
    """Of a finding's other series, which have the same labels."""
    known = [labels | _NO_NAME for labels in each]
    own = (points for labels, points in series if labels | _NO_NAME in known)
    return next((value for points in own for time, value in points if time == at), None)


def _identity(labels: Labels) -> tuple[object, ...]:
    """The cause of waiting may change while it lasts."""
    cause = None if labels["kind"] in HELD_UP else labels.get("cause")
    return labels["kind"], labels.get("job_id"), cause, labels.get("xid")


def _cards(node: NodeHistory, each: Iterable[Labels]) -> tuple[Card, ...]:
    return tuple(sorted({node.gpus[one["gpu"]].card for one in each}, key=lambda card: card.index))


def _rank(node: NodeHistory, labels: Labels) -> Iterator[Diagnosis]:
    """Prometheus has a rank's number and its cause on the host, but no pid and no line."""
    cause, shortage, rank = labels["host_cause"], labels["shortage"], number(labels["rank"])
    if cause in get_args(HostCause) or rank is not None:
        yield Diagnosis(
            0,
            rank,
            node.gpus[labels["gpu"]].card,
            labels["role"] == "suspect",
            cast(HostCause, cause) if cause in get_args(HostCause) else None,
            shortage=cast(Shortage, shortage) if shortage in get_args(Shortage) else None,
            node=node.name,
        )
