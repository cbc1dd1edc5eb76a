"""What the detector makes of the readings."""

from collections.abc import Iterator
from typing import get_args

from gpumond.export.family import Family
from gpumond.export.metrics.labels import GPU, Labelled, gpu_labels
from gpumond.model.finding import Severity, State
from gpumond.model.snapshot import Snapshot

_STATES: tuple[str, ...] = get_args(State)
_SEVERITIES: tuple[str, ...] = get_args(Severity)


def verdicts(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
    states, waiting, findings, _ = snapshot.verdict
    yield Family(
        "gpumond_gpu_state",
        "1 for the state that the GPU is in: idle, working, waiting or unknown.",
        (*GPU, "state"),
        [
            ((*labels, state), int(state == states.get(gpu.card.key, "unknown")))
            for labels, gpu in gpus
            for state in _STATES
        ],
    )
    yield Family(
        "gpumond_gpu_waiting_ratio",
        "Estimated share of the recent time in which the GPU read busy but waited.",
        GPU,
        [(labels, waiting[gpu.card.key]) for labels, gpu in gpus if gpu.card.key in waiting],
    )
    worst = {
        (
            *gpu_labels(card),
            finding.kind,
            finding.job_id or "",
            "suspect" if card in finding.suspects else "affected",
        ): finding.severity
        for finding in sorted(findings, key=lambda finding: _SEVERITIES.index(finding.severity))
        for card in (*finding.gpus, *finding.suspects)
    }
    yield Family(
        "gpumond_finding",
        "1 while a finding lasts, for each GPU that is its suspect or is affected.",
        (*GPU, "kind", "job_id", "role", "severity"),
        [((*labels, severity), 1) for labels, severity in worst.items()],
    )
