"""The detector's results: states, findings, and what the rules compare across a job's nodes."""

from collections.abc import Iterator
from typing import get_args

from gpumond.export.exposition import GPU, Family, Labelled, gpu_labels, text
from gpumond.model.evidence import XidCount
from gpumond.model.finding import Finding, Severity, State
from gpumond.model.gpu import Card
from gpumond.model.snapshot import Snapshot

_STATES: tuple[str, ...] = get_args(State)
_SEVERITIES: tuple[str, ...] = get_args(Severity)
_FINDING = *GPU, "kind", "job_id", "role", "severity"
_CAUSED = *_FINDING, "cause", "xid", "rank", "host_cause", "shortage"
_PEER_MEASURES = {
    "busy": ("busy_ratio", "Working and waiting time of a job's GPU, as a share of 2 minutes."),
    "watts": ("power_watts", "Its mean power in that time."),
    "memory": ("memory_activity_ratio", "Its mean memory activity in that time."),
    "clock": ("clock_hertz", "Its mean SM clock in that time."),
    "most_waiting": ("most_waiting_ratio", "If it may be waiting: for at most this share."),
    "floor": ("floor_watts", "If it may be waiting: what it draws when it does no work."),
    "paused": ("paused_ratio", "If it may be waiting: the share in pauses, as for checkpoints."),
    "recurring": ("recurring_pauses_ratio", "If pauses recur: their share of 10 minutes."),
    "waiting": ("waiting_ratio", "If its own signals measure it: the share in which it waited."),
}


def verdicts(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
    states = snapshot.verdict.states
    yield Family(
        "gpumond_gpu_time_seconds_total",
        "The GPU's time, split into working, waiting, idle and unknown. The four add up.",
        (*GPU, "state"),
        [
            ((*labels, state), round(seconds, 3))
            for labels, gpu in gpus
            if (split := snapshot.verdict.totals.get(gpu.card.key))
            for state, seconds in zip(split._fields, split, strict=True)
        ],
    )
    yield Family(
        "gpumond_gpu_state",
        "1 for a label of the moment: idle, working, waiting or unknown. Not a share of time.",
        (*GPU, "state"),
        [
            ((*labels, state), int(state == states.get(gpu.card.key, "unknown")))
            for labels, gpu in gpus
            for state in _STATES
        ],
    )
    yield Family(
        "gpumond_gpu_waiting_ratio",
        "Share of the recent time in which the GPU read busy but waited; absent if not known.",
        GPU,
        [(labels, r) for labels, gpu in gpus if (r := snapshot.waiting_ratio(gpu)) is not None],
    )
    yield Family(
        "gpumond_gpu_unsplit",
        "1 while the GPU's work cannot be told from waiting, so that working only means busy.",
        GPU,
        [
            (labels, int(gpu.card.key in snapshot.verdict.unsplit))
            for labels, gpu in gpus
            if gpu.read_at is not None
        ],
    )
    yield Family(
        "gpumond_check_failures_total",
        "Times that one of the detector's checks raised an error, and gave no findings.",
        ("check",),
        [((name,), count) for name, count in snapshot.verdict.failures.items()],
    )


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


def peers(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
    """What the recording rules compare among the GPUs of a job that spans nodes."""
    # A launcher's pid means nothing on another node.
    scheduled = {job.id for job in snapshot.frame.allocation.jobs if job.scheduled}
    found = [
        ((*labels, standing.job_id, text(gpu.card.model)), standing)
        for labels, gpu in gpus
        if (standing := snapshot.verdict.standings.get(gpu.card.key))
        and standing.job_id in scheduled
        and gpu.read_at is not None
    ]
    for field, (name, help) in _PEER_MEASURES.items():
        values = ((labels, getattr(standing, field)) for labels, standing in found)
        samples = [(labels, round(value, 3)) for labels, value in values if value is not None]
        yield Family(f"gpumond_peer_{name}", help, (*GPU, "job_id", "model"), samples)
