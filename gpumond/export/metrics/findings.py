"""Findings as metrics: which GPUs have one now, and each one's cause and times."""

from collections.abc import Iterator
from typing import get_args

from gpumond.export.family import GPU, Family, Labelled, gpu_labels, text
from gpumond.model.evidence import XidCount
from gpumond.model.finding import Finding, Severity
from gpumond.model.gpu import Card
from gpumond.model.snapshot import Snapshot

_SEVERITIES: tuple[str, ...] = get_args(Severity)
_FINDING = *GPU, "kind", "job_id", "role", "severity"
_CAUSED = *_FINDING, "cause", "xid", "rank", "host_cause", "shortage"


def findings(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
    lasting, offset = snapshot.verdict.findings, snapshot.clock_offset
    worst = {
        _subject(finding, card): finding.severity
        for finding in sorted(lasting, key=lambda finding: _SEVERITIES.index(finding.severity))
        for card in (*finding.gpus, *finding.suspects)
    }
    yield Family(
        "gpumond_finding",
        "1 while a finding lasts, for each GPU that is its suspect or is affected.",
        _FINDING,
        [((*labels, severity), 1) for labels, severity in worst.items()],
    )
    # Of two with the same labels, the one that lasts is given.
    latest = {
        (*_subject(finding, card), finding.severity, *_cause(finding, card)): finding
        for finding in (*_ended(snapshot), *lasting)
        for card in (*finding.gpus, *finding.suspects)
    }.items()
    yield Family(
        "gpumond_finding_start_timestamp_seconds",
        "When the finding began, with its cause. A job's last of each kind stays with the job.",
        _CAUSED,
        [(labels, round(one.start + offset)) for labels, one in latest],
    )
    yield Family(
        "gpumond_finding_end_timestamp_seconds",
        "When a job's finding ended. Absent while it lasts.",
        _CAUSED,
        [(labels, round(one.end + offset)) for labels, one in latest if one.end is not None],
    )
    yield Family(
        "gpumond_finding_waiting_ratio",
        "The share of their time for which the finding's affected GPUs wait.",
        _CAUSED,
        [(labels, round(r, 4)) for labels, one in latest if (r := one.waiting_ratio) is not None],
    )


def _ended(snapshot: Snapshot) -> Iterator[Finding]:
    """So that one which no scrape saw while it lasted still reaches Prometheus."""
    for usage in snapshot.usage:
        for finding in usage.findings:
            end = usage.end if finding.end is None else finding.end
            if end is not None:
                yield finding._replace(end=end)


def _subject(finding: Finding, card: Card) -> tuple[str, ...]:
    role = "suspect" if card in finding.suspects else "affected"
    return *gpu_labels(card), finding.kind, text(finding.job_id), role


def _cause(finding: Finding, card: Card) -> tuple[str, ...]:
    xid = finding.evidence.code if isinstance(finding.evidence, XidCount) else None
    blamed = card in (finding.suspects or finding.gpus)
    ranks = [
        one
        for one in finding.processes
        if (one.suspect or one.cause) and (one.gpu.key == card.key if one.gpu else blamed)
    ]
    rank = max(ranks, key=lambda one: (one.suspect, one.cause is not None), default=None)
    host = (rank.rank, rank.cause, rank.shortage) if rank else (None, None, None)
    return tuple(map(text, (finding.cause, xid, *host)))
