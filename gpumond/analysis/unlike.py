"""Why a difference between two runs may not come from the change that was made."""

from collections import Counter
from typing import NamedTuple

from gpumond.analysis.figures import RunFigures, traced_ranks

MAX_UNKNOWN_SHARE = 0.05  # as much as the noise in a time or an energy


class Unlike(NamedTuple):
    """A run is "before" or "after". A pair has a value of each, and is None where they agree."""

    simulated: list[str]
    models: tuple[Counter[str | None], Counter[str | None]] | None  # how many GPUs of each
    nodes: tuple[int, int] | None
    ranks: tuple[int, int] | None  # in the traces
    without_readings: list[str]
    without_trace: list[str]
    unobserved: dict[str, float]  # the share of each run's time, where it is large


def unlike(before: RunFigures, after: RunFigures) -> Unlike:
    runs = {"before": before, "after": after}
    old, new = (Counter(gpu["model"] for gpu in run["gpus"]) for run in (before, after))
    other_gpus = old.total() != new.total() or (None not in old | new and old != new)
    nodes = len(before["nodes"]), len(after["nodes"])
    ranks = len(traced_ranks(before)), len(traced_ranks(after))
    return Unlike(
        [side for side, run in runs.items() if run["simulated"]],
        (old, new) if old and new and other_gpus else None,
        nodes if old and new and nodes[0] != nodes[1] else None,
        ranks if all(ranks) and ranks[0] != ranks[1] else None,
        [side for side, run in runs.items() if not run["gpus"]],
        [side for side, run in runs.items() if not run["trace"]],
        {
            side: total["unknown_seconds"] / total["seconds"]
            for side, run in runs.items()
            if (total := run["total"])["unknown_seconds"] > MAX_UNKNOWN_SHARE * total["seconds"]
        },
    )
