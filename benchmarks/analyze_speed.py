"""Rows a second and peak memory of `gpumond analyze`, beside a bare pass of csv.reader.

    python benchmarks/analyze_speed.py [--hours 24] [--runs 3]

Each is a whole process, start-up included, timed by the CPU that it used; the best run counts.
The logs replay a real H200's readings at 1 Hz, with noise so that power values rarely repeat.
"""

import argparse
import csv
import gzip
import json
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path
from subprocess import check_output

from gpumond.history.options import LogOptions
from gpumond.history.reader import read_log
from gpumond.history.recording.writer import Recorder
from gpumond.model.snapshot import each_poll
from gpumond.wording.terminal import table

TRACE = Path(__file__).parents[1] / "tests/data/h200/trace.csv"
HEADER = (
    "timestamp, index, name, utilization.gpu [%], utilization.memory [%], power.draw [W], "
    "power.limit [W], memory.used [MiB], clocks.current.sm [MHz]\n"
)
# The peak of a child's memory starts at its parent's, so a small process starts it.
TIMER = """
import json, os, sys
pid = os.spawnv(os.P_NOWAIT, sys.executable, [sys.executable, *sys.argv[1:]])
_, status, use = os.wait4(pid, 0)
print(json.dumps([status, use.ru_utime + use.ru_stime, use.ru_maxrss / 1024]))
"""
CSV_PASS = "import csv, sys\nfor row in csv.reader(open(sys.argv[1])): pass"


def write_log(path, gpus, seconds, varied=False):
    """`varied` is the reader's worst case: memory in use that is new in every row."""
    with TRACE.open() as file:
        trace = list(csv.DictReader(file))
    rng = random.Random(1)
    with path.open("w") as log:
        log.write(HEADER)
        for second in range(seconds):
            stamp = time.strftime("%Y/%m/%d %H:%M:%S", time.localtime(1767225600 + second))
            row = trace[second % len(trace)]
            for gpu in range(gpus):
                watts = float(row["power_w"]) * rng.uniform(0.95, 1.05)
                used = rng.randrange(80_000, 84_000) if varied else float(row["mem_used_mib"])
                log.write(
                    f"{stamp}.{gpu * 7 + second % 900:03}, {gpu}, NVIDIA H200, "
                    f"{row['util_gpu']} %, {row['util_mem']} %, {watts:.2f} W, 700.00 W, "
                    f"{used:.0f} MiB, {row['sm_mhz']} MHz\n"
                )
    return path


def write_job(path, seconds, held_up):
    """Eight GPUs that train. If `held_up`, GPU 3 stalls half of the time and the others spin."""
    rng = random.Random(1)
    with path.open("w") as log:
        log.write(HEADER)
        for second in range(seconds):
            stamp = time.strftime("%Y/%m/%d %H:%M:%S", time.localtime(1767225600 + second))
            for gpu in range(8):
                work = rng.uniform(0.3, 0.7) if held_up else rng.uniform(0.95, 1)
                busy = work if held_up and gpu == 3 else rng.uniform(0.98, 1)
                watts = (125 + 525 * work) * rng.uniform(0.98, 1.02)
                log.write(
                    f"{stamp}.{gpu * 7 + second % 900:03}, {gpu}, NVIDIA H200, {busy * 100:.0f} %, "
                    f"{work * 50:.0f} %, {watts:.2f} W, 700.00 W, 82000 MiB, 1980 MHz\n"
                )
    return path


def zipped(log):
    path = log.with_suffix(".csv.gz")
    with log.open("rb") as plain, gzip.open(path, "wb", compresslevel=1) as packed:
        shutil.copyfileobj(plain, packed)
    return path


def recorded(log):
    path = log.with_suffix(".jsonl.gz")
    origin, frames = read_log(str(log), LogOptions())
    with path.open("wb") as file:
        recorder = Recorder(file.write, origin)
        for frame in each_poll(frames):
            recorder.add(frame)
        recorder.close()
    return path


def measure(runs, *commands):
    """The least CPU seconds, and the MiB, of each list of Python's arguments. They take turns.

    A first run, which does not count, compiles the modules as an installation does.
    """
    results = [[] for _ in commands]
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        for _ in range(runs + 1):
            for arguments, figures in zip(commands, results, strict=True):
                command = [sys.executable, "-c", TIMER, *map(str, arguments)]
                status, *cost = json.loads(check_output(command, env=env).splitlines()[-1])
                if status:
                    sys.exit(f"{arguments} failed")
                figures.append(cost)
    return [min(figures[1:]) for figures in results]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--hours", type=int, default=24, help="of the long logs; a week is 168")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    seconds, results = args.hours * 3600, []
    with tempfile.TemporaryDirectory() as folder:
        hour = write_log(Path(folder, "hour.csv"), 8, 3600)
        eight = write_log(Path(folder, "eight.csv"), 8, seconds)
        varied = write_log(Path(folder, "varied.csv"), 8, seconds, varied=True)
        one = write_log(Path(folder, "one.csv"), 1, seconds)
        for name, path, plain, rows in [
            ("8 GPUs, 1 h", hour, hour, 8 * 3600),
            (f"8 GPUs, {args.hours} h", eight, eight, 8 * seconds),
            ("the same, gzip", zipped(eight), eight, 8 * seconds),
            ("the same, as a recording", recorded(eight), eight, 8 * seconds),
            ("the same, no row like another", varied, varied, 8 * seconds),
            (f"1 GPU, {args.hours} h", one, one, seconds),
        ]:
            ours = ["-m", "gpumond", "analyze", path, "--json"]
            (cpu, memory), (peer, _) = measure(args.runs, ours, ["-c", CSV_PASS, plain])
            rates = (f"{rows / spent:,.0f}" for spent in (cpu, peer))
            results.append([name, f"{rows:,}", *rates, f"{cpu / peer:.1f}", f"{memory:.0f}"])
    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores")
    print(table(["Log", "Rows", "Rows/s", "csv.reader", "Times as long", "Peak MiB"], results))


if __name__ == "__main__":
    main()
