"""Does gpumond slow a job down? Needs a GPU and PyTorch.

    python -m benchmarks.slowdown [--pairs N] [-- FLAGS OF gpumond run]

Rounds of a second alternate between a daemon that runs and one that is stopped by SIGSTOP.
The slow tiers go by the clock, so all of them fall into the rounds in which it runs.
"""

import argparse
import math
import signal
import statistics
import tempfile
import time

import torch

from tests.support.daemon import Daemon, wait_for


def launches(small):
    for _ in range(200):
        small.add_(1)
    torch.cuda.synchronize()


def allocations(_):
    torch.empty(2**24, device="cuda")
    torch.cuda.empty_cache()  # so that each step is a cudaMalloc and a cudaFree


def rate(step, small):
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < 1:
        step(small)
        steps += 1
    return steps / elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=30)
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()
    small = torch.zeros(64, device="cuda")
    with tempfile.TemporaryDirectory() as folder, Daemon(folder, *args.flags) as daemon:
        wait_for(lambda: daemon.samples("gpumond_gpu_job_info"))
        for step in launches, allocations:
            rate(step, small)
            ratios = []
            for pair in range(args.pairs):
                rates = {}
                for order in (signal.SIGSTOP, signal.SIGCONT)[:: 1 if pair % 2 else -1]:
                    daemon.process.send_signal(order)
                    rates[order] = rate(step, small)
                ratios.append(rates[signal.SIGCONT] / rates[signal.SIGSTOP])
            daemon.process.send_signal(signal.SIGCONT)
            margin = 2 * statistics.stdev(ratios) / math.sqrt(len(ratios))
            print(f"{step.__name__}: speed x{statistics.mean(ratios):.3f} ± {margin:.3f} (95%)")


if __name__ == "__main__":
    main()
