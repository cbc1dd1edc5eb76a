"""Time and memory of `gpumond report` on large, made-up inputs, each beside a plain reader.

python -m benchmarks.report_cost [--hours 6] [--runs 3] [--trace-mb 300]

The logs are of 8 GPUs at 1 Hz: a healthy job, and one that a stalling GPU holds up throughout.
Each figure is the CPU time of a whole process, in the best of the runs.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.analyze_speed import CSV_PASS, measure, write_job

REPORT = ["-m", "gpumond", "report"]
JSON_LOAD = "import json, sys; json.load(open(sys.argv[1]))"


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


def compare(what, peer_name, ours, peer):
    print(
        f"{what}: {ours[0]:.2f} CPU s and {ours[1]:.0f} MiB, which is {ours[0] / peer[0]:.1f} "
        f"times the time of {peer_name} ({peer[0]:.2f} CPU s and {peer[1]:.0f} MiB)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, default=6)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--trace-mb", type=float, default=300, help="0 leaves it out")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log, trace = Path(folder, "log.csv"), Path(folder, "trace.json")
        for held_up, job in enumerate(["a healthy job", "a job that is held up"]):
            write_job(log, round(args.hours * 3600), held_up)
            costs = measure(args.runs, [*REPORT, log], ["-c", CSV_PASS, log])
            compare(f"{args.hours:g} h of {job}", "csv.reader", *costs)
        if args.trace_mb:
            write_trace(trace, args.trace_mb)
            costs = measure(1, [*REPORT, "--kernels", trace], ["-c", JSON_LOAD, trace])
            compare(f"a trace of {args.trace_mb:g} MB", "json.load", *costs)


if __name__ == "__main__":
    main()
