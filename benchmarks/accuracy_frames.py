"""Composes a job's frames from recordings of one GPU that played each rank's part in turn."""

import csv
import json
import random
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation, Hold, Job
from gpumond.model.readings import MEAN_POWER, MIB
from gpumond.model.snapshot import Frame

DATA = Path(__file__).resolve().parents[1] / "tests/data"
T0 = 1_767_225_600
Script = Callable[[int, float], str]  # the part that a GPU plays at a time
GPM_SECONDS = 16  # between the daemon's reads of activity and traffic
GPM_COLUMNS = {
    "graphics_activity_ratio": ("gpm_graphics", 0.01),
    "sm_activity_ratio": ("gpm_sm_active", 0.01),
    "sm_occupancy_ratio": ("gpm_sm_occupancy", 0.01),
    "tensor_activity_ratio": ("gpm_tensor", 0.01),
    "dram_activity_ratio": ("gpm_dram", 0.01),
    "pcie_transmit_bytes_per_second": ("gpm_pcie_tx_mibps", MIB),
    "pcie_receive_bytes_per_second": ("gpm_pcie_rx_mibps", MIB),
}


class Sample(NamedTuple):
    busy: float
    memory: float
    watts: float
    used: float
    hertz: float
    gpm: tuple[float, ...]  # in the order of GPM_COLUMNS; empty where it was not read


class OtherCard(NamedTuple):
    """A card whose power is the recording's, stretched between published figures."""

    model: str
    limit: float
    resting: float
    spinning: float


class Conditions(NamedTuple):
    step: float = 2
    without: tuple[str, ...] = ()  # readings, or "model"
    lockstep: bool = False  # every rank at the same point of its recording, not at random
    card: OtherCard | None = None
    energy: bool = False  # the counter that the daemon reads, and that logs lack
    traffic: bool = False  # GPM's means of activity and PCIe traffic, as the daemon reads them


class Recording:
    def __init__(self, folder: Path) -> None:
        with (folder / "trace.csv").open() as file:
            rows = list(csv.DictReader(file))
        self.name = folder.name
        self.limit = float(rows[0]["power_limit_w"])
        self._phases = {p["name"]: p for p in json.loads((folder / "phases.json").read_text())}
        self.samples = {
            name: [_sample(row) for row in rows if p["start"] + 2 <= float(row["t"]) <= p["end"]]
            for name, p in self._phases.items()
        }
        self.watts = {name: fmean(s.watts for s in all_) for name, all_ in self.samples.items()}
        self.gpm = {name: [s.gpm for s in all_ if s.gpm] for name, all_ in self.samples.items()}
        self.has_traffic = all(self.gpm.values())
        self.jobs = [n.removesuffix("-healthy") for n in self.samples if n.endswith("-healthy")]
        self.others = [n for n in self.samples if not n.startswith((*self.jobs, "hang", "idle"))]
        self.resting = self.samples["hang-asleep"][-1].watts
        self.spinning = self.samples["hang-spinning"][-1].watts

    def waiting(self, part: str) -> float:
        """The true share of time spent spinning, from the steps that were finished."""
        if "-waiting-" not in part:
            return float(part.startswith("hang-spinning"))
        return 1 - self._rate(part) / self._rate(part.partition("-waiting-")[0] + "-healthy")

    def _rate(self, part: str) -> float:
        phase = self._phases[part]
        return phase["steps"] / (phase["end"] - phase["start"])

    def gpm_means(self, parts: Iterable[str], rng: random.Random) -> dict[str, float]:
        """Over a time in which these parts were played, one a second."""
        drawn = (sample for part in parts for sample in rng.choices(self.gpm[part], k=3))
        return dict(zip(GPM_COLUMNS, map(fmean, zip(*drawn, strict=True)), strict=True))

    def rescale(self, watts: float, part: str, card: OtherCard) -> float:
        spun = self.waiting(part)
        work = watts - self.resting - spun * (self.spinning - self.resting)
        scaled = work * (card.limit - card.resting) / (self.limit - self.resting)
        return card.resting + scaled + spun * (card.spinning - card.resting)


@cache
def recording(name: str) -> Recording:
    return Recording(DATA / name)


def _sample(row: dict[str, str]) -> Sample:
    gpm = [(row.get(column), unit) for column, unit in GPM_COLUMNS.values()]
    return Sample(
        float(row["util_gpu"]) / 100,
        float(row["util_mem"]) / 100,
        float(row["power_w"]),
        float(row["mem_used_mib"]) * MIB,
        float(row["sm_mhz"]) * 1e6,
        tuple(float(text) * unit for text, unit in gpm) if all(text for text, _ in gpm) else (),
    )


def one_job(gpus: int) -> Allocation:
    return Allocation((Job("1", tuple(Hold(str(index)) for index in range(gpus))),))


def compose(
    source: Recording,
    script: Script,
    gpus: int,
    seconds: float,
    conditions: Conditions = Conditions(),  # noqa: B008
    seed: int | str = 0,
) -> Iterator[Frame]:
    """Each GPU has its own bias in power, of up to 6% either way."""
    rng, other = random.Random(seed), conditions.card
    model = other.model if other else f"NVIDIA {source.name.upper()}"
    limit = other.limit if other else source.limit
    cards = [Card(i, model=None if "model" in conditions.without else model) for i in range(gpus)]
    biases = [rng.uniform(0.94, 1.06) for _ in cards]
    allocation = one_job(gpus)
    # Its own generator, so that the other readings are the same with traffic and without.
    gpm_rng, gpm = random.Random(f"{seed} gpm"), [{} for _ in cards]
    for tick in range(int(seconds / conditions.step)):
        time, place, readings = tick * conditions.step, rng.random(), []
        for card, bias in zip(cards, biases, strict=True):
            part = script(card.index, time)
            samples = source.samples[part]
            sample = samples[int(len(samples) * (place if conditions.lockstep else rng.random()))]
            watts = source.rescale(sample.watts, part, other) if other else sample.watts
            values = {
                "utilization_ratio": sample.busy,
                "memory_activity_ratio": sample.memory,
                "power_watts": min(watts * bias, limit),
                "power_limit_watts": limit,
                "memory_used_bytes": sample.used,
                "sm_clock_hertz": sample.hertz,
            }
            if conditions.energy and tick:
                past = (script(card.index, time - ago) for ago in range(int(conditions.step)))
                values[MEAN_POWER] = bias * fmean(map(source.watts.__getitem__, past))
            if conditions.traffic and tick and time % GPM_SECONDS < conditions.step:
                past = (script(card.index, max(0, time - ago)) for ago in range(GPM_SECONDS))
                gpm[card.index] = source.gpm_means(past, gpm_rng)
            values |= gpm[card.index]
            for name in conditions.without:
                values.pop(name, None)
            readings.append(Gpu(card, values, T0 + time))
        yield Frame(T0 + time, tuple(readings), allocation)
