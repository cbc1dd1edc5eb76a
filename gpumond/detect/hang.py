"""A job that reads busy and does nothing."""

from collections.abc import Sequence
from typing import NamedTuple

from gpumond.detect.track import ENOUGH, Track

_FLAT = 0.04  # power's deviation over its mean; a spinning kernel has 0.002, work in steps 0.03 up
_UNBROKEN = 0.985  # a kernel that never ends reads 99 or 100%; less means that kernels do end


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
    since = [track.mode_since for track in spinning]
    since += [track.unused_since for track in silent if not track.gpu.fault]
    return Standstill(max(since), spinning, silent)


def is_hang(standstill: Standstill, hang_after: float) -> bool:
    for track in standstill.spinning:
        window = track.history.last(hang_after, ENOUGH, not_before=standstill.start)
        # Sparse readings can land in one checkpoint after another, so outlast any such run.
        needed = min(max(ENOUGH, 3 * track.longest_pause_samples), 30)
        lasted = track.history.edges[-1] - standstill.start
        if window is None or lasted < hang_after or track.mode_samples < needed:
            return False
        if window.busy < _UNBROKEN:
            return False
        if window.memory is None and not (
            track.is_far_below_peak(window.watts)
            and window.watts_variance <= (_FLAT * window.watts) ** 2
        ):
            return False
    return True


def _works_unseen(track: Track, spinning: Sequence[Track]) -> bool:
    """Short bursts of work can fall between readings of utilization, but they show in power."""
    alike = [peer.watts or 0 for peer in spinning if peer.make == track.make]
    return track.mode == "idle" and bool(alike) and (track.watts or 0) > 1.25 * max(alike)
