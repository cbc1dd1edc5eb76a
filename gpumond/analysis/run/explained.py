"""Takes out of a run's waiting with no suspect the time that another node's finding explains."""

from collections.abc import Iterator

from gpumond.analysis.advice.slow_hardware import slow_gpus
from gpumond.analysis.run.names import GpuRef
from gpumond.analysis.run.summary import Summary
from gpumond.detect.constants import ACROSS_SECONDS, RECENT_SECONDS
from gpumond.model.finding import Finding

# A suspect on another node is named this much later than the waiting shows. A long job's history
# is read in coarse steps, which adds a share of the run.
LAG_SECONDS, LAG_SHARE = ACROSS_SECONDS + RECENT_SECONDS, 0.01


def without_explained_waiting(summary: Summary) -> Summary:
    def parts(node: str | None, finding: Finding) -> Iterator[Finding]:
        until = finding.end or summary.end or finding.start
        for start, end in _unexplained(
            summary, GpuRef(node, finding.gpus[0]), finding.start, until
        ):
            part = finding._replace(start=start, raised=max(start, min(finding.raised, end)))
            yield part if end == until else part._replace(end=end)

    return summary._replace(
        findings=tuple(
            (node, part)
            for node, one in summary.findings
            for part in (parts(node, one) if one.kind == "waiting" else [one])
        ),
        waits=tuple(
            wait._replace(start=start, end=end)
            for wait in summary.waits
            for start, end in _unexplained(summary, wait.refs[0], wait.start, wait.end)
        ),
    )


def _unexplained(
    summary: Summary, waiter: GpuRef, start: float, end: float
) -> list[tuple[float, float]]:
    """The parts of this time in which the waiter's job had no hang, late rank or slow GPU."""
    job = next((gpu.job for gpu in summary.gpus if gpu.ref == waiter), None)
    own = {gpu.ref for gpu in summary.gpus if gpu.job == job}
    running = own - {ref for wait in summary.waits for ref in wait.refs}
    half = (end - start) / 2
    if any(s.waited and s.seconds > half and running >= set(s.refs) for s in slow_gpus(summary)):
        return []
    causes = [
        one
        for one in (*summary.holdups, *summary.hangs)
        if one.overlap(start, end) and own.intersection(one.refs)
    ]
    parts = []
    for one in sorted(causes, key=lambda one: one.start):
        parts.append((start, one.start))
        start = max(start, one.end)
    least = min(half, LAG_SECONDS + LAG_SHARE * ((summary.end or 0) - (summary.start or 0)))
    return [(a, b) for a, b in [*parts, (start, end)] if b - a >= least]
