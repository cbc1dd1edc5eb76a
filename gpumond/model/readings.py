"""The table of readings. It drives the poll, the metrics and the reference page."""

import math
from collections.abc import Mapping
from enum import IntEnum, IntFlag
from functools import lru_cache
from typing import NamedTuple

KIB, MIB = 2**10, 2**20
UTILIZATION, MEMORY_ACTIVITY = "utilization_ratio", "memory_activity_ratio"
POWER, LIMIT = "power_watts", "power_limit_watts"
MEMORY_USED, CLOCK = "memory_used_bytes", "sm_clock_hertz"
CONTEXT_BYTES = 256 * MIB  # a framework's CUDA context takes more, and an unused GPU shows less


class Tier(IntEnum):
    """Readings of one tier cost about the same, and are taken together."""

    CHEAP = 0
    ACTIVITY = 1
    ENERGY = 2  # apart, because this one call holds up a job's cudaMalloc for milliseconds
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


class Call(NamedTuple):
    """nvmlDeviceGet<function>(handle, *args), and which part of its answer to take."""

    tier: Tier
    function: str
    args: tuple[int, ...] = ()
    part: str | int | None = None
    scale: float = 1


class Field(NamedTuple):
    """An entry of nvmlDeviceGetFieldValues."""

    tier: Tier
    id: int
    scale: float = 1
    scope: int = 0


class Gpm(NamedTuple):
    """A metric of GPU performance monitoring, which Hopper and later have."""

    id: int
    scale: float = 0.01
    tier: Tier = Tier.ACTIVITY


Query = Call | Field | Gpm


class Reading(NamedTuple):
    name: str  # in base units; its metric is gpumond_gpu_<name>
    help: str
    high: float  # a value above this, or below zero, cannot be true
    queries: tuple[Query, ...]  # the first that the card supports is used


def _row(name: str, help: str, high: float, *queries: Query) -> tuple[str, Reading]:
    return name, Reading(name, help, high, queries)


_CHEAP, _ACTIVITY, _ENERGY, _HEALTH = Tier
_MEMORY_V2 = 0x02000028  # the version of the struct that reports the driver's reserve apart
_COUNT = 2**32 - 2  # NVML's "no value" is all ones
_BYTES = 2**44

