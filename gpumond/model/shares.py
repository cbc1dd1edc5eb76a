"""A time split as JSON, and as the shares that are shown and compared."""

from collections.abc import Mapping
from typing import Any, TypedDict, cast

from gpumond.model.split import TimeSplit

STATES = TimeSplit._fields
SHOWN = "working", "busy", "waiting", "idle", "unknown"
_LEAST = 0.005  # a smaller share reads as 0%


class TimeSplitJson(TypedDict):
    """How GPU time was spent. If nothing was observed, all but `unknown_seconds` are null."""

    working_seconds: float | None  # a kernel ran, and was not seen to wait
    waiting_seconds: float | None  # a kernel ran, and did no work
    idle_seconds: float | None  # no kernel ran
    unknown_seconds: float  # not observed


class SplitJson(TimeSplitJson):
    unsplit_seconds: float | None  # the part of `working_seconds` that is only known to be busy


def split_json(split: TimeSplit, unsplit: float) -> SplitJson:
    unsplit = round(min(unsplit, split.working), 3)  # other nodes may have shown that it waited
    return cast(
        SplitJson, split.as_json() | {"unsplit_seconds": unsplit if split.observed else None}
    )


def shares(figures: Mapping[str, Any]) -> dict[str, float]:
    """Of the states that were measured. Unknown time is left out where it is next to none.

    Unsplit time is called busy and not working. If nothing else ran, waiting is not known either.
    """
    known = {state: figures[f"{state}_seconds"] for state in STATES}
    if not (whole := sum(seconds or 0 for seconds in known.values())):
        return {}
    parts = {state: seconds / whole for state, seconds in known.items() if seconds is not None}
    optional = ["unknown"]
    if (busy := (figures.get("unsplit_seconds") or 0) / whole) >= _LEAST:
        parts |= {"working": parts["working"] - busy, "busy": busy}
        optional += ["working", "waiting"] if parts["working"] < _LEAST else []
    return {
        state: parts[state]
        for state in SHOWN
        if state in parts and (state not in optional or parts[state] >= _LEAST)
    }
