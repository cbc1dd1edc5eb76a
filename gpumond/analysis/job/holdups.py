"""Whom a job waited for, as its nodes and the recording rules judged. Nothing is judged here."""

from collections.abc import Container, Iterable, Iterator, Sequence
from statistics import fmean

from gpumond.analysis.job.findings import across_nodes
from gpumond.analysis.run.findings import Holdup
from gpumond.analysis.run.names import GpuRef
from gpumond.analysis.run.summary import Summary
from gpumond.detect.constants import RECENT_SECONDS
from gpumond.history.prometheus.client import Point
from gpumond.history.prometheus.job_history import BREAK_SECONDS, JobHistory
from gpumond.history.prometheus.job_runs import unbroken
from gpumond.history.prometheus.promql import Labels
from gpumond.model.finding import IMBALANCES
from gpumond.model.grouping import grouped

# The rules' verdict is noise if it is shorter than both. Their alert waits about as long.
BLIP_SECONDS, BLIP_SHARE = 60, 0.05


def with_holdups(summary: Summary, history: JobHistory, end: float, share: float) -> Summary:
    """`share` is the least waiting that counts. It stands in for a ratio that Prometheus lacks."""
    gpus = [GpuRef(node.name, gpu.card) for node in history.nodes for gpu in node.gpus.values()]

    def own(kinds: Container[str]) -> Iterator[Holdup]:
        for node, f in summary.findings:
            if f.kind in kinds:
                suspects = tuple(GpuRef(node, card) for card in f.suspects)
                waiters = tuple(GpuRef(node, card) for card in f.gpus if card not in f.suspects)
                ratio = f.waiting_ratio or share
                yield Holdup(suspects, waiters, f.start, f.end or end, ratio, f.cause, f.processes)

    ruled_hangs, waits = list(_named(history, ["hang"])), list(own(["waiting"]))
    hangs = [
        _with_ruled_suspects(hang._replace(waiting_ratio=1, cause=None), ruled_hangs, gpus)
        for hang in _merged(own(["hang"]))
    ]
    ruled = list(_ruled(history, gpus, share)) if len(history.nodes) > 1 else []
    on_nodes = [_with_other_nodes(one, [*waits, *ruled]) for one in own(IMBALANCES)]
    unseen = (one for one in ruled if not any(_overlap(one, o) for o in (*on_nodes, *hangs)))
    across = [_until(hangs, _backdated(one, history)) for one in unseen]
    found = (pair for one in across for pair in across_nodes(one, history.run.job_id, end))
    return summary._replace(
        findings=(*summary.findings, *found),
        holdups=(*(_until(hangs, one) for one in on_nodes), *across),
        hangs=tuple(hangs),
        waits=tuple(_merged(waits)),
    )


def _overlap(a: Holdup, b: Holdup) -> bool:
    return a.overlap(b.start, b.end) > a.seconds / 2


def _merged(found: Iterable[Holdup]) -> Iterator[Holdup]:
    """Each node reports the job's one hang or wait, so those that overlap in time become one."""
    groups: list[list[Holdup]] = []
    for one in sorted(found, key=lambda one: one.start):
        if not groups or one.start >= max(other.end for other in groups[-1]):
            groups.append([])
        groups[-1].append(one)
    for group in groups:
        yield Holdup(
            tuple(dict.fromkeys(ref for one in group for ref in one.suspects)),
            tuple(dict.fromkeys(ref for one in group for ref in one.waiters)),
            group[0].start,
            max(one.end for one in group),
            fmean(one.waiting_ratio for one in group),
            next((one.cause for one in group if one.cause), None),
            tuple(process for one in group for process in one.processes),
        )


def _with_other_nodes(one: Holdup, others: Iterable[Holdup]) -> Holdup:
    """Adds the GPUs that their own node, or the rules, found to wait at the same time."""
    during = (other for other in others if _overlap(one, other) or _overlap(other, one))
    more = (ref for other in during for ref in other.waiters if ref not in one.suspects)
    return one._replace(waiters=tuple(dict.fromkeys([*one.waiters, *more])))


