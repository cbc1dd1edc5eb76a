"""The findings that a job's nodes raised, rebuilt from their series."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, cast, get_args

from gpumond.history.prometheus.client import Labels, Point
from gpumond.history.prometheus.job_history import NodeHistory
from gpumond.model.evidence import Recalled
from gpumond.model.finding import IMBALANCES, Finding, Kind, Severity
from gpumond.model.rank import Diagnosis, HostCause, Shortage
from gpumond.model.xids import explain
from gpumond.report.advice_text import HOLDUP_CAUSES, WORDING
from gpumond.wording.evidence import names
from gpumond.wording.next_steps import by_cause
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
_NEXT = {"hang": WORDING["hang"][1], "idle_allocation": WORDING["fewer_gpus"][1]}


class Raised(NamedTuple):
    finding: Finding
    host: Diagnosis | None  # of the suspect's rank; Prometheus has no pid


def spells(times: list[float], step: float) -> Iterator[tuple[float, float]]:
    """The start and end of each unbroken stretch of steps."""
    first = 0
    for n, time in enumerate(times):
        if n + 1 == len(times) or times[n + 1] - time > max(BREAK_SECONDS, step):
            yield times[first] - step, time
            first = n + 1


def raised(node: NodeHistory, step: float, start: float, end: float) -> list[Raised]:
    """Those that overlap the run."""
    seen: dict[tuple[object, ...], list[tuple[float, Labels]]] = defaultdict(list)
    for labels, points in node.events["start"]:
        for began, time in {value: time for time, value in points}.items():
            seen[(began, *_identity(labels))].append((time, labels))
    ends: dict[tuple[object, ...], list[Point]] = defaultdict(list)
    for labels, points in node.events["end"]:
        ends[_identity(labels)] += points
    found = []
    for (value, *identity), sightings in seen.items():
        last = max(time for time, _ in sightings)
        ended = next((value for time, value in ends[tuple(identity)] if time == last), last)
        found.append((cast(float, value), ended, [labels for t, labels in sightings if t == last]))
    if not seen:  # gpumond 0.1 tells only that a finding lasts
        lasting = defaultdict(list)
        for labels, points in node.events["lasting"]:
            for spell in spells([time for time, _ in points], step):
                lasting[(*spell, labels["kind"], labels.get("job_id"))].append(labels)
        found = [(key[0], key[1], each) for key, each in lasting.items()]
    return [
        _rebuilt(node, each, max(began, start), min(ended, end), ended >= end - step)
        for began, ended, each in found
        if ended > start and began < end and each[0]["kind"] in get_args(Kind)
    ]


def _identity(labels: Labels) -> tuple[object, ...]:
    """An imbalance's cause may change while it lasts."""
    cause = None if labels["kind"] in IMBALANCES else labels.get("cause")
    return labels["kind"], labels.get("job_id"), cause, labels.get("xid")


def _rebuilt(
    node: NodeHistory, each: list[Labels], start: float, end: float, lasts: bool
) -> Raised:
    def cards(*roles: str) -> Any:
        found = {node.gpus[one["gpu"]].card for one in each if one.get("role") in roles}
        return tuple(sorted(found, key=lambda card: card.index))

    head = max(each, key=lambda labels: ("host_cause" in labels, "rank" in labels))
    kind, cause, gpus, suspects = (
        head["kind"],
        head.get("cause"),
        cards("suspect", "affected"),
        cards("suspect"),
    )
    ratios = [
        (time, value)
        for labels, points in node.events["ratio"]
        if _identity(labels) == _identity(head)
        for time, value in points
        if start <= time and (lasts or time <= end + BREAK_SECONDS)
    ]
    ratio = max(ratios)[1] if ratios else None
    waiters = [card for card in gpus if card not in suspects]
    if ratio is None and (kind in IMBALANCES or kind == "hang"):
        curves = (node.gpus[str(card.index)].curves.get("waiting_ratio", {}) for card in waiters)
        shares = [share for curve in curves for t, share in curve.items() if start < t <= end]
        ratio = round(sum(shares) / len(shares), 3) if shares else None
    whom = names(suspects or gpus)
    advice = by_cause(cause, whom) or _NEXT.get(kind)
    if kind in IMBALANCES:
        because, otherwise = HOLDUP_CAUSES.get(cause, HOLDUP_CAUSES[None])
        share = f" about {ratio:.0%} of the time" if ratio else ""
        evidence, advice = (
            f"{names(waiters)} waited{share} for {whom}{because}.",
            advice or otherwise,
        )
    elif head.get("xid", "").isdecimal():
        xid = explain(int(head["xid"]))
        evidence, advice = f"{whom} reported XID {head['xid']}: {xid.meaning}.", xid.action
    else:
        why = f" ({cause.replace('_', ' ')})" if cause else ""
        evidence = f"{names(gpus) if kind == 'hang' else whom} {_WHAT[kind]}{why}."
    if host := _host(node, head):
        evidence = f"{evidence} {host_sentence(host)}".strip()
        advice = remedy(host, is_over=True) or advice
    words = Recalled(evidence, advice or "Tell the cluster's operators: the node's log has more.")
    finding = Finding(
        cast(Kind, kind), cast(Severity, head.get("severity", "warning")), gpus, suspects, start,
        start, words, cause, head.get("job_id"), ratio, None if lasts else end,
    )  # fmt: skip
    return Raised(finding, host)


def _host(node: NodeHistory, labels: Labels) -> Diagnosis | None:
    cause, shortage, rank = (labels.get(key, "") for key in ("host_cause", "shortage", "rank"))
    if cause not in get_args(HostCause) and not rank.isdecimal():
        return None
    return Diagnosis(
        0,
        int(rank) if rank.isdecimal() else None,
        node.gpus[labels["gpu"]].card,
        labels.get("role") == "suspect",
        cast(HostCause, cause) if cause in get_args(HostCause) else None,
        shortage=cast(Shortage, shortage) if shortage in get_args(Shortage) else None,
        node=node.name,
    )


def host_sentence(host: Diagnosis) -> str:
    return cause_text(host, "its rank" if host.rank is None else f"rank {host.rank}")
