"""The findings that a job's nodes raised, rebuilt from their series."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, cast, get_args

from gpumond.analysis.job.waiting import waiting_action
from gpumond.detect.constants import LAPSE_SECONDS
from gpumond.history.prometheus.client import Series
from gpumond.history.prometheus.job_history import NodeHistory
from gpumond.history.prometheus.labels import Labels, number
from gpumond.model.evidence import Recalled
from gpumond.model.finding import HELD_UP, IMBALANCES, Finding, Kind, Severity
from gpumond.model.rank import Diagnosis, HostCause, Shortage
from gpumond.model.xids import explain
from gpumond.wording.advice import HOLDUP_CAUSES, WORDING
from gpumond.wording.evidence import names
from gpumond.wording.next_steps import by_cause, xid_step
from gpumond.wording.ranks import cause_text, remedy

BREAK_SECONDS = 150  # longer than the longest usual scrape interval
_WHAT = {
    "hang": "did no work in a hang",
    "idle_allocation": "stood allocated and unused",
    "stray_process": "had a process of no job that holds it",
    "throttled": "had the clock held down",
    "nvlink_degraded": "had a degraded link",
    "gpu_fault": "had a fault",
    "sensor_fault": "gave readings that cannot be true",
}
_NO_NAME = {"__name__": ""}
_NEXT = {"hang": WORDING["hang"][1], "idle_allocation": WORDING["fewer_gpus"][1]}


class Raised(NamedTuple):
    finding: Finding
    host: Diagnosis | None  # of the suspect's rank; Prometheus has no pid


class _Seen(NamedTuple):
    start: float
    end: float
    lasts: bool  # until the run's end
    labels: list[Labels]  # for each GPU
    ratio: float | None


def spells(times: list[float], step: float) -> Iterator[tuple[float, float]]:
    """The start and end of each unbroken stretch of steps."""
    first = 0
    for n, time in enumerate(times):
        if n + 1 == len(times) or times[n + 1] - time > max(BREAK_SECONDS, step):
            yield times[first] - step, time
            first = n + 1


def raised(node: NodeHistory, step: float, start: float, end: float) -> list[Raised]:
    """Those that overlap the run."""
    seen: dict[tuple[float, object], list[tuple[float, Labels]]] = defaultdict(list)
    for labels, points in node.events["start"]:
        for began, time in {value: time for time, value in points}.items():
            seen[began, _identity(labels)].append((time, labels))
    found = []
    for (began, _), sightings in seen.items():
        last = max(time for time, _ in sightings)
        each = [labels for time, labels in sightings if time == last]
        ended, ratio = (_value(node.events[key], each, last) for key in ("end", "ratio"))
        lasts = ended >= end - LAPSE_SECONDS if ended else last >= end - step
        found.append(_Seen(began, ended or last, lasts, each, ratio))
    if not seen:
        found = list(_lasting(node.events["lasting"], step, end))
    return [
        _rebuilt(node, one._replace(start=max(one.start, start), end=min(one.end, end)))
        for one in found
        if one.end > start and one.start < end and one.labels[0].get("kind") in get_args(Kind)
    ]


def _value(series: list[Series], each: list[Labels], at: float) -> float | None:
    """Of a finding's other series, which have the same labels."""
    known = [labels | _NO_NAME for labels in each]
    own = (points for labels, points in series if labels | _NO_NAME in known)
    return next((value for points in own for time, value in points if time == at), None)


def _lasting(series: list[Series], step: float, end: float) -> Iterator[_Seen]:
    """gpumond 0.1 tells only that a finding lasts. Two scrapers may each have seen a part."""
    by_gpu: dict[tuple[object, ...], list[Series]] = defaultdict(list)
    for one in series:
        by_gpu[_identity(one.labels), one.labels["gpu"], one.labels.get("role")].append(one)
    found = defaultdict(list)
    for copies in by_gpu.values():
        for spell in spells(sorted({time for one in copies for time, _ in one.points}), step):
            found[spell, _identity(copies[0].labels)].append(copies[0].labels)
    for ((first, last), _), each in found.items():
        yield _Seen(first, last, last >= end - step, each, None)


