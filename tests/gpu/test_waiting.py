"""The daemon and `profile` beside real NCCL waits, held to the job's own timers.

Neither workload is in the recordings that the method was made from, and each waits from its start.
"""

import csv
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.daemon import GPUMOND, Daemon, free_port, gpumond, wait_for

pytestmark = pytest.mark.gpu

RANKS = Path(__file__).with_name("timed_ranks.py")
SECONDS = 85


def true_times(path):
    """The seconds of waiting, of the whole and of a step, and the FLOPs a second."""
    steps = list(csv.DictReader(path.read_text().splitlines()))
    seconds = float(steps[-1]["end"]) - float(steps[0]["start"])
    waited, flop = (sum(float(step[name]) for step in steps) for name in ("waited_s", "flop"))
    return waited, seconds, seconds / len(steps), flop / seconds


@pytest.mark.parametrize("workload", ["convnext", "bert"])
def test_the_waiting_and_the_step_are_the_jobs_own(tmp_path, workload):
    steps, recording = tmp_path / "steps.csv", tmp_path / "run.jsonl.gz"
    command = [*GPUMOND, "profile", "--output", recording, "--", sys.executable]
    command += ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", RANKS, steps, workload, f"waits-much={SECONDS}"]
    with Daemon(tmp_path) as daemon, subprocess.Popen(command) as job:
        wait_for(lambda: steps.exists() and steps.read_text().count("\n") > 1, 120)
        time.sleep(SECONDS - 5)
        status, shown = daemon.status(), daemon.command("status").stdout
        ratio, step, flops = (
            daemon.value(f"gpumond_gpu_{name}")
            for name in ("waiting_ratio", "step_seconds", "flops_ratio")
        )
    waited, seconds, true_step, flop_rate = true_times(steps)
    report = json.loads(gpumond("report", recording, "--json").stdout)
    [gpu] = report["gpus"]
    profiled = gpu["waiting_seconds"] / seconds, gpu["step_seconds"]
    print(shown, f"{workload}: the waiting share and the step", sep="\n")
    print(f"  true    {waited / seconds:.3f} {true_step:.4f}, {flop_rate / 1e12:.0f} TFLOP/s")
    print(f"  daemon  {ratio} {step}, FLOP utilization {flops}")
    print(f"  profile {profiled[0]:.3f} {profiled[1]}")
    assert job.returncode == 0
    assert (ratio, profiled[0]) == pytest.approx((waited / seconds,) * 2, abs=0.1)
    assert (step, profiled[1]) == pytest.approx((true_step,) * 2, rel=0.05)
    for findings in status["findings"], report["findings"]:
        assert [finding["kind"] for finding in findings] == ["waiting"]
