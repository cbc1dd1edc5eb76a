"""Warns that a difference between two runs may not come from the change that was made."""

from collections import Counter
from collections.abc import Iterator

from gpumond.analysis.figures import RunFigures, traced_ranks
from gpumond.model.text import count

MAX_UNKNOWN_SHARE = 0.05  # as much as the noise in a time or an energy
_DIFFER = "The runs are not alike: {} before, and {} after."


def unlike(before: RunFigures, after: RunFigures) -> Iterator[str]:
    runs = {"before": before, "after": after}
    if simulated := [side for side, run in runs.items() if run["simulated"]]:
        which = "Both runs are" if simulated[1:] else f"The run {simulated[0]} is"
        yield f"{which} simulated, not read from real GPUs."
    old, new = (Counter(gpu["model"] for gpu in run["gpus"]) for run in (before, after))
    if old and new and (old.total() != new.total() or (None not in old | new and old != new)):
        yield _DIFFER.format(_gpus(old), _gpus(new))
    if old and new and len(before["nodes"]) != len(after["nodes"]):
        yield _DIFFER.format(count(len(before["nodes"]), "node"), len(after["nodes"]))
    for key, lacking in ("gpus", "GPU readings"), ("trace", "trace"):
        if len(sides := [side for side, run in runs.items() if not run.get(key)]) == 1:
            yield f"The run {sides[0]} has no {lacking}, so what needs that is not compared."
    ranks = len(traced_ranks(before)), len(traced_ranks(after))
    if all(ranks) and ranks[0] != ranks[1]:
        yield _DIFFER.format(f"traces of {count(ranks[0], 'rank')}", f"of {ranks[1]}")
    for side, run in runs.items():
        unknown, seconds = run["total"]["unknown_seconds"], run["total"]["seconds"]
        if unknown > MAX_UNKNOWN_SHARE * seconds:
            yield f"{unknown / seconds:.0%} of the run {side} was not observed."


def _gpus(models: Counter[str | None]) -> str:
    return " and ".join(count(n, "GPU") + f" ({m})" * bool(m) for m, n in models.items())
