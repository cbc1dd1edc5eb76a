"""Nodes whose GPUs all wait: a suspect elsewhere in the job explains it, or none does."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from gpumond.analysis.run.findings import Holdup
from gpumond.analysis.run.names import GpuRef
from gpumond.detect.constants import ACROSS_SECONDS, RECENT_SECONDS
from gpumond.model.finding import Finding
from gpumond.wording.advice import SEE_THE_WAITS, TAKING_TURNS, WORDING


def waiting_action(turns: bool) -> str:
    """Prometheus has all of the job's nodes, so there are no others to look at."""
    return f"{TAKING_TURNS if turns else WORDING['outside_wait'][1]} {SEE_THE_WAITS}"


def unexplained(
    finding: Finding, holdups: Sequence[Holdup], step: float, end: float
) -> Iterator[Finding]:
    """The parts of a `waiting` finding in which the job had no suspect and did not hang."""
    start, until = finding.start, finding.end or end
    during = [one for one in holdups if one.start < until and one.end > start]
    if not during:
        yield finding
        return
    lag = ACROSS_SECONDS + RECENT_SECONDS + step  # of the rules' verdict behind a node's finding
    for one in sorted(during, key=lambda one: one.start):
        if one.start - start > lag:
            yield finding._replace(start=start, raised=start, end=one.start)
        start = max(start, one.end)
    if until - start > lag:
        yield finding._replace(start=start, raised=start)


def shared_waits(findings: Sequence[tuple[str | None, Finding]], end: float) -> tuple[Holdup, ...]:
    """The `waiting` findings, with those that overlap in time as one."""
    groups: list[list[Holdup]] = []
    for node, one in sorted(findings, key=lambda pair: pair[1].start):
        if one.kind == "waiting" and one.waiting_ratio:
            if not groups or one.start >= max(wait.end for wait in groups[-1]):
                groups.append([])
            refs = tuple(GpuRef(node, card) for card in one.gpus)
            wait = Holdup((), refs, one.start, one.end or end, one.waiting_ratio, one.cause)
            groups[-1].append(wait)
    return tuple(
        Holdup(
            (),
            tuple(dict.fromkeys(ref for wait in group for ref in wait.refs)),
            group[0].start,
            max(wait.end for wait in group),
            fmean(wait.waiting_ratio for wait in group),
            next((wait.cause for wait in group if wait.cause), None),
        )
        for group in groups
    )
