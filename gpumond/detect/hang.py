"""A job that reads busy and does nothing."""

from collections.abc import Sequence
from typing import NamedTuple

from gpumond.detect.history import Window
from gpumond.detect.track import ENOUGH, UNBROKEN, Track

_FLAT = 0.04  # power's deviation over its mean; a spinning kernel has 0.002, work in steps 0.03 up
_SPARSE_SECONDS = 60  # beyond which a whole spell of work between two checkpoints can be missed
_ACQUAINTED = 30  # sparse readings in which a job's recurring pauses would have shown
_MOST_READINGS = 150  # what five minutes give at the default interval


class Standstill(NamedTuple):
    start: float
    spinning: list[Track]
    silent: list[Track]  # at rest, or not answering

    @property
    def odd_ones(self) -> list[Track]:
        if len(self.silent) <= len(self.spinning):
            return self.silent
        rested = all(track.has_worked or track.memory_used for track in self.silent)
        return self.spinning if rested else []


def find_standstill(tracks: Sequence[Track]) -> Standstill | None:
    """Whether, in the last bucket, some GPUs only spun and none worked."""
    spinning = [track for track in tracks if track.mode == "spinning" and not track.gpu.fault]
    if not spinning:
        return None
    silent = []
    for track in tracks:
        if track.gpu.fault not in (None, "denied"):
            silent.append(track)
        elif track.mode in ("active", "unknown") or _works_unseen(track, spinning):
            return None
        elif track.mode != "spinning":
            silent.append(track)
    since = [max(track.mode_since, track.worked_unseen) for track in spinning]
    since += [track.unused_since for track in silent if not track.gpu.fault]
    return Standstill(max(since), spinning, silent)


def is_hang(standstill: Standstill, hang_after: float) -> bool:
    for track in standstill.spinning:
        window = track.history.last(hang_after, ENOUGH, not_before=standstill.start)
        lasted = track.history.edges[-1] - standstill.start
        if window is None or lasted < hang_after or window.samples < ENOUGH:
            return False
        if window.busy < UNBROKEN or _may_be_checkpoints(track, window):
            return False
        if window.memory is None and not (
            track.is_far_below_peak(window.watts)
            and window.watts_variance <= (_FLAT * window.watts) ** 2
        ):
            return False
    return True


def _may_be_checkpoints(track: Track, window: Window) -> bool:
    """Sparse readings can land in one checkpoint after another, so outlast any such run."""
    if track.mode_samples < min(ENOUGH + 2 * track.longest_pause_samples, _MOST_READINGS):
        return True
    sparse = window.seconds > _SPARSE_SECONDS * window.samples
    return sparse and len(track.history.edges) <= _ACQUAINTED


def _works_unseen(track: Track, spinning: Sequence[Track]) -> bool:
    """Short bursts of work can fall between readings of utilization, but they show in power."""
    alike = [peer.watts or 0 for peer in spinning if peer.make == track.make]
    return track.mode == "idle" and bool(alike) and (track.watts or 0) > 1.25 * max(alike)
