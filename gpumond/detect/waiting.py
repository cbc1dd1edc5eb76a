"""How much of a GPU's busy time is waiting: beside a peer, and beside its own earlier work."""

from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple

from gpumond.detect import power
from gpumond.detect.history import Window
from gpumond.detect.track import BUSY, IDLE, Track

SLOW_CLOCK = 0.7  # of a peer's; the normal power cap alone takes an H200 down to 0.76
_HEADROOM = 0.75  # a GPU with more of its working power than this is not waiting
_SPIN_WATTS = 12  # over resting: 8 on an H200, 12 on a T4
_TELLING_MEMORY = 0.05  # less memory activity is too coarse to compare, in steps of 1%


class Side(NamedTuple):
    track: Track
    window: Window


class Split(NamedTuple):
    """Who is waited for, and who waits for what share of the time."""

    suspects: tuple[Track, ...]
    waiters: dict[Track, float]


def find_split(sides: Sequence[Side], least: float, spread: float, sigmas: float) -> Split | None:
    """Looks for GPUs that the typical busy GPU waits for, and that are no majority."""
    busy = [side for side in sides if side.window.busy >= BUSY]
    if not busy or len(sides) < 2:
        return None
    busy.sort(key=_load)
    typical = busy[(len(busy) - 1) // 2]
    if len(busy) == 2 and _is_slower(typical, busy[1], SLOW_CLOCK):
        typical = busy[1]
    if not _has_headroom(typical):
        return None
    suspects = [
        side
        for side in sides
        if side is not typical
        and share_behind(typical, side, spread) >= least
        and beyond_chance(typical, side, spread, sigmas)
    ]
    # One that itself waits for another is not what holds the job up.
    suspects = [
        side
        for side in suspects
        if all(share_behind(side, other, spread) < least for other in suspects if other is not side)
    ]
    if not suspects:
        return None
    shares = {
        side.track: max(share_behind(side, suspect, spread) for suspect in suspects)
        for side in busy
        if side not in suspects
    }
    waiters = {track: share for track, share in shares.items() if share >= least / 2}
    if len(waiters) < len(suspects):
        return None
    return Split(tuple(side.track for side in suspects), waiters)


def share_behind(waiter: Side, suspect: Side, spread: float) -> float:
    """The share of its time that one GPU waits, if it waits for the other; else 0."""
    ours, theirs = waiter.window, suspect.window
    if ours.busy < BUSY:
        return 0
    gap = ours.busy - theirs.busy
    watts = _comparable_watts(waiter, suspect)
    paused = ours.spinning - theirs.spinning
    if gap < paused / 2 and ours.watts > (1 - spread) * watts:
        paused = 0  # both may spin, one a little too warm to be sure of
    if _rests(suspect):
        # It may have finished, so only spinning is waiting. A pause's ragged ends count with it.
        return gap if paused >= gap / 2 else paused
    if theirs.spinning >= 0.75:
        return paused  # what more it draws is its silicon's, not work
    slowed = _is_slower(suspect, waiter, SLOW_CLOCK) and theirs.busy >= BUSY
    if gap < 0.05 and ours.watts > 0.95 * watts and not slowed:
        return paused
    if not _has_headroom(waiter) or not _may_be_in_step(waiter, suspect):
        return paused
    work = _work_ratio(waiter, suspect, watts, spread)
    if slowed and (work is None or work == 1):
        return max(paused, _share_behind_slowed(waiter, suspect))
    return paused if work is None else max(paused, ours.busy - theirs.busy * work)


def own_share(side: Side) -> float | None:
    """What a busy GPU's own readings say, for when it has no peer here or all of them wait."""
    track, now = side
    if not _has_headroom(side, unless_unknown=True):
        return 0
    if now.memory is None:
        return None
    share = 0.0
    if now.memory_silent >= 0.1 and now.memory > 0.01:
        # Memory that is on and off while the GPU reads busy throughout: this is the off share.
        share = now.memory_variance / (now.memory_variance + now.memory**2) - (1 - now.busy)
    best = track.best
    if best and best.memory and best.memory >= _TELLING_MEMORY:
        by_memory = now.memory / best.memory
        by_power = power.work_ratio(now.watts, best.watts, track.floor)
        # Waiting lowers both in step. Other work, or a slower clock, seldom does.
        same_clock = not (now.clock and best.clock) or now.clock >= 0.9 * best.clock
        if abs(by_memory - by_power) <= 0.2 and same_clock:
            share = max(share, now.busy - best.busy * (by_memory + by_power) / 2)
    return max(share, 0)


def has_fallen(side: Side) -> bool:
    """Whether a GPU does clearly less than it has done in this job."""
    return _own_work(side) <= 0.8


def _rests(side: Side) -> bool:
    """A few readings of utilization can miss short bursts of work, which power shows."""
    track, window = side
    return (
        window.busy <= IDLE
        and window.watts <= power.highest_floor(track.rating)
        and window.watts_variance <= (0.03 * window.watts) ** 2
    )


def _own_work(side: Side) -> float:
    return power.work_ratio(side.window.watts, side.track.peak, side.track.floor)


def _load(side: Side) -> tuple[float, float, float]:
    track, window = side
    return window.watts / (track.limit or track.job_peak or 1), window.busy, window.memory or 0


def _has_headroom(side: Side, unless_unknown: bool = False) -> bool:
    track, window = side
    if window.spinning or (unless_unknown and not track.limit):
        return True
    return power.work_ratio(window.watts, track.limit or track.job_peak, track.floor) <= _HEADROOM


def _comparable_watts(waiter: Side, suspect: Side) -> float:
    """What the suspect would draw if it were a card like the waiter."""
    ours, theirs = waiter.track, suspect.track
    if ours.make == theirs.make:
        return suspect.window.watts
    if ours.peak and theirs.peak and (has_fallen(waiter) or not (ours.limit and theirs.limit)):
        return suspect.window.watts * ours.peak / theirs.peak
    return suspect.window.watts * (ours.limit or 1) / (theirs.limit or ours.limit or 1)


def _may_be_in_step(waiter: Side, suspect: Side) -> bool:
    """Unlike cards, and programs of unlike size, differ with nobody waiting. Ask for more."""
    ours, theirs = waiter.track, suspect.track
    if _is_slower(waiter, suspect, 0.85):
        return False  # that is why it draws less
    small, large = sorted((ours.memory_used or 0, theirs.memory_used or 0))
    return (ours.make == theirs.make and large <= 4 * small) or has_fallen(waiter)


def _is_slower(side: Side, peer: Side, ratio: float) -> bool:
    ours, theirs = side.window.clock, peer.window.clock
    return bool(ours and theirs and ours < ratio * theirs and side.track.make == peer.track.make)


def _work_ratio(waiter: Side, suspect: Side, watts: float, spread: float) -> float | None:
    """The waiter's work over the suspect's: 1 if about the same, None if clearly more."""
    ours, theirs = waiter.window, suspect.window
    by_power = power.work_ratio(ours.watts, watts, waiter.track.floor)
    backed, rating = has_fallen(waiter), waiter.track.rating
    # Spinning costs a little more than resting, which on a small card is a good deal more.
    dearest = (1 + 2 * spread) * watts + _SPIN_WATTS * backed * (1 - theirs.busy)
    if ours.memory is not None and theirs.memory is not None:
        noise = sqrt((ours.memory_variance + theirs.memory_variance) / ours.independent)
        if ours.memory > 1.5 * theirs.memory + 0.01 + 2 * noise:
            return None
        if theirs.memory >= _TELLING_MEMORY:
            by_memory = ours.memory / theirs.memory
            if by_memory < 1 - spread and ours.watts < (1 + spread / 2 * backed) * watts:
                # The floor is a guess, so power is given the benefit of that doubt.
                least = power.work_ratio(ours.watts, watts, power.highest_floor(rating))
                return (2 * by_memory + min(by_power, max(least, by_memory))) / 3
            return 1 if ours.watts <= dearest else None
    if ours.watts > (dearest if backed else (1 + spread) * watts):
        return None
    # Each against its own past, which takes out what silicon and cooling add.
    fell_further = _own_work(waiter) < min(0.7 * _own_work(suspect), _own_work(suspect) - spread)
    margin = spread / 2 if fell_further else 1.25 * spread
    return by_power if ours.watts < (1 - margin) * watts else 1


def _share_behind_slowed(waiter: Side, suspect: Side) -> float:
    """A slowed GPU does the same work as its peers, often on less power, and takes longer."""
    ours, theirs = waiter.window, suspect.window
    if has_fallen(waiter):
        return 1 - _own_work(waiter)
    if not (ours.memory and theirs.memory and ours.clock and theirs.clock):
        return 0
    # Peers that ran free would move more memory, unless memory is what limits them all.
    in_step = _TELLING_MEMORY <= ours.memory <= min(0.6, 1.15 * theirs.memory)
    return 1 - theirs.clock / ours.clock if in_step else 0


def beyond_chance(waiter: Side, suspect: Side, spread: float, sigmas: float) -> bool:
    """One reading of a stalling GPU is anything from 0 to 100%, so few of them prove nothing."""
    ours, theirs = waiter.window, suspect.window
    count = min(ours.independent, theirs.independent)
    # Few readings also understate their own variance, hence the terms in 1 / count.
    scale = (sigmas + 16 / count) / sqrt(count)
    busy_noise = scale * sqrt(ours.busy_variance + theirs.busy_variance + 0.5 / count)
    if ours.busy - theirs.busy > busy_noise or _is_slower(suspect, waiter, SLOW_CLOCK):
        return True
    if ours.memory is not None and theirs.memory is not None:
        noise = scale * sqrt(ours.memory_variance + theirs.memory_variance + 0.01 / count)
        if theirs.memory - ours.memory > noise:
            return True
    else:
        spread /= 2  # power alone gave the share, and `_work_ratio` has allowed for the spread
    more_watts = (1 - spread) * _comparable_watts(waiter, suspect) - ours.watts
    return more_watts > scale * sqrt(ours.watts_variance + theirs.watts_variance)
