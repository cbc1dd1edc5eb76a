"""The table of column names, and how a title is matched against it."""

import math
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from gpumond.model.readings import (
    GRAPHICS_ACTIVITY,
    KIB,
    LIMIT,
    MIB,
    POWER,
    SM_ACTIVITY,
    UTILIZATION,
    ClockReason,
    highest,
)

XID = "xid"  # the code of the GPU's last XID

# The unit of DCGM's activities: 0 to 1, unless the values show that a script made them percent.
RATIO_OR_PERCENT = "0 to 1"

Units = dict[str, float]  # what each is in base units

_SHARE = {"%": 0.01, "percent": 0.01, "percentage": 0.01, "pct": 0.01, "perc": 0.01}
_SHARE |= {"ratio": 1, "frac": 1, "fraction": 1, RATIO_OR_PERCENT: 1}
_WATTS = {"w": 1, "watt": 1, "watts": 1, "mw": 0.001, "milliwatts": 0.001, "kw": 1000}
# Scripts write MB and GB for the driver's MiB and GiB, and so does dmon.
_BYTES: Units = {"mib": MIB, "mb": MIB, "gib": 2**30, "gb": 2**30, "kib": KIB, "kb": KIB}
_BYTES |= {"b": 1, "bytes": 1}
_HERTZ = {"mhz": 1e6, "ghz": 1e9, "hz": 1, "hertz": 1}
_CELSIUS: Units = {"c": 1, "celsius": 1, "degc": 1}
_RATE: Units = {"mbps": MIB, "kbps": KIB, "gbps": 2**30, "byteps": 1}
_SECONDS = {"s": 1, "sec": 1, "secs": 1, "seconds": 1, "ms": 1e-3, "millis": 1e-3, "us": 1e-6}
_SECONDS |= {"ns": 1e-9, "minutes": 60, "hours": 3600}
_NONE: Units = {"": 1, "errs": 1, "bool": 1}

