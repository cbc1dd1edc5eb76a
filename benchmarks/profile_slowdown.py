"""Does `gpumond profile`, with stacks, slow a launch-bound job down? Needs a GPU and PyTorch.

    python -m benchmarks.profile_slowdown [--seconds N] [--threads N] [--device cpu]

The job stops and continues its own recorder in rounds of 20 ms, so drift cancels out. What
falls due while the recorder is stopped is done once it runs, so the result errs on the slow side.
"""

import argparse
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from gpumond.history.options import LogOptions
from gpumond.history.reader import read_log
from gpumond.host.stacks import MAX_THREADS
from tests.support.daemon import GPUMOND, children

ROUND_SECONDS, WARM_SECONDS = 0.02, 4
LAUNCHES = 50  # in a step
DEPTH = 20  # of the first other thread's stack


def rate(step, seconds=ROUND_SECONDS):
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        step()
        steps += 1
    return steps / elapsed


def rest(depth):
    return rest(depth - 1) if depth else threading.Event().wait()


def job(device, seconds, threads):
    import torch

    for number in range(threads):  # each with a stack of its own, so that all are recorded
        threading.Thread(target=rest, args=(DEPTH + number,), daemon=True).start()
    small = torch.zeros(64, device=device)

    def launches():
        for _ in range(LAUNCHES):
            small.add_(1)
        small[0].item()

    rate(launches, WARM_SECONDS)
    # The recorder leads a session, with NVML's process and py-spy in its process group.
    (recorder,) = (pid for pid in children(os.getppid()) if os.getsid(pid) == pid)
    pairs = []
    try:
        for pair in range(round(seconds / 2 / ROUND_SECONDS)):
            rates = {}
            for order in (signal.SIGSTOP, signal.SIGCONT)[:: 1 if pair % 2 else -1]:
                os.killpg(recorder, order)
                rates[order] = rate(launches)
            pairs.append((rates[signal.SIGCONT], rates[signal.SIGSTOP]))
    finally:
        os.killpg(recorder, signal.SIGCONT)
    alone = statistics.mean(stopped for _, stopped in pairs)
    changes = [(running - stopped) / alone for running, stopped in pairs]
    margin = 2 * statistics.stdev(changes) / math.sqrt(len(changes))
    print(
        f"speed x{1 + statistics.mean(changes):.4f} ± {margin:.4f} (95%), "
        f"{len(pairs)} pairs, {LAUNCHES * alone:.0f} launches a second"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=100)
    parser.add_argument("--threads", type=int, default=16, help="besides the main one")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--job", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        job(args.device, args.seconds, args.threads)
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.jsonl.gz")
        command = [sys.executable, "-m", __spec__.name, "--job", *sys.argv[1:]]
        subprocess.run([*GPUMOND, "profile", "-o", path, "--", *command], check=True)
        frames = list(read_log(str(path), LogOptions())[1])
    tasks = [rank.main for frame in frames for rank in frame.ranks if rank.main.stack]
    in_step = sum(any(call.function == "launches" for call in task.stack) for task in tasks)
    threads = statistics.median([len(task.threads) for task in tasks] or [0])
    readings = len({gpu.read_at for frame in frames for gpu in frame.gpus} - {None})
    print(
        f"recorded {in_step} stacks of the step, with {threads:.0f} other threads each, "
        f"and {readings} readings of the GPU"
    )
    if in_step < args.seconds / 4 or threads < min(args.threads, MAX_THREADS):
        sys.exit("too few stacks were taken for this to measure their cost")


if __name__ == "__main__":
    main()