def _identity(labels: Labels) -> tuple[object, ...]:
    """The cause of waiting may change while it lasts."""
    cause = None if labels.get("kind") in HELD_UP else labels.get("cause")
    return labels.get("kind"), labels.get("job_id"), cause, labels.get("xid")


def _rebuilt(node: NodeHistory, seen: _Seen) -> Raised:
    start, end, lasts, each, ratio = seen

    def cards(of: list[Labels]) -> Any:
        found = {node.gpus[one["gpu"]].card for one in of}
        return tuple(sorted(found, key=lambda card: card.index))

    head = max(each, key=lambda labels: ("host_cause" in labels, "rank" in labels))
    kind, cause, gpus, suspects = (
        head["kind"],
        head.get("cause"),
        cards(each),
        cards([one for one in each if one.get("role") == "suspect"]),
    )
    waiters = [card for card in gpus if card not in suspects]
    if ratio is None and kind in HELD_UP:
        curves = (node.gpus[str(card.index)].curves.get("waiting_ratio", {}) for card in waiters)
        shares = [share for curve in curves for t, share in curve.items() if start < t <= end]
        ratio = round(sum(shares) / len(shares), 3) if shares else None
    whom = names(suspects or gpus)
    advice = by_cause(cause, suspects or gpus) or _NEXT.get(kind)
    share = f" about {ratio:.0%} of the time" if ratio else ""
    if kind == "waiting":
        why = "no GPU of the job is proven to be the cause"
        if cause == "turns":
            why = "their ranks took turns to be late"
        evidence, advice = f"{whom} waited{share}, and {why}.", waiting_action(cause == "turns")
    elif kind in IMBALANCES:
        because, otherwise = HOLDUP_CAUSES.get(cause, HOLDUP_CAUSES[None])
        evidence, advice = (
            f"{names(waiters)} waited{share} for {whom}{because}.",
            advice or otherwise,
        )
    elif (code := number(head.get("xid", ""))) is not None:
        xid = explain(code)
        evidence = f"{whom} reported XID {head['xid']}: {xid.meaning}."
        advice = xid_step(int(head["xid"]), suspects or gpus)
    else:
        why = f" ({cause.replace('_', ' ')})" if cause else ""
        what = _WHAT.get(kind, f"had the finding {kind}")
        evidence = f"{names(gpus) if kind == 'hang' else whom} {what}{why}."
    if host := _host(node, head):
        evidence = f"{evidence} {host_sentence(host)}".strip()
        advice = remedy(host, is_over=True) or advice
    words = Recalled(evidence, advice or "Tell the cluster's operators: the node's log has more.")
    severity = head["severity"] if head.get("severity") in get_args(Severity) else "warning"
    finding = Finding(
        cast(Kind, kind), cast(Severity, severity), gpus, suspects, start,
        start, words, cause, head.get("job_id"), ratio, None if lasts else end,
    )  # fmt: skip
    return Raised(finding, host)


def _host(node: NodeHistory, labels: Labels) -> Diagnosis | None:
    cause, shortage, rank = (labels.get(key, "") for key in ("host_cause", "shortage", "rank"))
    if cause not in get_args(HostCause) and number(rank) is None:
        return None
    return Diagnosis(
        0,
        number(rank),
        node.gpus[labels["gpu"]].card,
        labels.get("role") == "suspect",
        cast(HostCause, cause) if cause in get_args(HostCause) else None,
        shortage=cast(Shortage, shortage) if shortage in get_args(Shortage) else None,
        node=node.name,
    )


def host_sentence(host: Diagnosis) -> str:
    return cause_text(host, "its rank" if host.rank is None else f"rank {host.rank}")
