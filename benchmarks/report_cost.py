"""Time and memory of `gpumond report` on large, made-up inputs, each beside a plain reader.

python -m benchmarks.report_cost [--hours 168] [--trace-mb 300]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.analyze_speed import CSV_PASS, write_log

GPUMOND = [sys.executable, "-m", "gpumond"]


def write_trace(path, megabytes):
    with path.open("w") as file:
        file.write('{"traceEvents": [{}')
        for n in range(sys.maxsize):
            event = {
                "ph": "X",
                "cat": ("cpu_op", "cuda_runtime", "kernel")[n % 3],
                "name": f"void at::native::vectorized_elementwise_kernel<4, Functor{n % 300}>",
                "pid": 0,
                "tid": 7,
                "ts": n * 10.125,
                "dur": 25.5,
                "args": {"External id": n, "correlation": n, "stream": 7, "grid": [128, 1, 1]},
            }
            file.write(",\n" + json.dumps(event))
            if n % 1000 == 0 and file.tell() > megabytes * 1e6:
                break
        file.write("]}")


def cost(*command):
    """CPU seconds and peak MiB."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def compare(what, ours, peer_name, peer):
    print(
        f"{what}: {ours[0]:.1f} CPU s and {ours[1]:.0f} MiB, which is {ours[0] / peer[0]:.2f} "
        f"times the time and {ours[1] / peer[1]:.2f} times the memory of {peer_name}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, default=168)
    parser.add_argument("--trace-mb", type=float, default=300)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log, page, trace = (Path(folder, name) for name in ("log.csv", "page.html", "trace.json"))
        write_log(log, 8, round(args.hours * 3600))
        what, ours = f"{args.hours:g} h of 8 GPUs", cost(*GPUMOND, "report", log, "--html", page)
        compare(what, ours, "`gpumond analyze`", cost(*GPUMOND, "analyze", log))
        compare(what, ours, "csv.reader", cost(sys.executable, "-c", CSV_PASS, log))
        print(f"its page: {page.stat().st_size / 1024:.0f} KiB")

        write_trace(trace, args.trace_mb)
        ours = cost(*GPUMOND, "report", "--kernels", trace)
        peer = cost(sys.executable, "-c", "import json, sys; json.load(open(sys.argv[1]))", trace)
        compare(f"a trace of {args.trace_mb:g} MB", ours, "json.load", peer)


if __name__ == "__main__":
    main()
