"""What to do about one job. It has no clock and does no I/O; each guard is a reason to wait."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from gpumond.history.prometheus.stops import NodeView, Views
from gpumond.model.job import Ending, ScheduledJob
from gpumond.model.stop import Stop
from gpumond.reclaim.policy import Limits, Policy, Trouble
from gpumond.reclaim.records import Warned

FRESH_SECONDS = 120.0  # enough for a scrape each minute
SKEW_SECONDS = 30.0  # between two machines' clocks

Reason = Literal[
    "not_running", "exempt", "no_data", "other_nodes", "simulated", "not_stopped", "stale",
    "other_run", "no_finding", "no_rule", "writing_unknown", "writing", "too_soon", "warn_only",
    "not_requeueable", "notice", "stacks", "too_many", "changed", "no_newer_data",
]  # fmt: skip


class Case(NamedTuple):
    """A job that every one of its nodes shows to have stopped."""

    trouble: Trouble
    stops: Mapping[str, Stop]  # by node; a heterogeneous job's are by node and part
    since: float
    seconds: float  # for which all nodes have seen it so
    limits: Limits
    ending: Ending | None


class Decision(NamedTuple):
    job: ScheduledJob
    step: Literal["warn", "end"] | Reason
    nodes: Sequence[str] = ()  # that the reason is about
    case: Case | None = None
    warned: Warned | None = None  # the warning that counts


def decide(
    job: ScheduledJob, views: Views, policy: Policy, warnings: Sequence[Warned], now: float
) -> Decision:
    if job.state != "running":
        return Decision(job, "not_running")
    if policy.exempt.covers(job):
        return Decision(job, "exempt")
    for reason, nodes in _doubts(job, views, now):
        if nodes:
            return Decision(job, reason, nodes)
    seen = {
        view.node if len(job.parts) == 1 else f"{view.node} ({part.id})": view
        for part in job.parts
        for view in views[part.id]
    }
    hangs = any("hang" in view.findings for view in seen.values())
    if not hangs and not all("idle_allocation" in view.findings for view in seen.values()):
        return Decision(job, "no_finding")
    trouble: Trouble = "hang" if hangs else "idle"
    if not (limits := policy.limits(job, trouble)):
        return Decision(job, "no_rule")
    stops = {node: view.stop for node, view in seen.items() if view.stop}
    since = max(job.start, *(stop.since for stop in stops.values()))
    seconds = min(stop.checked - max(stop.since, job.start) for stop in stops.values())
    case = Case(trouble, stops, since, seconds, limits, limits.ending(job))
    warned = next((one for one in warnings if _counts(one, job, case)), None)
    return Decision(job, *_step(case, warned, policy.quiet, now), case, warned)


def _doubts(job: ScheduledJob, views: Views, now: float) -> Iterator[tuple[Reason, list[str]]]:
    """Each with the nodes that give rise to it."""
    for part in job.parts:
        own: list[NodeView] = views.get(part.id, [])
        names = [view.node for view in own]
        stops = [(view.node, view.stop) for view in own if view.stop]
        yield "no_data", sorted(set(part.nodes) - set(names)) if part.nodes else ["its nodes"]
        yield "other_nodes", [n for n in names if n not in part.nodes or names.count(n) > 1]
        yield "simulated", [view.node for view in own if view.simulated]
        yield "not_stopped", [view.node for view in own if not view.stop]
        ages = [(node, now - stop.checked) for node, stop in stops]
        yield "stale", [node for node, age in ages if not -SKEW_SECONDS <= age <= FRESH_SECONDS]
        owner = "", job.user, str(job.uid)  # hidden, by name or by number
        yield "other_run", [view.node for view in own if view.user not in owner]
        yield "other_run", [node for node, stop in stops if stop.since < job.start - SKEW_SECONDS]


def _counts(warned: Warned, job: ScheduledJob, case: Case) -> bool:
    """It is about this run and this stop, and announced what would now be done."""
    same = (warned.run, warned.trouble, warned.ending) == (job.run, case.trouble, case.ending)
    # The second's leeway is for rounding. The next stop begins only after this one was checked.
    return same and case.since <= warned.since + 1


def _step(
    case: Case, warned: Warned | None, quiet: float, now: float
) -> tuple[Literal["warn", "end"] | Reason, list[str]]:
    recent = {n: s for n, s in case.stops.items() if s.checked - s.quiet_since < quiet}
    if nodes := [node for node, stop in recent.items() if stop.sign == "unknown"]:
        return "writing_unknown", nodes
    if nodes := [node for node, stop in recent.items() if stop.sign]:
        return "writing", nodes
    if recent or case.seconds < case.limits.warn_after:
        return "too_soon", []
    if not warned:
        return "warn", []
    if not case.ending or not case.limits.end_after:
        return "not_requeueable" if case.limits.action else "warn_only", []
    promised = max(warned.deadline, warned.time + case.limits.notice)
    if now < promised or case.seconds < case.limits.end_after:
        return "notice", []
    if nodes := [node for node, stop in case.stops.items() if stop.stacks == "pending"]:
        return "stacks", nodes
    return "end", []
