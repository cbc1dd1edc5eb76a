"""Each GPU's state and waiting ratio."""

from gpumond.detect import power
from gpumond.detect.thresholds import Thresholds
from gpumond.detect.track import BUSY, Track
from gpumond.detect.waiting import Side, has_fallen, own_share
from gpumond.model.finding import State


def assess(
    track: Track, behind: float | None, thresholds: Thresholds
) -> tuple[State, float | None]:
    """`behind` is the share that it waits for a peer: 0 if it is waited for, None if neither."""
    mode, recent = track.mode, track.recent
    if mode == "spinning":
        return "waiting", 1
    if mode == "idle" or mode == "stuck":
        return "idle", 0
    if mode == "unknown":
        return "unknown", None
    if recent is None:
        return "working", None
    if recent.busy < BUSY:
        return "working", 0
    side = Side(track, recent)
    share = own_share(side) if behind is None else behind
    if share is not None:
        return "waiting" if share >= thresholds.waiting_share else "working", min(share, 1)
    # On power alone, light work and waiting look the same.
    low = track.limit and recent.watts <= power.highest_floor(track.limit)
    return "unknown" if low or has_fallen(side) else "working", None
