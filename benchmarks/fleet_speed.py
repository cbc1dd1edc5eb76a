"""The CPU time that `gpumond fleet` takes on 12 hours, with the 12 hours before to compare.

python -m benchmarks.fleet_speed [SCRAPE_SECONDS [NODES]]
"""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tests.support import backfill
from tests.support.daemon import gpumond, samples
from tests.support.prometheus import fetch

HOUR, RUNS = 3600, 5
HEALTHY = {
    "xids_watched": 1,
    "ecc_corrected_errors_total": 0,
    "ecc_uncorrected_errors_total": 0,
    "remapped_correctable_rows_total": 0,
    "remapped_uncorrectable_rows_total": 0,
}
READ = "job_gpu", "job_start", "finding", "_info", "gpu_up", "energy", "flops", *HEALTHY


def history(interval: int, count: int) -> Iterator[backfill.Series]:
    """Each node of 8 GPUs runs a job every three hours, and one job in ten has a straggler."""
    end = int(time.time()) + HOUR
    start, jobs = end - 26 * HOUR, []
    nodes = [backfill.Node(f"gpu{n:02}", gauges=HEALTHY) for n in range(count)]
    for place, node in enumerate(nodes):
        for began in range(start + 97 * place % HOUR, end, 3 * HOUR):
            slow = [] if len(jobs) % 10 else [backfill.Finding("straggler", [(node, 2)])]
            times = began, began + 2.8 * HOUR
            jobs.append(backfill.Job(str(len(jobs)), *times, [node], findings=slow, flops=0.4))
    return backfill.history(nodes, jobs, start, end, interval, lambda n: any(w in n for w in READ))


def measure(url: str) -> None:
    def server_seconds() -> float:
        return samples(fetch(f"{url}/metrics"), "process_cpu_seconds_total")[0].value

    for _ in range(RUNS):
        server, own = server_seconds(), sum(os.times()[2:4])
        gpumond("fleet", "--since=12h", "--prometheus.url", url, check=True)
        server, own = server_seconds() - server, sum(os.times()[2:4]) - own
        print(f"Prometheus {server:.2f} s, gpumond {own:.2f} s")


def main(interval: int = 30, count: int = 80) -> None:
    series = history(interval, count)
    with tempfile.TemporaryDirectory() as folder, backfill.prometheus(Path(folder), series) as url:
        measure(url)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
