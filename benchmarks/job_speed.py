"""Times `gpumond job` on nodes of 8 GPUs for 24 hours, beside reading one metric's samples.

python -m benchmarks.job_speed [SCRAPE_SECONDS [NODES]]
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from gpumond.history.prometheus.job_history import MEANS
from tests.support import backfill
from tests.support.daemon import gpumond
from tests.support.prometheus import fetch

UNREAD = (
    "gpumond_gpu_time_seconds_total",
    "gpumond_gpu_energy_joules_total",
    "gpumond_gpu_serial_info",
)
MADE_UP = "power_limit_watts", "memory_total_bytes"


def history(interval: int, count: int) -> Iterator[backfill.Series]:
    """With every reading that the command asks for."""
    end = int(time.time()) - 3600
    nodes = [backfill.Node(f"gpu{n:02}") for n in range(count)]
    finding = backfill.Finding("straggler", [(nodes[-1], 2)])
    job = backfill.Job("4242", end - 86400, end, nodes, findings=[finding])
    for series in backfill.history(
        nodes, [job], job.start, end + 600, interval, lambda name: name not in UNREAD
    ):
        yield series
        if series.name == "gpumond_gpu_utilization_ratio":
            yield from (series._replace(name=f"gpumond_gpu_{n}") for n in MEANS if n not in MADE_UP)


def main(interval: int = 15, count: int = 16) -> None:
    series = history(interval, count)
    with tempfile.TemporaryDirectory() as folder, backfill.prometheus(Path(folder), series) as url:
        start = time.monotonic()
        done = gpumond("job", "4242", "--prometheus.url", url, check=True)
        middle = time.monotonic()
        fetch(f"{url}/api/v1/query?query=gpumond_gpu_power_watts%5B26h%5D")
        ours, raw = middle - start, time.monotonic() - middle
    print(done.stdout.partition("\n")[0])
    print(f"scraped every {interval} s: {ours:.1f} s, {ours / raw:.1f} times one metric's samples")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
