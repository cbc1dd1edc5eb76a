"""Recordings of a real GPU with each step's true times, cut into phases that can be looped."""

import csv
import gzip
import statistics
from bisect import bisect_left
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation, Hold, Job
from gpumond.model.snapshot import Frame
from gpumond.sources.waveform import Waveform

FOLDERS = [Path(__file__).parents[1] / "data" / name for name in ("truth-h200", "truth-h200-mixed")]
HZ, PEAK_FLOPS, LIGHT_WATTS, START = 50, 989e12, 300, 1_767_225_600
RING, GPM_SECONDS = 119, 16  # the samples that the driver keeps; the daemon's pace for GPM
GAUGES = {
    "utilization_ratio": ("util_gpu", 0.01),
    "memory_activity_ratio": ("util_mem", 0.01),
    "power_watts": ("power_w", 1),
    "memory_used_bytes": ("mem_used_mib", 2**20),
    "sm_clock_hertz": ("sm_mhz", 1e6),
}
MEANS = {
    "graphics_activity_ratio": ("gpm_graphics", 0.01),
    "sm_activity_ratio": ("gpm_sm_active", 0.01),
    "sm_occupancy_ratio": ("gpm_sm_occupancy", 0.01),
    "tensor_activity_ratio": ("gpm_tensor", 0.01),
    "fp32_activity_ratio": ("gpm_fp32", 0.01),
    "dram_activity_ratio": ("gpm_dram", 0.01),
    "pcie_transmit_bytes_per_second": ("gpm_pcie_tx_mibps", 2**20),
    "pcie_receive_bytes_per_second": ("gpm_pcie_rx_mibps", 2**20),
}


class Tick(NamedTuple):
    """20 ms of a recording."""

    watts: float
    row: dict


class Phase:
    """Whole steps of one phase, and the truth about them."""

    def __init__(self, steps, trace, power):
        # NVML's power is a mean of the last second, which must be of this phase.
        steps = [step for step in steps if step["start"] >= steps[0]["start"] + 1]
        start, seconds = steps[0]["start"], steps[-1]["end"] - steps[0]["start"]
        self.waiting = sum(step["waited_s"] for step in steps) / seconds
        self.flops = sum(step["flop"] for step in steps) / seconds / PEAK_FLOPS
        self.step = seconds / len(steps)
        times = [start + n / HZ for n in range(round(seconds * HZ))]
        self.ticks = [Tick(_at(power, time)["power_w"], _at(trace, time)) for time in times]
        self.light = statistics.quantiles([t.watts for t in self.ticks], n=10)[-1] < LIGHT_WATTS

    def loop(self, seconds, shift=0):
        return [self.ticks[(n + shift) % len(self.ticks)] for n in range(round(seconds * HZ))]


def _at(rows, time):
    return rows[bisect_left(rows, time, key=lambda row: row["t"])]


def _table(path):
    with gzip.open(path, "rt") as file:
        return [
            {k: cell if k in ("workload", "phase") else float(cell or 0) for k, cell in row.items()}
            for row in csv.DictReader(file)
        ]


@cache
def phases(folder):
    """By workload and phase."""
    trace, power = _table(folder / "trace.csv.gz"), _table(folder / "power.csv.gz")
    steps = defaultdict(list)
    for step in _table(folder / "steps.csv.gz"):
        steps[step["workload"], step["phase"]].append(step)
    return {key: Phase(rows, trace, power) for key, rows in steps.items()}


def readings(ticks, without=(), interval=2):
    """What the daemon reads from a GPU that plays these ticks. It may lack "gpm" or "samples"."""
    meant = MEANS if "gpm" not in without else {"mean_utilization_ratio": ("util_gpu", 0.01)}
    waveform, means, every = Waveform(), {}, round(interval * HZ)
    gpm_at = 0
    for now in range(every, len(ticks), every):
        values = {name: ticks[now].row[column] * unit for name, (column, unit) in GAUGES.items()}
        if "samples" not in without:
            first = now - min(every, RING)
            milliwatts = [round(1000 * tick.watts) for tick in ticks[first:now]]
            values |= waveform.add(START + first / HZ, START + (now - 1) / HZ, milliwatts)
        if now - gpm_at >= GPM_SECONDS * HZ or not means:
            rows, gpm_at = [tick.row for tick in ticks[gpm_at:now:5]], now
            means = {
                name: unit * statistics.fmean(row[column] for row in rows)
                for name, (column, unit) in meant.items()
            }
        yield START + now / HZ, values | means | {"power_limit_watts": 700}


def frames(gpus, model="NVIDIA H200", **options):
    """Of one job, whose GPUs play these lists of ticks."""
    cards = [Card(index, f"GPU-{index}", model) for index in range(len(gpus))]
    allocation = Allocation((Job("1", tuple(Hold(card.key) for card in cards)),))
    for read in zip(*(readings(ticks, **options) for ticks in gpus), strict=False):
        found = (Gpu(card, values, time) for card, (time, values) in zip(cards, read, strict=True))
        yield Frame(read[0][0], tuple(found), allocation)
