"""Corrects the nodes' own findings by what all of the nodes together show."""

from collections.abc import Iterable, Sequence

from gpumond.analysis.advice.slow_hardware import is_site_policy
from gpumond.analysis.run.explained import without_explained_waiting
from gpumond.analysis.run.findings import Holdup
from gpumond.analysis.run.names import GpuRef
from gpumond.analysis.run.summary import Summary
from gpumond.model.evidence import WaitOnNodes
from gpumond.model.finding import Finding

Placed = tuple[str | None, Finding]  # with its node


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
