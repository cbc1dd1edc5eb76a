"""Whether launching a kernel costs more once `profile --trace` is over. Needs a GPU and PyTorch.

    python -m benchmarks.trace_aftermath

A machine's speed varies by more than the effect, so each program divides the time of a launch by
that of the same operation on the CPU, in interleaved rounds. Several programs run at once.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.trace_slowdown import TRACED_SECONDS, step_ends
from tests.gpu.traced import KINDS
from tests.support.daemon import GPUMOND

COPIES, ROUNDS, CALLS = 4, 200, 200


def seconds(tensor):
    start = time.perf_counter()
    for _ in range(CALLS):
        tensor.add_(1)
    return time.perf_counter() - start


def job(case):
    import torch

    step = KINDS["torch-tiny"]()
    step()
    step_ends(step, TRACED_SECONDS)
    began = Path(os.environ.get("GPUMOND_TRACE", ""), f"{os.getpid()}.began")
    while began.exists():
        step_ends(step, 0.2)
    if case == "after PyTorch's profiler":
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
            step()
    step_ends(step, 2)
    on_gpu, on_cpu, ratios = torch.zeros(64, device="cuda"), torch.zeros(64, device="cpu"), []
    for _ in range(ROUNDS):
        ratios.append(seconds(on_gpu) / seconds(on_cpu))
        torch.cuda.synchronize()
    print(statistics.median(ratios))


def main():
    with tempfile.TemporaryDirectory() as folder:
        traced = [*GPUMOND, "profile", "-o", f"{folder}/", "--trace", "--"]
        cases = {
            "never traced": [],
            "after profile --trace": traced,
            "after PyTorch's profiler": [],
        }
        running = {
            case: [
                subprocess.Popen(
                    [*before, sys.executable, "-m", __spec__.name, case], stdout=subprocess.PIPE
                )
                for _ in range(COPIES)
            ]
            for case, before in cases.items()
        }
        costs = {c: sorted(float(p.communicate()[0]) for p in each) for c, each in running.items()}
    usual = statistics.median(costs["never traced"])
    for case, each in costs.items():
        low, middle, high = (cost / usual for cost in (each[0], statistics.median(each), each[-1]))
        print(f"{case}: a launch costs x{middle:.3f}, from {low:.3f} to {high:.3f}")


if __name__ == "__main__":
    job(sys.argv[1]) if sys.argv[1:] else main()
