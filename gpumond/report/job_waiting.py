"""Nodes whose GPUs all wait: a suspect elsewhere in the job explains it, or none does."""

from collections.abc import Iterator, Sequence

from gpumond.detect.constants import ACROSS_SECONDS, RECENT_SECONDS
from gpumond.model.finding import Finding
from gpumond.report.findings import Holdup
from gpumond.wording.next_steps import by_cause

NO_SUSPECT_ACTION = (
    "Look at the network and at the size of the collectives, with NCCL_DEBUG=INFO, and at uneven "
    "batches, which make ranks take turns to be late. While the job runs, `gpumond why` shows "
    "where its ranks are."
)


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


def waiting_advice(findings: Sequence[Finding], all_wait: bool) -> dict[str, str]:
    """The title and the action for waiting that has no suspect on any of the job's nodes."""
    who = "All of the job's GPUs wait" if all_wait else "Some of the job's GPUs wait"
    if any(one.kind == "waiting" and one.cause == "turns" for one in findings):
        action = by_cause("turns", "") or NO_SUSPECT_ACTION
        return {"title": f"{who}, and the ranks take turns to be late", "action": action}
    return {"title": f"{who}, and none is proven to be the cause", "action": NO_SUSPECT_ACTION}