# Each meaning's units (the first is nvidia-smi's) and names (the first is preferred).
# A name is a set of words; all others must be fillers, so that cpu_util is not utilization.
_COLUMNS: dict[str, tuple[Units, str]] = {
    "time": (
        _SECONDS,
        "timestamp, time stamp, date time, time, ts, unix, epoch, iso, wall, utc, elapsed, t,"
        "uptime, monotonic, clock time",
    ),
    "date": (_NONE, "date, day"),
    "index": (_NONE, "index, id, number, minor number"),
    "uuid": (_NONE, "uuid"),
    "bus": (_NONE, "pci bus id, bus id, bdf"),
    "serial": (_NONE, "serial"),
    "model": (_NONE, "name, model name, product name, model"),
    "count": (_NONE, "count, number gpus"),
    "node": (_NONE, "hostname, host, node, host name, node name, nodename"),
    "job": (_NONE, "job id, jobid, job, slurm job id"),
    "phase": (_NONE, "phase"),
    UTILIZATION: (_SHARE, "util, sm util, sm, used, core util, compute util, duty cycle, gpuutil"),
    "memory_activity_ratio": (
        _SHARE,
        "mem util, mem copy util, mem bw util, mem bandwidth util, mem controller util, memutil",
    ),
    POWER: (_WATTS, "power draw, power, power used, draw, power draw instant, power instant"),
    LIMIT: (_WATTS, "enforced power limit, power limit, power cap, limit, plimit,"
                    "power mgmt limit, power management limit"),
    "memory_used_bytes": (_BYTES, "mem used, used, mem, memused"),
    "memory_total_bytes": (_BYTES, "mem total, total, memtotal, mem capacity"),
    "sm_clock_hertz": (_HERTZ, "clock sm, pclk, clock graphics, clock gr, clock core, clock, sm,"
                               "graphics, gr, core, sclk"),
    "memory_clock_hertz": (_HERTZ, "clock mem, mclk, mem"),
    "temperature_celsius": (_CELSIUS, "temp, gtemp, core temp"),
    "memory_temperature_celsius": (_CELSIUS, "temp mem, mtemp"),
    "encoder_utilization_ratio": (_SHARE, "util encoder, enc util, enc"),
    "decoder_utilization_ratio": (_SHARE, "util decoder, dec util, dec"),
    GRAPHICS_ACTIVITY: (_SHARE, "gr engine active, graphics active, gract"),
    SM_ACTIVITY: (_SHARE, "sm active, smact, smutil"),
    "sm_occupancy_ratio": (_SHARE, "sm occupancy, smocc"),
    "tensor_activity_ratio": (_SHARE, "pipe tensor active, tensor active, tenso, mmaact"),
    "dram_activity_ratio": (_SHARE, "dram active, drama"),
    "pcie_receive_bytes_per_second": (_RATE, "pcie rx, rxpci"),
    "pcie_transmit_bytes_per_second": (_RATE, "pcie tx, txpci"),
    "nvlink_receive_bytes_per_second": (_RATE, "nvlink rx"),
    "nvlink_transmit_bytes_per_second": (_RATE, "nvlink tx"),
    "ecc_corrected_errors_total": (_NONE, "ecc errors corrected volatile total"),
    "ecc_uncorrected_errors_total": (_NONE, "ecc errors uncorrected volatile total"),
    XID: (_NONE, "xid errors, xid, xid error, last xid, xid code, xider"),
    "row_remap_pending": (_NONE, "remapped rows pending"),
    "row_remap_failed": (_NONE, "remapped rows failure"),
    "clock_reasons": (_NONE, "clock throttle reasons active, clock throttle reasons,"
                             "throttle reasons, throttle reasons active"),
}  # fmt: skip
# Every reading that a column may hold, and its highest possible value.
MAXIMA = {name: highest(name) for name in _COLUMNS if highest(name) < math.inf} | {XID: 999}
# Columns that each hold one bit of clock_reasons.
CLOCK_REASONS = {
    "sw power cap": ClockReason.POWER_CAP,
    "hw slowdown": ClockReason.HARDWARE_SLOWDOWN,
    "sw thermal slowdown": ClockReason.SOFTWARE_THERMAL,
    "hw thermal slowdown": ClockReason.HARDWARE_THERMAL,
    "hw power brake slowdown": ClockReason.POWER_BRAKE,
}
_COLUMNS |= {
    reason: (_NONE, f"clock throttle reasons {reason}, {reason}") for reason in CLOCK_REASONS
}

_SYNONYMS = {
    other: word
    for word, others in {
        "util": "utilization utilisation utl load busy",
        "used": "usage use consumption consumed",
        "mem": "memory vram fb",
        "power": "pwr pow wattage",
        "temp": "temperature",
        "clock": "clocks clk freq frequency",
        "throttle": "event",
        "active": "activity",
        "rx": "receive",
        "tx": "transmit",
        "index": "idx",
        "number": "num no",
        "timestamp": "datetime timestamps",
    }.items()
    for other in others.split()
}
_GPU_WORDS = {"gpu", "device", "card", "cuda"}
_FILLERS = _GPU_WORDS | {"current", "cur", "average", "avg", "mean", "in", "deg", "rate"}
_FILLERS |= {"nvidia", "smi", "nvml", "dcgm", "fi", "dev", "prof", "board", "now", "raw", "value"}
_TIME_WORDS = {"timestamp", "time", "ts", "t", "unix", "epoch", "iso", "wall", "utc", "elapsed"}
_TIME_FILLERS = {"local", "sample", "rel", "relative", "host", "date", "clock", "8601", "unixtime"}
_DCGM_WORDS = {"active", "occupancy", "gract", "smact", "smocc", "tenso", "drama"}
_UNITS = {unit for units, _ in _COLUMNS.values() for unit in units}
_PER_SECOND = r"(?:/|[_ ](?:per[_ ])?)s(?:ec|econd)?(?![a-z])"
_NAMES = [
    (frozenset(name.split()), meaning, rank)
    for meaning, (_, names) in _COLUMNS.items()
    for rank, name in enumerate(names.split(","))
]


