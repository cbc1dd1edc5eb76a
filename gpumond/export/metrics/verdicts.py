"""The detector's results as metrics."""

from collections.abc import Iterator
from typing import get_args

from gpumond.export.family import GPU, Family, Labelled
from gpumond.model.finding import State
from gpumond.model.snapshot import Snapshot

_STATES: tuple[str, ...] = get_args(State)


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
