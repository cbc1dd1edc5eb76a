"""Whether an imbalance has lasted, or recurs, for long enough to be reported."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from gpumond.detect import power
from gpumond.detect.thresholds import Thresholds
from gpumond.detect.track import ENOUGH, Track
from gpumond.detect.waiting import Side, Split, find_split, share_behind

RECENT_SECONDS = 80
_SIGMAS = 4  # tried every bucket for months, so chance must be very remote
_RECURRING_SECONDS = 600
_RECURRING_SHARE = 0.4  # over a half must count and under a fifth must not, wherever a window cuts


class Imbalance(NamedTuple):
    split: Split
    start: float
    recurring: bool


def find_imbalance(tracks: Sequence[Track], thresholds: Thresholds) -> Imbalance | None:
    if _is_rare_pause(tracks, thresholds):
        return None
    return _continuous(tracks, thresholds) or _recurring(tracks, thresholds)


def persists(imbalance: Imbalance, thresholds: Thresholds) -> bool:
    """The test for keeping a finding, which is half as strict as that for raising it."""
    history = next(iter(imbalance.split.waiters)).history
    window = history.last(_RECURRING_SECONDS, 40) if imbalance.recurring else history.last(60, 24)
    least = _RECURRING_SHARE if imbalance.recurring else thresholds.waiting_share
    return window is not None and shows(
        imbalance.split, window.start, window.end, least / 2, thresholds
    )


def shows(split: Split, start: float, end: float, least: float, thresholds: Thresholds) -> bool:
    """Whether, in that time, at least half of the waiters waited for each suspect."""
    waiters, suspects = _between(split.waiters, start, end), _between(split.suspects, start, end)
    return len(suspects) == len(split.suspects) and all(
        2 * sum(share_behind(side, suspect, thresholds.peer_spread) >= least for side in waiters)
        >= len(split.waiters)
        for suspect in suspects
    )


def _continuous(tracks: Sequence[Track], thresholds: Thresholds) -> Imbalance | None:
    least, past_a_pause = thresholds.waiting_share, thresholds.pause + 30
    # Waiters that go on working are in no pause, so a clear case need not outlast one.
    trials = (RECENT_SECONDS, 12, 1.3 * least), (past_a_pause, ENOUGH, least)
    for seconds, samples, share in (*trials, (past_a_pause, 24, least), (past_a_pause, 60, least)):
        sides = _last(tracks, seconds, samples)
        split = find_split(sides, share, thresholds.peer_spread, _SIGMAS)
        if split is None:
            continue
        lead = next(side for side in sides if side.track in split.waiters)
        if lead.window.seconds < seconds - 1 or lead.window.samples < samples:
            continue
        parts = _parts(lead)
        if seconds < past_a_pause and not all(_progresses(split, *part) for part in parts):
            continue
        # A pause must not lift a mild imbalance over the threshold.
        each = least if lead.window.spinning else least / 3
        if all(shows(split, *part, each, thresholds) for part in parts):
            split = _with_accomplices(split, sides, thresholds)
            return Imbalance(split, _onset(split, lead.track, thresholds), _has_paused_again(lead))
    return None


def _recurring(tracks: Sequence[Track], thresholds: Thresholds) -> Imbalance | None:
    if not any(track.mode == "spinning" and track.last_pause for track in tracks):
        return None
    sides = _last(tracks, _RECURRING_SECONDS, 40)
    split = find_split(sides, _RECURRING_SHARE, thresholds.peer_spread, _SIGMAS)
    if split is None:
        return None
    track, window = next(side for side in sides if side.track in split.waiters)
    if window.spinning * window.seconds < 2 * thresholds.pause or window.samples < 20:
        return None
    buckets = pairwise(edge for edge in track.history.edges if edge >= window.start)
    pauses = (start for start, end in buckets if shows(split, start, end, 0.5, thresholds))
    return Imbalance(split, next(pauses, window.start), recurring=True)


def _is_rare_pause(tracks: Sequence[Track], thresholds: Thresholds) -> bool:
    """A long pause like the last, which the job came out of, counts by its share of the time."""
    for track in tracks:
        if track.mode == "spinning" and (last := track.last_pause):
            length, worked = track.mode_seconds, track.mode_since - last.end
            familiar = thresholds.pause <= last.end - last.start >= length / 1.5
            if familiar and length < _RECURRING_SHARE * (length + worked):
                return True
    return False


def _has_paused_again(side: Side) -> bool:
    last = side.track.last_pause
    return last is not None and last.end > side.window.start and side.window.spinning >= 0.25


def _with_accomplices(split: Split, sides: Sequence[Side], thresholds: Thresholds) -> Split:
    """Of two suspects one is proven first. Name both, rather than call the other unaffected."""
    wider = find_split(sides, thresholds.waiting_share, thresholds.peer_spread, _SIGMAS / 2)
    return wider if wider and set(wider.suspects) > set(split.suspects) else split


def _parts(side: Side) -> list[tuple[float, float]]:
    """The first bucket and the last, which no one pause spans, and six stretches between."""
    edges = [edge for edge in side.track.history.edges if edge >= side.window.start]
    inner = edges[1:-1]
    step = max(2, len(inner) // 6)
    return list(pairwise(sorted({edges[0], *inner[:-step:step], *inner[-1:], edges[-1]})))


def _progresses(split: Split, start: float, end: float) -> bool:
    waiters = _between(split.waiters, start, end)
    working = sum(
        not window.spinning
        and ((window.memory or 0) > 0.015 or window.watts > power.highest_floor(track.rating))
        for track, window in waiters
    )
    return 2 * working > len(waiters)


def _onset(split: Split, lead: Track, thresholds: Thresholds) -> float:
    """The moment since which the buckets that show it most outnumber those that do not."""
    score, best, onset = 0, 0, lead.history.edges[-1]
    for end, start in pairwise(reversed(lead.history.edges)):
        score += 1 if shows(split, start, end, thresholds.waiting_share / 2, thresholds) else -1
        if score > best:
            best, onset = score, start
        elif score < best - 6:
            break
    return onset


def _last(tracks: Iterable[Track], seconds: float, samples: int) -> list[Side]:
    return [Side(t, window) for t in tracks if (window := t.history.last(seconds, samples))]


def _between(tracks: Iterable[Track], start: float, end: float) -> list[Side]:
    return [Side(t, window) for t in tracks if (window := t.history.between(start, end))]