# fmt: off
READINGS = dict([
    _row("utilization_ratio", "Share of time in which any kernel ran, be it only to wait.", 1,
         Call(_CHEAP, "UtilizationRates", part="gpu", scale=0.01)),
    _row("memory_activity_ratio", "Share of time in which memory was read or written.", 1,
         Call(_CHEAP, "UtilizationRates", part="memory", scale=0.01)),
    _row("power_watts", "Power draw of the card.", 5000,
         Call(_CHEAP, "PowerUsage", scale=0.001)),
    _row("power_limit_watts", "Power limit in force, out-of-band caps included.", 5000,
         Call(_CHEAP, "EnforcedPowerLimit", scale=0.001)),
    _row("memory_used_bytes", "Memory in use, without the driver's reserve.", _BYTES,
         Call(_CHEAP, "MemoryInfo", (_MEMORY_V2,), "used"),
         Call(_CHEAP, "MemoryInfo", part="used")),
    _row("memory_reserved_bytes", "Memory that the driver keeps for itself.", _BYTES,
         Call(_CHEAP, "MemoryInfo", (_MEMORY_V2,), "reserved")),
    _row("memory_total_bytes", "Memory installed.", _BYTES,
         Call(_CHEAP, "MemoryInfo", (_MEMORY_V2,), "total"),
         Call(_CHEAP, "MemoryInfo", part="total")),
    _row("sm_clock_hertz", "Clock of the streaming multiprocessors.", 1e10,
         Call(_CHEAP, "ClockInfo", (1,), scale=1e6)),
    _row("memory_clock_hertz", "Clock of the memory.", 1e11,
         Call(_CHEAP, "ClockInfo", (2,), scale=1e6)),
    _row("clock_reasons", "NVML's bit mask of the reasons that hold the clocks down.", _COUNT,
         Call(_CHEAP, "CurrentClocksEventReasons"),
         Call(_CHEAP, "CurrentClocksThrottleReasons")),
    _row("temperature_celsius", "Temperature of the GPU die.", 200,
         Call(_CHEAP, "Temperature", (0,)),
         Call(_CHEAP, "TemperatureV", (0,))),

    _row("memory_temperature_celsius", "Temperature of the memory.", 200,
         Field(_ACTIVITY, 82)),
    _row("encoder_utilization_ratio", "Share of time in which the video encoder ran.", 1,
         Call(_ACTIVITY, "EncoderUtilization", part=0, scale=0.01)),
    _row("decoder_utilization_ratio", "Share of time in which the video decoder ran.", 1,
         Call(_ACTIVITY, "DecoderUtilization", part=0, scale=0.01)),
    _row("graphics_activity_ratio", "Share of time in which the compute engine was active.", 1,
         Gpm(1)),
    _row("sm_activity_ratio", "Share of the streaming multiprocessors that were active.", 1,
         Gpm(2)),
    _row("sm_occupancy_ratio", "Share of the warp slots that were filled.", 1,
         Gpm(3)),
    _row("tensor_activity_ratio", "Share of time in which tensor cores were active.", 1,
         Gpm(5)),
    _row("dram_activity_ratio", "Share of the memory bandwidth that was used.", 1,
         Gpm(10)),
    # Without GPM there is only a call that blocks for 20 ms, so it is made rarely.
    _row("pcie_transmit_bytes_per_second", "PCIe traffic from the GPU.", _BYTES,
         Gpm(20, scale=MIB), Call(_HEALTH, "PcieThroughput", (0,), scale=KIB)),
    _row("pcie_receive_bytes_per_second", "PCIe traffic to the GPU.", _BYTES,
         Gpm(21, scale=MIB), Call(_HEALTH, "PcieThroughput", (1,), scale=KIB)),

    _row("energy_joules_total", "Energy used since the driver was loaded.", 1e13,
         Call(_ENERGY, "TotalEnergyConsumption", scale=0.001)),

    _row("power_default_limit_watts", "Power limit that the card has unless it is changed.", 5000,
         Call(_HEALTH, "PowerManagementDefaultLimit", scale=0.001)),
    _row("fan_speed_ratio", "Intended fan speed, as a share of the nominal maximum.", 2,
         Call(_HEALTH, "FanSpeed", scale=0.01)),
    _row("pcie_link_generation", "Current PCIe generation; an idle card lowers it.", 16,
         Call(_HEALTH, "CurrPcieLinkGeneration")),
    _row("pcie_link_lanes", "Current width of the PCIe link.", 64,
         Call(_HEALTH, "CurrPcieLinkWidth")),
    _row("pcie_link_max_lanes", "Greatest width of the PCIe link in this slot.", 64,
         Call(_HEALTH, "MaxPcieLinkWidth")),
    _row("pcie_replays_total", "PCIe packets that had to be sent again.", _COUNT,
         Field(_HEALTH, 94), Call(_HEALTH, "PcieReplayCounter")),
    _row("ecc_corrected_errors_total", "Corrected ECC errors since the driver was loaded.", 1e15,
         Field(_HEALTH, 3), Call(_HEALTH, "TotalEccErrors", (0, 0))),
    _row("ecc_uncorrected_errors_total", "Uncorrected ECC errors since the driver was loaded.",
         1e15, Field(_HEALTH, 4), Call(_HEALTH, "TotalEccErrors", (1, 0))),
    _row("ecc_lifetime_uncorrected_errors_total", "Uncorrected ECC errors in the card's life.",
         1e15, Field(_HEALTH, 6), Call(_HEALTH, "TotalEccErrors", (1, 1))),
    _row("remapped_correctable_rows_total", "Memory rows remapped after correctable errors.",
         _COUNT, Field(_HEALTH, 142), Call(_HEALTH, "RemappedRows", part=0)),
    _row("remapped_uncorrectable_rows_total", "Memory rows remapped after uncorrectable errors.",
         _COUNT, Field(_HEALTH, 143), Call(_HEALTH, "RemappedRows", part=1)),
    _row("row_remap_pending", "1 if a row remap waits for a GPU reset.", 1,
         Field(_HEALTH, 144), Call(_HEALTH, "RemappedRows", part=2)),
    _row("row_remap_failed", "1 if a row remap has ever failed.", 1,
         Field(_HEALTH, 145), Call(_HEALTH, "RemappedRows", part=3)),
    _row("page_retirement_pending", "1 if a retired page waits for a reboot (before Ampere).", 1,
         Field(_HEALTH, 31)),
    _row("recovery_action", "The driver's advice: 0 none, 1 reset, 2 reboot, 3 and 4 drain.", 255,
         Field(_HEALTH, 230)),
])
# fmt: on

# What a MIG instance has of its own.
MIG_READINGS = (
    "memory_used_bytes",
    "memory_total_bytes",
    "graphics_activity_ratio",
    "sm_activity_ratio",
    "tensor_activity_ratio",
    "dram_activity_ratio",
)

# Worked out from the links' counters for those who cannot ask Prometheus for a rate.
NVLINK_RATES = ("nvlink_transmit_bytes_per_second", "nvlink_receive_bytes_per_second")
# Between two reads of the energy counter, which misses nothing that happens between readings.
MEAN_POWER = "mean_power_watts"


# Cards that report instantaneous power overshoot their limit for a moment, by up to half.
_MOST_OVERSHOOT = 2


# The highest possible value, by the end of a reading's name. The first match counts.
_HIGHEST = {
    "fan_speed_ratio": 2,  # a fan can run above its nominal maximum
    "_ratio": 1,
    "_watts": 5000,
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
}


@lru_cache(maxsize=256)
def highest(name: str) -> float:
    """The highest value that a reading can have; infinite if its unit is unknown."""
    return next((float(high) for end, high in _HIGHEST.items() if name.endswith(end)), math.inf)


def is_possible(name: str, value: float) -> bool:
    return name not in READINGS or 0 <= value <= READINGS[name].high


def most_watts(limit: float | None) -> float:
    return _MOST_OVERSHOOT * limit if limit else READINGS[POWER].high


def possible(values: Mapping[str, float]) -> dict[str, float]:
    """Without the values that cannot be true, by themselves or beside the power limit."""
    kept = {name: value for name, value in values.items() if is_possible(name, value)}
    if kept.get(POWER, 0) > most_watts(kept.get(LIMIT)):
        del kept[POWER]
    return kept
