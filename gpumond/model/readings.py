"""The names of readings, how often they are taken, and which values are possible."""

import math
from collections.abc import Mapping
from enum import IntEnum, IntFlag
from functools import lru_cache

KIB, MIB = 2**10, 2**20
UTILIZATION, MEMORY_ACTIVITY = "utilization_ratio", "memory_activity_ratio"
POWER, LIMIT = "power_watts", "power_limit_watts"
MEMORY_USED, CLOCK, MAX_CLOCK = "memory_used_bytes", "sm_clock_hertz", "sm_max_clock_hertz"
SM_ACTIVITY, GRAPHICS_ACTIVITY = "sm_activity_ratio", "graphics_activity_ratio"
STEP, FLOPS = "step_seconds", "flops_ratio"
CORRECTED_ERRORS = "ecc_corrected_errors_total"
RECOVER_IMEX = 5  # the one `recovery_action` that leaves the GPU itself usable
CONTEXT_BYTES = 256 * MIB  # a framework's CUDA context takes more, and an unused GPU shows less


class Tier(IntEnum):
    """Readings of one tier cost about the same, and are taken together."""

    CHEAP = 0
    ACTIVITY = 1
    ENERGY = 2  # separate, because this one call delays a job's cudaMalloc for milliseconds
    HEALTH = 3


# Seconds between reads; the cheap tier follows the GPU's own interval.
TIER_SECONDS = {Tier.CHEAP: 0.0, Tier.ACTIVITY: 15.0, Tier.ENERGY: 15.0, Tier.HEALTH: 60.0}


class ClockReason(IntFlag):
    """The bits of the reading `clock_reasons`."""

    IDLE = 0x1
    APPLICATION_CLOCKS = 0x2
    POWER_CAP = 0x4
    HARDWARE_SLOWDOWN = 0x8
    SYNC_BOOST = 0x10
    SOFTWARE_THERMAL = 0x20
    HARDWARE_THERMAL = 0x40
    POWER_BRAKE = 0x80
    DISPLAY_CLOCK = 0x100


# Derived from the links' counters, for views that have no Prometheus to compute a rate.
NVLINK_RATES = ("nvlink_transmit_bytes_per_second", "nvlink_receive_bytes_per_second")
# Derived from the energy counter, so it includes what happens between two power samples.
MEAN_POWER = "mean_power_watts"
# Derived from the driver's power samples: their mean and highest since the reading before, and of
# the last 45 s their lowest level, the usual level of the upper part, and the highest level.
SAMPLED_POWER, SAMPLED_PEAK = "sampled_power_watts", "sampled_peak_watts"
TROUGH_POWER, PLATEAU_POWER = "trough_power_watts", "plateau_power_watts"
PEAK_POWER = "peak_power_watts"
# Derived from its samples of utilization, where there is no GPM to give the true mean.
MEAN_UTILIZATION = "mean_utilization_ratio"


# Cards that report instantaneous power overshoot their limit for a moment, by up to half.
_MAX_OVERSHOOT = 2


# The highest possible value, by the end of a reading's name. The first match counts.
_HIGHEST = {
    "fan_speed_ratio": 2,  # a fan can run above its nominal maximum
    "_ratio": 1,
    "_watts": 5000,
    "step_seconds": 3600,
    "_joules_total": 1e13,
    "_celsius": 200,
    "memory_clock_hertz": 1e11,
    "_hertz": 1e10,
    "_bytes": 2**44,
    "_bytes_per_second": 2**44,
    "_errors_total": 1e15,
    "_total": 2**32 - 2,  # all ones is a driver's "no value"
    "_reasons": 2**32 - 2,
    "_generation": 16,
    "_lanes": 64,
    "_pending": 1,
    "_failed": 1,
    "_action": 255,
    "fabric_state": 255,
    "fabric_status": 999,
    "_mask": 2**32 - 2,
}


@lru_cache(maxsize=256)
def highest(name: str) -> float:
    """The highest value that a reading can have; infinite if its unit is unknown."""
    return next((float(high) for end, high in _HIGHEST.items() if name.endswith(end)), math.inf)


def is_possible(name: str, value: float) -> bool:
    return 0 <= value <= highest(name)


def most_watts(limit: float | None) -> float:
    return _MAX_OVERSHOOT * limit if limit else highest(POWER)


def possible(values: Mapping[str, float]) -> dict[str, float]:
    """Drops values that are out of range, and power that is far above the limit."""
    kept = {name: value for name, value in values.items() if is_possible(name, value)}
    if kept.get(POWER, 0) > most_watts(kept.get(LIMIT)):
        del kept[POWER]
    return kept
