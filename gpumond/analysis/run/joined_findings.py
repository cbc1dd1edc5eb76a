"""Corrects the nodes' own findings by what all of the nodes together show."""

from collections.abc import Iterable, Iterator, Sequence

from gpumond.analysis.advice.slow_hardware import is_site_policy, slow_gpus
from gpumond.analysis.run.findings import Holdup
from gpumond.analysis.run.names import GpuRef
from gpumond.analysis.run.summary import Summary
from gpumond.detect.constants import ACROSS_SECONDS, RECENT_SECONDS
from gpumond.model.evidence import WaitOnNodes
from gpumond.model.finding import Finding

Placed = tuple[str | None, Finding]  # with its node
# A suspect on another node is named this much later than the waiting shows. A long job's history
# is read in coarse steps, which adds a share of the run.
LAG_SECONDS, LAG_SHARE = ACROSS_SECONDS + RECENT_SECONDS, 0.01


def with_slow_hardware(summary: Summary, wide: Iterable[Placed]) -> Summary:
    """Adds the `throttled` warnings that only a comparison with the job's other nodes gives.

    A node on which all cards are capped takes that for policy, and the warning replaces its note.
    """
    findings, gpus = list(summary.findings), {gpu.ref: gpu for gpu in summary.gpus}
    for node, finding in wide:
        if finding.severity == "info" or not (gpu := gpus.get(GpuRef(node, finding.gpus[0]))):
            continue
        own = [
            (at, one)
            for at, one in findings
            if (at, one.kind, one.gpus) == (node, finding.kind, finding.gpus)
            and one.start <= _end(summary, finding)
            and finding.start <= _end(summary, one)
        ]
        job = [each for each in summary.gpus if each.job == gpu.job]
        if all(one.severity == "info" for _, one in own) and not is_site_policy(finding, job):
            # The detector across nodes knows a job by a name of ours, and not always by its id.
            job_id = finding.job_id if finding.job_id and " " not in finding.job_id else None
            findings = [pair for pair in findings if pair not in own]
            findings.append((node, finding._replace(job_id=job_id)))
    return summary._replace(findings=tuple(findings))


def with_waits_once(summary: Summary) -> Summary:
    """Drops the waiting that a suspect explains, and lists that of several nodes as one finding."""
    summary = without_explained_waiting(summary)
    findings = [(node, one) for node, one in summary.findings if one.kind != "waiting"]
    own = [(node, one) for node, one in summary.findings if one.kind == "waiting"]
    for wait in summary.waits:
        parts = [
            (node, one)
            for node, one in own
            if GpuRef(node, one.gpus[0]) in wait.refs
            and wait.overlap(one.start, _end(summary, one))
        ]
        own = [pair for pair in own if pair not in parts]
        findings += [_as_one(wait, parts)] if len(parts) > 1 else parts
    return summary._replace(findings=tuple(findings))


def without_explained_waiting(summary: Summary) -> Summary:
    """Takes out of the waiting with no suspect the time that another node's finding explains."""

    def parts(node: str | None, finding: Finding) -> Iterator[Finding]:
        waiter, until = GpuRef(node, finding.gpus[0]), _end(summary, finding)
        for start, end in _unexplained(summary, waiter, finding.start, until):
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
    during = (one for one in (*summary.holdups, *summary.hangs) if one.overlap(start, end))
    causes = [one for one in during if own.intersection(one.refs)]
    parts = []
    for one in sorted(causes, key=lambda one: one.start):
        parts.append((start, one.start))
        start = max(start, one.end)
    least = min(half, LAG_SECONDS + LAG_SHARE * ((summary.end or 0) - (summary.start or 0)))
    return [(a, b) for a, b in [*parts, (start, end)] if b - a >= least]


def _end(summary: Summary, finding: Finding) -> float:
    return finding.end or summary.end or finding.start


def _as_one(wait: Holdup, parts: Sequence[Placed]) -> Placed:
    """It stays with the first node, and its evidence names the GPUs of all."""
    node, first = parts[0]
    return node, first._replace(
        start=wait.start,
        end=None if any(one.end is None for _, one in parts) else wait.end,
        evidence=WaitOnNodes(wait.seconds, wait.refs),
        cause=wait.cause,
        waiting_ratio=wait.waiting_ratio,
    )
