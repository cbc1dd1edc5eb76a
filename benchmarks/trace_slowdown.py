"""What `profile --trace` costs a program, beside PyTorch's profiler. Needs a GPU and PyTorch.

    python -m benchmarks.trace_slowdown [KIND...]

Each program runs alone, and then under `profile --trace` until well after tracing has ended.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from tests.gpu.traced import KINDS
from tests.support.daemon import GPUMOND

WARM_SECONDS, SAMPLE_SECONDS, TRACED_SECONDS = 1, 2, 6


def step_ends(step, seconds):
    ends = [time.time()]
    while ends[-1] - ends[0] < seconds:
        step()
        ends.append(time.time())
    return ends


def job(kind, traced):
    step = KINDS[kind]()
    step()
    found = {"early": step_ends(step, TRACED_SECONDS if traced else WARM_SECONDS)}
    if traced:
        while Path(os.environ["GPUMOND_TRACE"], f"{os.getpid()}.began").exists():
            found["early"] += step_ends(step, 0.2)
    found["late"] = step_ends(step, SAMPLE_SECONDS)
    if not traced:
        from torch.profiler import ProfilerActivity, profile

        with profile(activities=[ProfilerActivity.CUDA]):
            step()
            found["peer"] = step_ends(step, SAMPLE_SECONDS / 2)
    print(json.dumps(found))


def run(kind, *before):
    command = [*before, sys.executable, "-m", __spec__.name, kind, "--job"]
    done = subprocess.run(command + ["--traced"] * bool(before), capture_output=True, check=True)
    return json.loads(done.stdout)


def rate(ends):
    return (len(ends) - 1) / (ends[-1] - ends[0])


def traced_span(folder):
    (path,) = Path(folder).glob("*-trace-*.json.gz")
    trace = json.loads(gzip.decompress(path.read_bytes()))
    if missing := trace["gpumond"]["missing_kernels"]:
        print(f"this trace lacks {missing} kernels")
    starts = [event["ts"] / 1e6 for event in trace["traceEvents"] if event["cat"] == "kernel"]
    base = trace["baseTimeNanoseconds"] / 1e9
    return base + min(starts), base + max(starts), len(starts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["torch", "torch-tiny", "inference"])
    parser.add_argument("--job", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--traced", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        job(args.kinds[0], args.traced)
        return
    for kind in args.kinds:
        alone = run(kind)
        with tempfile.TemporaryDirectory() as folder:
            traced = run(kind, *GPUMOND, "profile", "-o", f"{folder}/", "--trace", "--")
            first, last, kernels = traced_span(folder)
        usual = rate(alone["late"])
        during = rate([end for end in traced["early"] if first <= end <= last])
        longest = max(end - start for start, end in pairwise(traced["early"]))
        print(
            f"{kind}: {usual:.1f} steps a second alone; traced x{during / usual:.3f}, "
            f"afterwards x{rate(traced['late']) / usual:.3f}, "
            f"under PyTorch's profiler x{rate(alone['peer']) / usual:.3f}; "
            f"{kernels / (last - first):.0f} kernels a second, longest step {longest:.3f} s"
        )


if __name__ == "__main__":
    main()
