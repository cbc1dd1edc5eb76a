"""Why a difference between two runs may not come from the change that was made."""

from collections import Counter
from collections.abc import Iterator

from gpumond.model.text import count
from gpumond.views.document import Json

MAX_UNKNOWN_SHARE = 0.05  # as much as the noise in a time or an energy


def warnings(before: Json, after: Json) -> Iterator[str]:
    sides = {"before": before, "after": after}
    if simulated := [name for name, report in sides.items() if report["simulated"]]:
        which = "Both runs are" if simulated[1:] else f"The run {simulated[0]} is"
        yield f"{which} simulated, not read from real GPUs."
    if before["gpus"] and after["gpus"]:
        yield from _hardware(before, after)
    for key, lacking in ("gpus", "GPU readings"), ("trace", "trace"):
        if len(without := [name for name, report in sides.items() if not report[key]]) == 1:
            yield f"The run {without[0]} has no {lacking}, so what needs that is not compared."
    old, new = (len((r.get("trace_ranks") or {}).get("ranks", ())) for r in (before, after))
    if old and new and old != new:
        yield f"The runs are not alike: traces of {count(old, 'rank')} before, and of {new} after."
    for name, report in sides.items():
        total = report["total"]
        if (unknown := total["unknown_seconds"] or 0) > MAX_UNKNOWN_SHARE * total["seconds"]:
            yield f"{unknown / total['seconds']:.0%} of the run {name} was not observed."
    if {*after["unchecked"]} - {*before["unchecked"]}:
        yield (
            "Something could not be judged in the run after, so a finding or advice may be gone "
            "only for want of readings. Its own report says what."
        )


def _hardware(before: Json, after: Json) -> Iterator[str]:
    old, new = (Counter(gpu["model"] for gpu in report["gpus"]) for report in (before, after))
    named = None not in old and None not in new
    if old.total() != new.total() or (named and old != new):
        yield f"The runs are not alike: {_gpus(old)} before, and {_gpus(new)} after."
    if (nodes := len(before["nodes"])) != len(after["nodes"]):
        yield (
            f"The runs are not alike: {count(nodes, 'node')} before, and {len(after['nodes'])} "
            "after."
        )


def _gpus(models: Counter[str | None]) -> str:
    return " and ".join(
        count(number, "GPU") + (f" ({model})" if model else "") for model, number in models.items()
    )
