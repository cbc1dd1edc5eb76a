"""The time split, step time and FLOP utilization, as every view words them."""

from collections.abc import Iterator, Mapping, Sequence
from math import floor, log10
from typing import Any

from gpumond.model.readings import FLOPS, STEP
from gpumond.model.shares import SHOWN, shares
from gpumond.model.text import count, size, span
from gpumond.wording.terminal import optional

percent = "{:.0%}".format


def notes(busy: bool, step: bool) -> list[str]:
    """Explain these two words, where a view uses them."""
    busy_note = "Busy is time in which kernels ran, but work could not be told from waiting."
    step_note = "A step is the period at which a GPU's work repeats, so it may be a micro-batch."
    return [busy_note] * busy + [step_note] * step


def step_number(seconds: float) -> str:
    """0.061, 0.24, 1.31, 12.5: about as many digits as an estimate has."""
    digits = 1 - floor(log10(seconds)) if 0 < seconds < 1 else 2 if seconds < 10 else 1
    return f"{seconds:.{digits}f}"


def step_time(seconds: float) -> str:
    return f"{step_number(seconds)} s"


def brief_time(seconds: float) -> str:
    for unit, length in ("s", 1), ("ms", 1e-3):
        if seconds >= length:
            return f"{seconds / length:.3f} {unit}"
    return f"{seconds * 1e6:.3f} us"


def host_usage(job: Mapping[str, Any], where: str = "") -> Iterator[str]:
    """Sentences on a job's CPU time and host memory. A daemon of release 0.2 gives neither."""
    if (seconds := job.get("cpu_seconds")) is not None:
        allocated = f", with {count(job['cpus'], 'CPU')} allocated" if job["cpus"] else ""
        yield f"CPU time: {span(seconds)}{allocated}."
    if (peak := job.get("host_memory_peak_bytes")) is not None:
        least = "at least " * (job.get("host_memory_source") == "processes")
        most = job["host_memory_limit_bytes"]
        yield f"Peak host memory{where}: {least}{size(peak)}{f' of {size(most)}' if most else ''}."


_PACES = {STEP: ("Step", step_time), FLOPS: ("FLOP util", percent)}


class SplitColumns:
    """A table's columns for these figures. Busy and the pace get one only if a row has them."""

    def __init__(self, rows: Sequence[Mapping[str, Any]]) -> None:
        busy = any("busy" in shares(row) for row in rows)
        self.states = [state for state in SHOWN if busy or state != "busy"]
        self._paces = [name for name in _PACES if any(row.get(name) is not None for row in rows)]
        self.header = [*map(str.title, self.states), *(_PACES[name][0] for name in self._paces)]
        self.notes = notes(busy, STEP in self._paces)

    def cells(self, row: Mapping[str, Any]) -> list[str | None]:
        if split := shares(row):
            split.setdefault("unknown", 0)
        return [
            *(optional(percent, split.get(state)) for state in self.states),
            *(optional(_PACES[name][1], row.get(name)) for name in self._paces),
        ]
