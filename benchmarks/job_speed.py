"""Times `gpumond job` on 64 nodes of 8 GPUs for 24 hours, beside reading one metric's samples.

python -m benchmarks.job_speed [SCRAPE_SECONDS]
"""

import sys
import tempfile
import time
from pathlib import Path

from tests.support import backfill
from tests.support.daemon import gpumond
from tests.support.prometheus import fetch

UNREAD = (
    "gpumond_gpu_time_seconds_total",
    "gpumond_gpu_energy_joules_total",
    "gpumond_gpu_serial_info",
)


def main(interval: int) -> None:
    end = int(time.time()) - 3600
    nodes = [backfill.Node(f"gpu{n:02}") for n in range(64)]
    finding = backfill.Finding("straggler", [(nodes[9], 2)])
    job = backfill.Job("4242", end - 86400, end, nodes, findings=[finding])
    series = backfill.history(
        nodes, [job], job.start, end + 600, interval, lambda n: n not in UNREAD
    )
    with tempfile.TemporaryDirectory() as folder, backfill.prometheus(Path(folder), series) as url:
        start = time.monotonic()
        done = gpumond("job", "4242", "--prometheus.url", url, check=True)
        middle = time.monotonic()
        fetch(f"{url}/api/v1/query?query=gpumond_gpu_power_watts%5B26h%5D")
        ours, raw = middle - start, time.monotonic() - middle
    print(done.stdout.partition("\n")[0])
    print(f"scraped every {interval} s: {ours:.1f} s, {ours / raw:.1f} times one metric's samples")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 60)
