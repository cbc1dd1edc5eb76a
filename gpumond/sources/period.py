"""Finds the period at which a waveform repeats, cheaply and without numpy."""

from array import array
from collections.abc import Sequence
from math import hypot
from operator import add, sub
from typing import NamedTuple

FEWEST_CELLS, CELLS = 48, 512  # looked at on each scale
LONGEST_LAG = 24  # cells; a longer period varies by several cells, and shows on a coarser scale
REPEATS = 4  # that the waveform must hold
CLEAR = 0.7  # correlation; noise over this many cells stays under 0.2
RIVAL = 0.6  # of the best correlation, for a shorter period to be the true one
SIGMAS = 5  # over fewer cells, noise correlates more
DEEP = 0.6  # of the waveform's deviation, that must be left on a coarser scale
FLAT = 0.005  # deviation over mean; a spinning card's sensor has this much noise


class _Peak(NamedTuple):
    lag: float
    height: float


def period(wave: Sequence[int]) -> float | None:
    """In samples. None unless it is clear, and goes on to the end of the waveform."""
    scale, whole = 1, _deviation(wave)
    while len(wave) >= FEWEST_CELLS and _deviation(wave) >= DEEP * scale * whole:
        # Differences keep the edges of each step, and drop the slow swings of a power cap.
        recent = wave[-CELLS - 1 :]
        peak = _first_peak(_correlations(list(map(sub, recent[2:], recent))))
        if peak and peak.height >= max(CLEAR, SIGMAS / len(recent) ** 0.5):
            last = recent[-max(round(2 * peak.lag), CELLS // 4 // scale) :]
            goes_on = _deviation(last) > max(FLAT * sum(last) / len(last), DEEP / 2 * scale * whole)
            return peak.lag * scale if goes_on else None
        odd = len(wave) % 2
        wave, scale = list(map(add, wave[odd::2], wave[odd + 1 :: 2])), 2 * scale
    return None


def _deviation(wave: Sequence[int]) -> float:
    return float(abs(hypot(*wave) ** 2 / len(wave) - (sum(wave) / len(wave)) ** 2) ** 0.5)


def _correlations(values: list[int]) -> list[float]:
    """With itself, for each lag from 0. One product of two long integers gives all of the sums."""
    count, lags = len(values), min(2 * LONGEST_LAG, len(values) // 2)
    largest = max(max(values), -min(values), 1)
    digits = array("I", [128 + 127 * value // largest for value in values])
    offset = _number(array("I", [128]) * count)
    product = (_number(digits) - offset) * (_number(digits[::-1]) - offset)
    # Half of a digit's range is added to each, so that a negative sum borrows from no other.
    product += _number(array("I", [2**31]) * 2 * count)
    sums = array("I", product.to_bytes(8 * count, "little"))[count - 1 : count + lags]
    energy = (sums[0] - 2**31) / count or 1
    return [(total - 2**31) / (count - lag) / energy for lag, total in enumerate(sums)]


def _number(digits: "array[int]") -> int:
    return int.from_bytes(digits, "little")


def _first_peak(r: list[float]) -> _Peak | None:
    peaks = [_peak_at(r, lag) for lag in range(3, len(r) - 1) if r[lag - 1] < r[lag] >= r[lag + 1]]
    best = max([peak.height for peak in peaks], default=0)
    first = next((peak for peak in peaks if peak.height >= RIVAL * best), None)
    if not first or best <= 0 or first.lag > min(LONGEST_LAG, 2 * len(r) / REPEATS):
        return None
    # Each multiple gives the period more exactly than the one before.
    lag, height, times = first.lag, first.height, 2
    while near := [p for p in peaks if abs(p.lag - times * lag) <= max(0.75, lag / 10)]:
        peak = max(near, key=lambda peak: peak.height)
        if peak.height < RIVAL * first.height / 2:
            break
        lag, times, height = peak.lag / times, times + 1, max(height, peak.height)
    return _Peak(lag, height) if times > 2 else None


def _peak_at(r: list[float], lag: int) -> _Peak:
    """A period that falls between two lags shares its correlation out between them."""
    before, at, after = r[lag - 1 : lag + 2]
    shift = (before - after) / (2 * (before - 2 * at + after))
    return _Peak(lag + shift, at + max(before, after, 0) * abs(shift))
