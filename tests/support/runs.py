"""Composes runs from the parts that one H200 played, with the truth known."""

import csv
import itertools
import json
from functools import cache
from pathlib import Path

from gpumond.analysis.run.merge import summarize
from gpumond.detect.thresholds import Thresholds
from gpumond.history.recording.writer import Recorder
from gpumond.history.runs.nodes import InputFile
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation, Hold, Job
from gpumond.model.snapshot import Frame, Origin
from gpumond.views.report.document import document

DATA = Path(__file__).parents[1] / "data"
START, MIB = 1_760_000_000, 2**20
COLUMNS = {
    "util_gpu": ("utilization_ratio", 0.01),
    "util_mem": ("memory_activity_ratio", 0.01),
    "power_w": ("power_watts", 1),
    "power_limit_w": ("power_limit_watts", 1),
    "mem_used_mib": ("memory_used_bytes", MIB),
    "gpm_sm_active": ("sm_activity_ratio", 0.01),
    "gpm_tensor": ("tensor_activity_ratio", 0.01),
    "gpm_dram": ("dram_activity_ratio", 0.01),
    "gpm_pcie_tx_mibps": ("pcie_transmit_bytes_per_second", MIB),
    "gpm_pcie_rx_mibps": ("pcie_receive_bytes_per_second", MIB),
}
GPM = tuple(name for column, (name, _) in COLUMNS.items() if column.startswith("gpm"))


@cache
def _parts():
    rows = list(csv.DictReader((DATA / "h200/trace.csv").read_text().splitlines()))
    return {
        part["name"]: [
            {name: float(row[c]) * scale for c, (name, scale) in COLUMNS.items() if row[c]}
            | {"memory_total_bytes": 143771 * MIB}
            for row in rows
            if part["start"] + 2 < float(row["t"]) < part["end"] - 0.5
        ]
        for part in json.loads((DATA / "h200/phases.json").read_text())
    }


def play(part, seconds, without=(), **changes):
    """Readings at 5 Hz. Add such lists up for a GPU that plays one part after another."""
    readings = [
        {name: value for name, value in (values | changes).items() if name not in without}
        for values in _parts()[part]
    ]
    return list(itertools.islice(itertools.cycle(readings), round(seconds * 5)))


def frames(*gpus, node="n1", start=START, every=1, phases=(), job="7", first_index=0):
    """`every` keeps each nth reading, and `phases` holds (name, second at which it begins)."""
    cards = [
        Card(index, f"GPU-{node}-{index}", "NVIDIA H200")
        for index in range(first_index, first_index + len(gpus))
    ]
    kind = "log" if job.isdecimal() else "launcher"
    allocation = Allocation((Job(job, tuple(Hold(card.key) for card in cards), source=kind),))
    for n in range(0, len(gpus[0]), every):
        time = start + n / 5
        begun = [name for name, second in phases if n / 5 > second]
        read = (Gpu(card, gpu[n], time) for card, gpu in zip(cards, gpus, strict=True))
        yield Frame(time, tuple(read), allocation, begun[-1] if begun else None)


def source(*gpus, node="n1", **options):
    return InputFile(f"{node}.jsonl.gz", Origin(node), frames(*gpus, node=node, **options))


def summary_of(*sources):
    return summarize(sources, Thresholds())


def report_of(*gpus, trace=None, **options):
    return document(summary_of(source(*gpus, **options)), trace)


def kinds(report):
    return [advice["kind"] for advice in report["advice"]]


def record(path, origin, run):
    with path.open("wb") as file:
        recorder = Recorder(file.write, origin)
        for frame in run:
            recorder.add(frame)
        recorder.close()
    return str(path)