def _with_ruled_suspects(hang: Holdup, ruled: Iterable[Holdup], gpus: Sequence[GpuRef]) -> Holdup:
    """The rules name other suspects than the nodes do only if the whole job stands still."""
    suspects = {ref for one in ruled if _overlap(one, hang) for ref in one.suspects}
    if not 0 < len(suspects) < len(gpus) or suspects == set(hang.suspects):
        return hang
    # A node leaves the GPUs that were never used out of its hang.
    nodes, hung = {ref.node for ref in hang.refs}, {*hang.refs, *suspects}
    return _among([ref for ref in gpus if ref in hung or ref.node not in nodes], hang, suspects)


def _until(hangs: list[Holdup], one: Holdup) -> Holdup:
    """An imbalance that turns into a hang ends there, so that the time counts once."""
    starts = (hang.start for hang in hangs if one.start < hang.start < one.end <= hang.end)
    return one._replace(end=min(starts, default=one.end))


def _backdated(one: Holdup, history: JobHistory) -> Holdup:
    """If the first scrapes already show it, estimate its start from the waiting counters."""
    if one.start > history.run.first + RECENT_SECONDS or not one.waiting_ratio:
        return one
    waiting = {ref.node for ref in one.waiters}
    starts = [
        max(n.start, one.end - n.figures["waiting"] / len(n.gpus) / one.waiting_ratio)
        for n in history.nodes
        if n.name in waiting and "waiting" in n.figures
    ]
    return one._replace(start=min([one.start, *starts]))


def _ruled(history: JobHistory, gpus: Sequence[GpuRef], share: float) -> Iterator[Holdup]:
    """The imbalances that the recording rules found."""
    least = min(BLIP_SECONDS, BLIP_SHARE * (history.run.last - history.run.first))
    joined: list[Holdup] = []  # a slow node's GPUs are seldom all named at the same moment
    for one in sorted(_named(history, IMBALANCES), key=lambda one: -one.seconds):
        same = next((o for o in joined if o.cause == one.cause and _overlap(o, one)), None)
        if same:
            joined[joined.index(same)] = same._replace(suspects=same.suspects + one.suspects)
        elif one.seconds > least:
            joined.append(one)
    series = _series(history, "waited_for")
    ratios = grouped((ref, point) for ref, _, points in series for point in points)
    for one in joined:
        own = [v for ref in one.suspects for t, v in ratios[ref] if one.start < t <= one.end]
        yield _among(gpus, one._replace(waiting_ratio=fmean(own or [share])), set(one.suspects))


def _named(history: JobHistory, kinds: Container[str]) -> Iterator[Holdup]:
    """Each time that the recording rules named a GPU, by any of the servers that ran them."""
    times = grouped(
        ((ref, labels.get("cause")), time)
        for ref, labels, points in _series(history, "holdup")
        for time, _ in points
        if labels["kind"] in kinds
    )
    for (ref, cause), each in times.items():
        for first, last in unbroken(each, max(BREAK_SECONDS, history.step)):
            yield Holdup((ref,), (), first - history.step, min(last, history.run.last), 0, cause)


def _series(history: JobHistory, key: str) -> Iterator[tuple[GpuRef, Labels, list[Point]]]:
    for node in history.nodes:
        for labels, points in node.events[key]:
            yield GpuRef(node.name, node.gpus[labels["gpu"]].card), labels, points


def _among(gpus: Sequence[GpuRef], one: Holdup, suspects: Container[GpuRef]) -> Holdup:
    """All the other GPUs wait."""
    return one._replace(
        suspects=tuple(ref for ref in gpus if ref in suspects),
        waiters=tuple(ref for ref in gpus if ref not in suspects),
    )
