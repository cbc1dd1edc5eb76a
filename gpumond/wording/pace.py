"""Step time and FLOP utilization, as every view words them."""

from collections.abc import Iterable, Mapping
from math import floor, log10
from typing import Any

from gpumond.model.readings import FLOPS, STEP

STEP_NOTE = "A step is the period at which a GPU's work repeats, so it may be a micro-batch."
TITLES = {STEP: "Step", FLOPS: "FLOP util"}


def step_number(seconds: float) -> str:
    """0.061, 0.24, 1.31, 12.5: about as many digits as an estimate has."""
    digits = 1 - floor(log10(seconds)) if 0 < seconds < 1 else 2 if seconds < 10 else 1
    return f"{seconds:.{digits}f}"


def columns(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """The names of those of the two figures that some row has."""
    known = {name for row in rows for name in TITLES if row.get(name) is not None}
    return [name for name in TITLES if name in known]


def cell(figures: Mapping[str, Any], name: str) -> str | None:
    if (value := figures.get(name)) is None:
        return None
    return f"{step_number(value)} s" if name == STEP else f"{value:.0%}"