class Column(NamedTuple):
    meaning: str  # a reading's name, or time, index and so on
    rank: int = 0  # of two columns with one meaning, the lower is used
    unit: str | None = None
    gpu: int | None = None  # where a row holds every GPU, as with gpu0_power

    @property
    def units(self) -> Units:
        return _COLUMNS[self.meaning][0]

    @property
    def scale(self) -> float:
        return self.units[self.unit or next(iter(self.units))]


@lru_cache(1024)
def recognize(title: str) -> Column | None:
    words = _words(title)
    unit = next((word for word in reversed(words) if word in _UNITS), None)
    numbers = [int(word) for word in words if word.isdigit() and len(word) < 4]
    names_gpu = not _GPU_WORDS.isdisjoint(words)
    name = {_SYNONYMS.get(w, w) for w in words if not (w.isdigit() and len(w) < 4)}
    name -= _FILLERS | _UNITS
    if len(numbers) > 1 or (
        words[:1] in (["load"], ["usage"]) and len(name) == 1 and not names_gpu
    ):
        return None
    if name == {"used"} and unit not in _BYTES and {"usage", "use"}.isdisjoint(words):
        return None  # "GPU usage" is utilization, but "used" is as likely to be memory
    gpu = numbers[0] if numbers else None
    if not name:
        return _without_name(unit, names_gpu, gpu)
    for known, meaning, rank in _NAMES:
        if name == known and (unit is None or unit in _COLUMNS[meaning][0]):
            if unit is None and name & {"rx", "tx"}:
                return None  # NVML counts KiB/s, DCGM bytes a second, and others totals
            if unit is None and name & _DCGM_WORDS and RATIO_OR_PERCENT in _COLUMNS[meaning][0]:
                unit = RATIO_OR_PERCENT
            return Column(meaning, rank - 100 * names_gpu, unit, gpu)
    if name & _TIME_WORDS and name <= _TIME_WORDS | _TIME_FILLERS and unit in (None, *_SECONDS):
        return Column("time", 20 if name & {"elapsed", "rel", "relative"} else 5, unit)
    return None


def meaning_of(title: str) -> str | None:
    return column.meaning if (column := recognize(title)) else None


def place_of(titles: Iterable[str], *wanted: str) -> int | None:
    """The column with the first of these meanings that any column has."""
    meanings = [*map(meaning_of, titles)]
    return next((meanings.index(one) for one in wanted if one in meanings), None)


def _without_name(unit: str | None, names_gpu: bool, gpu: int | None) -> Column | None:
    if unit in _WATTS:
        return Column(POWER, 20 - 100 * names_gpu, unit, gpu)
    if unit in _SHARE and names_gpu:
        return Column(UTILIZATION, -80, unit, gpu)
    if unit in _SECONDS and gpu is None:
        return Column("time", 20, unit)
    return Column("index", -100) if names_gpu and unit is None and gpu is None else None


def _words(title: str) -> list[str]:
    title = re.sub(rf"(?i)([kmg])i?b{_PER_SECOND}", r" \1bps ", title)
    title = re.sub(rf"(?i)(bytes|\bb){_PER_SECOND}", " byteps ", title)
    title = re.sub(r"(?i)(prof_[a-z]+_[rt]x)_bytes", r"\1 byteps", title)  # a rate, in DCGM
    # DCGM's newer names: PROF_SM_UTIL_RATIO is SM activity, though a script's sm_util is not.
    title = re.sub(r"(?i)(prof_\w+)_util_ratio", r"\1_active_ratio", title)
    mixed_case_units = r"[KMG]i ?B|[MG] ?Hz|(?<![A-Za-z])(mW|kW|kB)"
    title = re.sub(mixed_case_units, lambda unit: f" {unit[0].replace(' ', '').lower()} ", title)
    title = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=GPU)(?=[A-Z][a-z])", " ", title)
    return re.findall(r"[a-z]+|[0-9]+|%", title.lower())
