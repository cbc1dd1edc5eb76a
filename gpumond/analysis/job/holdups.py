"""Whom a job waited for: its nodes' own suspects, and those that show only across nodes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterator, Sequence
from statistics import fmean

from gpumond.analysis.job.findings import spells
from gpumond.analysis.run.findings import Holdup
from gpumond.analysis.run.names import GpuRef
from gpumond.detect import constants as c
from gpumond.history.prometheus.client import Point
from gpumond.history.prometheus.job_history import WAITING, GpuHistory, JobHistory
from gpumond.history.prometheus.labels import Labels
from gpumond.model.finding import IMBALANCES, Finding
from gpumond.model.readings import CLOCK, LIMIT, POWER, UTILIZATION

# The rules' verdict is noise if it is shorter than both. Their alert waits about as long.
BLIP_SECONDS, BLIP_SHARE = 60, 0.05

Gpus = dict[GpuRef, GpuHistory]


def holdups(
    history: JobHistory, findings: Sequence[tuple[str | None, Finding]], end: float, share: float
) -> tuple[list[Holdup], list[Holdup], list[Holdup]]:
    """The nodes' imbalances, those across nodes, and the hangs. `share` is waiting that counts."""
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
            one = one._replace(waiters=(*waiters, *others))
            waits.append(one if f.cause else _backdated(one, history))  # gpumond 0.1 gives no start
    wide: list[Holdup] = []
    if len(history.nodes) > 1:
        # Slow hardware is named at far less waiting than other causes are.
        mild = (one for one in _by_split(history, gpus, share / 3) if one.cause == "slowed")
        for found in _recorded(history, gpus, share), _by_split(history, gpus, share), mild:
            known = [*waits, *wide, *hangs]
            new = (one for one in found if not any(_overlap(one, other) for other in known))
            wide += [_backdated(one, history) for one in new]
    hangs = _joined(hangs, gpus, list(_named(history, ["hang"])))
    return [_until(hangs, one) for one in waits], [_until(hangs, one) for one in wide], hangs


def _until(hangs: list[Holdup], one: Holdup) -> Holdup:
    """An imbalance that turns into a hang ends there, so that the time counts once."""
    starts = (hang.start for hang in hangs if one.start < hang.start < one.end <= hang.end)
    return one._replace(end=min(starts, default=one.end))


def _backdated(one: Holdup, history: JobHistory) -> Holdup:
    """One that the first scrapes saw began as long before as its waiters' counters say."""
    if one.start > history.run.first + c.RECENT_SECONDS or not one.waiting_ratio:
        return one
    waiting = {ref.node for ref in one.waiters}
    starts = [
        max(n.start, one.end - n.figures["waiting"] / len(n.gpus) / one.waiting_ratio)
        for n in history.nodes
        if n.name in waiting and "waiting" in n.figures
    ]
    return one._replace(start=min([one.start, *starts]))


def _overlap(a: Holdup, b: Holdup) -> bool:
    return min(a.end, b.end) - max(a.start, b.start) > a.seconds / 2


def _mean(gpu: GpuHistory, name: str, during: Holdup) -> float:
    values = [v for t, v in gpu.curves.get(name, {}).items() if during.start < t <= during.end + 1]
    return fmean(values) if values else 0


def _joined(hangs: list[Holdup], gpus: Gpus, named: list[Holdup]) -> list[Holdup]:
    """Each node finds the job's one hang. The rules name its suspects, or else the nodes do.

    Where none of them does, a node at rest is the suspect.
    """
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
        ruled = {ref for one in named if _overlap(one, hang) for ref in one.suspects}
        if ruled and len(ruled) < len(gpus):
            involved = {*hang.refs, *rest, *ruled}
            joined[n] = _among([ref for ref in gpus if ref in involved], hang, ruled)
        elif not hang.suspects and len(rest) <= len(hang.waiters):
            joined[n] = hang._replace(suspects=tuple(rest))
    return joined


def _named(history: JobHistory, kinds: Container[str]) -> Iterator[Holdup]:
    """Each time that the recording rules named a GPU, by any of the servers that ran them."""
    times: dict[tuple[GpuRef, str | None], set[float]] = defaultdict(set)
    for ref, labels, points in _series(history, "holdup"):
        if labels.get("kind") in kinds:
            times[ref, labels.get("cause")].update(time for time, _ in points)
    for (ref, cause), each in times.items():
        for start, end in spells(sorted(each), history.step):
            yield Holdup((ref,), (), start, min(end, history.run.last), 0, cause)


def _series(history: JobHistory, key: str) -> Iterator[tuple[GpuRef, Labels, list[Point]]]:
    for node in history.nodes:
        for labels, points in node.events[key]:
            yield GpuRef(node.name, node.gpus[labels["gpu"]].card), labels, points


def _recorded(history: JobHistory, gpus: Gpus, share: float) -> Iterator[Holdup]:
    """The verdict of the recording rules, which also see waiting that no node can."""
    least = min(BLIP_SECONDS, BLIP_SHARE * (history.run.last - history.run.first))
    joined: list[Holdup] = []  # a slow node's GPUs are seldom all named at the same moment
    for one in sorted(_named(history, IMBALANCES), key=lambda one: -one.seconds):
        same = next((o for o in joined if o.cause == one.cause and _overlap(o, one)), None)
        if same:
            joined[joined.index(same)] = same._replace(suspects=same.suspects + one.suspects)
        elif one.seconds > least:
            joined.append(one)
    ratios: dict[GpuRef, list[Point]] = defaultdict(list)
    for ref, _, points in _series(history, "waited_for"):
        ratios[ref] += points
    for one in joined:
        own = [v for ref in one.suspects for t, v in ratios[ref] if one.start < t <= one.end]
        yield _among(gpus, one._replace(waiting_ratio=fmean(own or [share])), set(one.suspects))


def _among(gpus: Collection[GpuRef], one: Holdup, suspects: Container[GpuRef]) -> Holdup:
    """All the other GPUs wait."""
    return one._replace(
        suspects=tuple(ref for ref in gpus if ref in suspects),
        waiters=tuple(ref for ref in gpus if ref not in suspects),
    )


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
        slowed = [ref for ref in suspects if _is_slow(ref, gpus, spell)]
        cause = "host_stall" if stalled else "slowed" if slowed else "more_work"
        ratio = fmean(_mean(gpus[ref], WAITING, spell) for ref in waiters)
        yield Holdup(tuple(stalled or slowed or suspects), tuple(waiters), start, end, ratio, cause)


def _is_slow(ref: GpuRef, gpus: Gpus, during: Holdup) -> bool:
    """As in the rules: a card at its power limit is judged by that limit, others by their clock."""
    gpu = gpus[ref]
    at_limit = _mean(gpu, POWER, during) >= c.AT_LIMIT * gpu.means.get(LIMIT, float("inf"))
    name, lower = (LIMIT, c.LOWERED_LIMIT) if at_limit else (CLOCK, c.LOWER_CLOCK)
    best = max(one.means.get(name, 0) for one in gpus.values() if one.card.model == ref.card.model)
    return _mean(gpu, UTILIZATION, during) >= c.BUSY and 0 < gpu.means.get(name, 0) < lower * best
