"""A time split's JSON, as the shares that every view shows."""

from collections.abc import Mapping
from typing import Any

from gpumond.model.split import TimeSplit

STATES = TimeSplit._fields


def shares(figures: Mapping[str, Any]) -> dict[str, float]:
    """Of the states that were measured. Unknown time is left out where it is next to none."""
    known = {state: figures[f"{state}_seconds"] for state in STATES}
    whole = sum(seconds or 0 for seconds in known.values())
    return {
        state: seconds / whole
        for state, seconds in known.items()
        if whole and seconds is not None and (state != "unknown" or seconds >= 0.005 * whole)
    }
