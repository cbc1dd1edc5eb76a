"""`why` and `profile` on one real NCCL hang. GPUMOND_TEST_DEVICE=cpu tries `why` over gloo."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.daemon import GPUMOND, free_port, gpumond, wait_for

pytestmark = pytest.mark.gpu

SCRIPT = Path(__file__).with_name("late_rank.py")


def line_of(comment):
    lines = enumerate(SCRIPT.read_text().splitlines(), 1)
    return next(f"{SCRIPT.name}:{number}" for number, line in lines if line.endswith(comment))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hang")
    port = free_port()
    command = [*GPUMOND, "profile", "-o", "run.jsonl.gz", "--on-hang", "touch hung", "--"]
    command += [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", SCRIPT, folder]
    command += [os.environ.get("GPUMOND_TEST_DEVICE", "cuda")]
    env = os.environ | {"GPUMOND_DETECT_HANG_AFTER": "10s"}
    env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))  # for a mere checkout
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    marks, pids = [folder / "0", folder / "1"], []
    try:
        wait_for(lambda: process.poll() is not None or all(m.exists() for m in marks), 90)
        assert process.poll() is None, "the ranks have exited"
        (torchrun, first), (_, late) = (map(int, mark.read_text().split()) for mark in marks)
        pids += first, late
        yield SimpleNamespace(folder=folder, torchrun=torchrun, late=late)
    finally:
        process.terminate()
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            process.wait(15)
        said = (folder / "log").read_text()
        before_the_end = said.partition("death signal")[0]
        print(before_the_end[:3000], said[said.rfind("gpumond on ") :][:2000], sep="\n...\n")


def test_why_names_the_late_ranks_line(job):
    start = time.monotonic()
    done = gpumond("why", "--pid", job.torchrun)
    seconds = time.monotonic() - start
    print(f"\n{done.stdout}{done.stderr}exit code {done.returncode} after {seconds:.1f} s")
    # Each line of code belongs to the rank that was named last before it.
    for comment, rank in ("the late line", "1"), ("the waiting line", "0"):
        before, found, _ = done.stdout.partition(line_of(comment))
        assert found, f"{comment} is not named"
        assert re.findall(r"\branks? (\d+)", before, re.IGNORECASE)[-1] == rank
    assert done.stdout.startswith(f"Rank 1 (GPU 0, pid {job.late})")
    assert seconds < 15


def test_profile_saves_the_stacks_and_runs_the_command(job):
    wait_for((job.folder / "hung").exists, 35)
    (saved,) = job.folder.glob("run-stacks-*")
    print(text := saved.read_text())
    assert line_of("the late line") in text
    assert line_of("the waiting line") in text
