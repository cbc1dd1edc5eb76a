"""Whether an imbalance has lasted, or recurs, for long enough to be reported."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from gpumond.detect import power
from gpumond.detect.thresholds import Thresholds
from gpumond.detect.track import ENOUGH, Track
from gpumond.detect.waiting import Side, Split, beyond_chance, find_split, share_behind

RECENT_SECONDS = 80
_SIGMAS = 4  # tried every bucket for months, so chance must be very remote
_RECURRING_SECONDS = 600
_RECURRING_SHARE = 0.4  # over a half must count and under a fifth must not, wherever a window cuts


class Imbalance(NamedTuple):
    split: Split
    start: float
    recurring: bool


def find_imbalance(
    tracks: Sequence[Track], since: float, thresholds: Thresholds
) -> Imbalance | None:
    """Goes by the readings after `since` alone."""
    if _is_rare_pause(tracks, thresholds):
        return None
    return _continuous(tracks, since, thresholds) or _recurring(tracks, since, thresholds)


def persists(imbalance: Imbalance, thresholds: Thresholds) -> bool:
    """The test for keeping a finding, which is half as strict as that for raising it."""
    split, start, recurring = imbalance
    history = next(iter(split.waiters)).history
    window = history.last(*((_RECURRING_SECONDS, 40) if recurring else (60, 24)), not_before=start)
    least = (_RECURRING_SHARE if recurring else thresholds.waiting_share) / 2
    return window is not None and shows(split, window.start, window.end, least, thresholds)


def onset(imbalance: Imbalance, since: float, thresholds: Thresholds) -> float:
    """When it began, which may be before or after the start of the window that proved it."""
    split, start, _ = imbalance
    history = next(iter(split.waiters)).history
    # The moment since which the most time was lost beyond a bar a little under the proven share.
    # Whole windows are judged, because one sparse reading shows next to nothing.
    now, most = history.edges[-1], 0.0
    bar = 0.75 * _share(split, start, now, thresholds)
    fewest = history.last(0, ENOUGH, since)
    for edge in reversed([e for e in history.edges if fewest and since <= e <= fewest.start]):
        lost = (_share(split, edge, now, thresholds) - bar) * (now - edge)
        if lost > most:
            most, start = lost, edge
        elif lost < -most and edge < start:
            break
    return start


def shows(split: Split, start: float, end: float, least: float, thresholds: Thresholds) -> bool:
    return _share(split, start, end, thresholds) >= least


def is_proven(split: Split, start: float, end: float, thresholds: Thresholds) -> bool:
    """Whether chance is ruled out for every suspect, accomplices too."""
    waiters, spread = _between(split.waiters, start, end), thresholds.peer_spread
    return all(
        2 * sum(beyond_chance(side, suspect, spread, _SIGMAS) for side in waiters) >= len(waiters)
        for suspect in _between(split.suspects, start, end)
    )


def _share(split: Split, start: float, end: float, thresholds: Thresholds) -> float:
    """How much of that time at least half of the waiters waited for each suspect."""
    waiters, suspects = _between(split.waiters, start, end), _between(split.suspects, start, end)
    half = (len(split.waiters) + 1) // 2
    if len(suspects) < len(split.suspects) or len(waiters) < half:
        return 0
    return min(
        sorted(share_behind(side, suspect, thresholds.peer_spread) for side in waiters)[-half]
        for suspect in suspects
    )


def swings(side: Side) -> bool:
    """Light work can pass for spinning. Between true pauses, power returns to that of work."""
    track, window = side
    return window.watts_variance >= (0.15 * (track.peak - window.watts)) ** 2


def _continuous(tracks: Sequence[Track], since: float, thresholds: Thresholds) -> Imbalance | None:
    least, past_a_pause = thresholds.waiting_share, thresholds.pause + 30
    # Waiters that go on working are in no pause, so a clear case need not outlast one.
    sides = _last(tracks, RECENT_SECONDS, 12, since)
    if found := _trial(sides, RECENT_SECONDS, 1.3 * least, thresholds):
        return found
    tried = 0.0
    for samples in ENOUGH, 20, 32, 48, 72:  # sparse readings take longer to prove anything
        if samples > tried:
            sides = _last(tracks, past_a_pause, samples, since)
            if found := _trial(sides, past_a_pause, least, thresholds):
                return found
            tried = max([side.window.samples for side in sides], default=0)
    return None


def _trial(
    sides: Sequence[Side], seconds: float, least: float, thresholds: Thresholds
) -> Imbalance | None:
    """An imbalance that shows in the window as a whole, and in every part of it."""
    split = find_split(sides, least, thresholds.peer_spread, _SIGMAS)
    if split is None:
        return None
    waiters = [side for side in sides if side.track in split.waiters]
    lead = max(waiters, key=lambda side: (side.window.spinning, side.window.watts))
    if lead.window.seconds < seconds - 1 or lead.window.samples < ENOUGH:
        return None
    if _is_mostly_one_pause(lead):
        return None
    parts = _parts(lead, thresholds.pause)
    if seconds <= thresholds.pause and not all(_progresses(split, *part) for part in parts):
        return None
    # A pause must not lift a mild imbalance over the threshold.
    each = thresholds.waiting_share / (1 if lead.window.spinning else 3)
    if not all(shows(split, *part, each, thresholds) for part in parts):
        return None
    recurring = all(map(_has_paused_again, waiters))
    split = _with_accomplices(split, sides, parts[-1], thresholds)
    return Imbalance(split, lead.window.start, recurring)


def _recurring(tracks: Sequence[Track], since: float, thresholds: Thresholds) -> Imbalance | None:
    if not any(track.mode == "spinning" and track.last_pause for track in tracks):
        return None
    sides = _last(tracks, _RECURRING_SECONDS, 40, since)
    split = find_split(sides, _RECURRING_SHARE, thresholds.peer_spread, _SIGMAS)
    if split is None:
        return None
    windows = [window for track, window in sides if track in split.waiters]
    paused = sorted(window.spinning * window.seconds for window in windows)[len(windows) // 2]
    if paused < 2 * thresholds.pause or windows[0].samples < 20:
        return None
    # The pause under way must be theirs too, or they may have been replaced as suspects.
    *_, start, end = split.suspects[0].history.edges
    if not shows(split, start, end, _RECURRING_SHARE, thresholds):
        return None
    return Imbalance(split, windows[0].start, recurring=True)


def _is_rare_pause(tracks: Sequence[Track], thresholds: Thresholds) -> bool:
    """A long pause like the last, which the job came out of, counts by its share of the time."""
    for track in tracks:
        if track.mode == "spinning" and (last := track.last_pause):
            length, worked = track.mode_seconds, track.mode_since - last.end
            familiar = thresholds.pause <= last.end - last.start >= length / 1.5
            if familiar and length < _RECURRING_SHARE * (length + worked):
                return True
    return False


def _is_mostly_one_pause(side: Side) -> bool:
    """Then the few readings outside it can look like waiting by chance."""
    track, window = side
    last = track.last_pause
    if not last or last.end <= window.start:
        return False
    return window.samples - last.samples < min(ENOUGH, last.samples)


def _has_paused_again(side: Side) -> bool:
    track, window = side
    last = track.last_pause
    return bool(last and last.end > window.start and window.spinning >= 0.25 and swings(side))


def _with_accomplices(
    split: Split, sides: Sequence[Side], lately: tuple[float, float], thresholds: Thresholds
) -> Split:
    """Of two suspects one is proven first. Name both, but not one that the other has replaced."""
    least = thresholds.waiting_share
    wider = find_split(sides, least, thresholds.peer_spread, _SIGMAS / 2)
    if not wider or not set(wider.suspects) > set(split.suspects):
        return split
    return wider if shows(wider, *lately, least / 2, thresholds) else split


def _parts(side: Side, pause: float) -> list[tuple[float, float]]:
    """The first bucket and the last, which no one pause spans, and six stretches between."""
    edges = [edge for edge in side.track.history.edges if edge >= side.window.start]
    if side.window.seconds > 3 * pause:  # sparse readings: no one pause spans the middle third
        return list(pairwise(edges[(len(edges) - 1) * third // 3] for third in range(4)))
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


def _last(tracks: Iterable[Track], seconds: float, samples: int, since: float) -> list[Side]:
    return [Side(t, window) for t in tracks if (window := t.history.last(seconds, samples, since))]


def _between(tracks: Iterable[Track], start: float, end: float) -> list[Side]:
    return [Side(t, window) for t in tracks if (window := t.history.between(start, end))]
