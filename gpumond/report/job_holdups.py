"""Whom a job waited for: its nodes' own suspects, and those that show only across nodes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from gpumond.detect import constants as c
from gpumond.history.prometheus.job_history import WAITING, GpuHistory, JobHistory
from gpumond.model.finding import IMBALANCES, Finding
from gpumond.model.readings import UTILIZATION
from gpumond.report.findings import Holdup
from gpumond.report.job_findings import spells
from gpumond.report.names import GpuRef

Gpus = dict[GpuRef, GpuHistory]


def holdups(
    history: JobHistory, findings: Sequence[tuple[str | None, Finding]], end: float, share: float
) -> tuple[list[Holdup], list[Holdup]]:
    """The imbalances and the hangs. `share` is the waiting that counts."""
    gpus = {GpuRef(n.name, gpu.card): gpu for n in history.nodes for gpu in n.gpus.values()}
    waits, hangs = [], []
    for node, f in findings:
        suspects = tuple(GpuRef(node, card) for card in f.suspects)
        waiters = tuple(GpuRef(node, card) for card in f.gpus if card not in f.suspects)
        one = Holdup(suspects, waiters, f.start, f.end or end, f.waiting_ratio or share, f.cause)
        if f.kind == "hang":
            hangs.append(one)
        elif f.kind in IMBALANCES:  # GPUs of other nodes that waited meanwhile did so for it too
            others = (
                r for r in gpus if r.node != node and _mean(gpus[r], WAITING, one) >= share / 2
            )
            waits.append(one._replace(waiters=(*waiters, *others)))
    if len(history.nodes) > 1:
        for found in _recorded(history, gpus, share), _by_split(history, gpus, share):
            known = [*waits, *hangs]
            new = (one for one in found if not any(_overlap(one, other) for other in known))
            waits += [_backdated(one, history) for one in new]
    return waits, _joined(hangs, gpus)


def _backdated(one: Holdup, history: JobHistory) -> Holdup:
    """One that the first scrapes saw began as long before as its waiters' counters say."""
    if one.start > history.run.first + c.RECENT_SECONDS:
        return one
    waiting = {ref.node for ref in one.waiters}
    starts = [
        max(n.start, history.run.last - n.figures["waiting"] / len(n.gpus) / one.waiting_ratio)
        for n in history.nodes
        if n.name in waiting and "waiting" in n.figures
    ]
    return one._replace(start=min([one.start, *starts]))


def _overlap(a: Holdup, b: Holdup) -> bool:
    return min(a.end, b.end) - max(a.start, b.start) > a.seconds / 2


def _mean(gpu: GpuHistory, name: str, during: Holdup) -> float:
    values = [v for t, v in gpu.curves.get(name, {}).items() if during.start < t <= during.end + 1]
    return fmean(values) if values else 0


def _joined(hangs: list[Holdup], gpus: Gpus) -> list[Holdup]:
    """Each node finds the job's one hang. Where none has a suspect, a node at rest is."""
    joined: list[Holdup] = []
    for hang in sorted(hangs, key=lambda hang: hang.start):
        if joined and hang.start < (last := joined[-1]).end:
            both = last.suspects + hang.suspects, last.waiters + hang.waiters
            joined[-1] = Holdup(*both, last.start, max(last.end, hang.end), 1, None)
        else:
            joined.append(hang)
    for n, hang in enumerate(joined):
        nodes = {ref.node for ref in hang.refs}
        rest = [
            r for r in gpus if r.node not in nodes and _mean(gpus[r], UTILIZATION, hang) < c.RESTING
        ]
        if not hang.suspects and len(rest) <= len(hang.waiters):
            joined[n] = hang._replace(suspects=tuple(rest))
    return joined


def _recorded(history: JobHistory, gpus: Gpus, share: float) -> Iterator[Holdup]:
    """The verdict of the recording rules, which also see waiting that no node can."""
    named: dict[tuple[float, float, str | None], dict[GpuRef, None]] = defaultdict(dict)
    ratios: dict[GpuRef, list[float]] = defaultdict(list)
    for node in history.nodes:
        for labels, points in node.events["waited_for"]:
            ratios[GpuRef(node.name, node.gpus[labels["gpu"]].card)] += [v for _, v in points]
        for labels, points in node.events["holdup"]:
            ref = GpuRef(node.name, node.gpus[labels["gpu"]].card)
            if labels.get("kind") in IMBALANCES:
                for start, end in spells([time for time, _ in points], history.step):
                    named[start, min(end, history.run.last), labels.get("cause")][ref] = None
    for (start, end, cause), suspects in named.items():
        ratio = fmean([value for ref in suspects for value in ratios[ref]] or [share])
        waiters = tuple(ref for ref in gpus if ref not in suspects)
        if end > start:
            yield Holdup(tuple(suspects), waiters, start, end, ratio, cause)


def _by_split(history: JobHistory, gpus: Gpus, share: float) -> Iterator[Holdup]:
    """Where most of a job waits by its nodes' own account, the GPUs that run and do not wait."""
    shares: dict[float, dict[GpuRef, float]] = defaultdict(dict)
    for ref, gpu in gpus.items():
        for time, value in gpu.curves.get(WAITING, {}).items():
            shares[time][ref] = value
    held_up = {
        time: each
        for time, each in shares.items()
        if 2 * sum(value >= share for value in each.values()) >= len(gpus)
    }
    for start, end in spells(sorted(held_up), history.step):
        steps = [each for time, each in held_up.items() if start < time <= end]
        free = Counter(ref for each in steps for ref, value in each.items() if value < share / 2)
        spell = Holdup((), (), start, end, 0, None)
        busy = {ref: _mean(gpus[ref], UTILIZATION, spell) for ref in gpus}
        suspects = [ref for ref, n in free.items() if 2 * n > len(steps) and busy[ref] > c.IDLE]
        waiters = [ref for ref in gpus if _mean(gpus[ref], WAITING, spell) >= share / 2]
        brief = spell.seconds < min(c.RECENT_SECONDS, (history.run.last - history.run.first) / 2)
        if not suspects or not waiters or brief:
            continue
        usual = fmean(busy[ref] for ref in waiters)
        stalled = [ref for ref in suspects if usual - busy[ref] >= c.STALL_GAP]
        clocks = [
            fmean(gpus[ref].means.get("sm_clock_hertz", 0) for ref in refs)
            for refs in (suspects, waiters)
        ]
        slowed = 0 < clocks[0] < c.SLOW_CLOCK * clocks[1]
        cause = "host_stall" if stalled else "slowed" if slowed else "more_work"
        ratio = fmean(_mean(gpus[ref], WAITING, spell) for ref in waiters)
        yield Holdup(tuple(stalled or suspects), tuple(waiters), start, end, ratio, cause)
