"""What history costs on Prometheus's disk: python -m benchmarks.retention

A demo node is scraped on a simulated clock, and promtool packs the samples as Prometheus does.
The readings of the real GPUs in tests/data are packed too, to show how near the demo comes.
"""

import csv
import json
import subprocess
import tempfile
from pathlib import Path

from gpumond.daemon.config import Config
from tests.support.pipeline import Rig
from tests.support.prometheus import ROOT

SCRAPE_SECONDS = 15
SCRAPES = 4 * 3600 // SCRAPE_SECONDS
SCRAPES_A_MONTH = 30 * 86400 // SCRAPE_SECONDS
GPUS = 8
READINGS = {  # a trace's column, its metric, and the factor between their units
    "util_gpu": ("utilization_ratio", 0.01),
    "util_mem": ("memory_activity_ratio", 0.01),
    "power_w": ("power_watts", 1),
    "mem_used_mib": ("memory_used_bytes", 2**20),
    "sm_mhz": ("sm_clock_hertz", 1e6),
    "temp_c": ("temperature_celsius", 1),
}


def pack(scrapes):
    """The bytes a sample of the chunks and of the whole block, and the samples a scrape."""
    with tempfile.TemporaryDirectory() as name:
        source, blocks = Path(name, "samples"), Path(name, "blocks")
        with source.open("w") as file:
            for number, lines in enumerate(scrapes):
                file.writelines(f"{line} {number * SCRAPE_SECONDS}\n" for line in lines)
            file.write("# EOF\n")
        command = "promtool", "tsdb", "create-blocks-from", "openmetrics", "--max-block-duration=6h"
        subprocess.run([*command, source, blocks], check=True, capture_output=True)
        metas = [json.loads(path.read_text()) for path in blocks.glob("*/meta.json")]
        samples = sum(meta["stats"]["numSamples"] for meta in metas)
        chunks, index = (
            sum(path.stat().st_size for path in blocks.glob(pattern))
            for pattern in ("*/chunks/*", "*/index")
        )
    return chunks / samples, (chunks + index) / samples, samples / len(scrapes)


def demo_scrapes():
    rig, scrapes = Rig(Config(demo="straggler", interval=5)), []
    for _ in range(SCRAPES):
        rig.advance(SCRAPE_SECONDS)
        scrapes.append([line for line in rig.text().splitlines() if not line.startswith("#")])
    return scrapes


def real_scrapes(name):
    """Each row stands for a scrape: the traces are minutes long."""
    with (ROOT / "tests/data" / name / "trace.csv").open() as file:
        return [
            [f"{metric} {round(float(row[c]) * by, 4)}" for c, (metric, by) in READINGS.items()]
            for row in csv.DictReader(file)
        ]


def only(scrapes, wanted):
    return [[line for line in lines if wanted(line.partition("{")[0])] for lines in scrapes]


def main():
    scrapes = demo_scrapes()
    by_link = {name for line in scrapes[0] if 'link="' in line for name in line.split("{")[:1]}
    for title, kept in (
        ("all series", scrapes),
        ("without links", only(scrapes, lambda name: name not in by_link)),
    ):
        _, size, series = pack(kept)
        month = size * series * SCRAPES_A_MONTH / GPUS / 1e6
        print(
            f"{title}: {series:.0f} series, {size:.2f} bytes a sample, {month:.0f} MB a GPU-month"
        )
    names = {f"gpumond_gpu_{metric}" for metric, _ in READINGS.values()}
    six = {"demo": only(scrapes, names.__contains__)}
    for name, kept in (six | {name: real_scrapes(name) for name in ("h100", "h200")}).items():
        print(f"six readings, {name}: {pack(kept)[0]:.2f} bytes a sample, without the index")


if __name__ == "__main__":
    main()
