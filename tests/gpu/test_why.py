"""`why` and `profile` on one real NCCL hang. GPUMOND_TEST_DEVICE=cpu tries `why` over gloo."""

import json
import os
import re
import signal
import socket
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


def rank_at(comment, text):
    """A line of code belongs to the rank that was named last before it."""
    before, found, _ = " ".join(text.split()).partition(line_of(comment))
    assert found, f"{comment} is not named"
    return int(re.findall(r"\branks? (\d+)", before, re.IGNORECASE)[-1])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hang")
    port, ras_port = free_port(), free_port()
    command = [*GPUMOND, "profile", "-o", "run.jsonl.gz", "--on-hang", "touch hung", "--"]
    command += [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", SCRIPT, folder]
    command += [os.environ.get("GPUMOND_TEST_DEVICE", "cuda")]
    env = os.environ | {
        "GPUMOND_DETECT_HANG_AFTER": "10s",
        "NCCL_RAS_ADDR": f"127.0.0.1:{ras_port}",
    }
    env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))  # for a mere checkout
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    marks, pids = [folder / "0", folder / "1"], []
    try:
        wait_for(lambda: process.poll() is not None or all(m.exists() for m in marks), 90)
        assert process.poll() is None, "the ranks have exited"
        (torchrun, first), (_, late) = (map(int, mark.read_text().split()) for mark in marks)
        pids += first, late
        yield SimpleNamespace(
            folder=folder, torchrun=torchrun, late=late, env=env, ras_port=ras_port
        )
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
    assert rank_at("the late line", done.stdout) == 1
    assert rank_at("the waiting line", done.stdout) == 0
    assert done.stdout.startswith(f"Rank 1 (GPU 0, pid {job.late})")
    assert seconds < 15


def test_profile_saves_the_stacks_and_runs_the_command(job):
    wait_for((job.folder / "hung").exists, 35)
    (saved,) = job.folder.glob("run-stacks-*")
    print(text := saved.read_text())
    assert line_of("the late line") in text
    assert line_of("the waiting line") in text


def test_profile_joins_the_running_job_and_names_the_late_ranks_line(job):
    command = [*GPUMOND, "profile", "--pid", str(job.torchrun), "-o", "joined.jsonl.gz"]
    command += ["--on-hang", "touch joined"]
    options = {"cwd": job.folder, "env": job.env, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as process:
        try:
            wait_for(lambda: (job.folder / "joined").exists() or process.poll() is not None, 40)
        finally:
            process.send_signal(signal.SIGINT)
            print("", said := process.communicate(timeout=20)[1], sep="\n")
            print(report := gpumond("report", job.folder / "joined.jsonl.gz").stdout)
    assert process.returncode == 0
    for text in said.rpartition("gpumond on ")[2], report:
        assert rank_at("the late line", text) == 1
    findings = json.loads(gpumond("report", "--json", job.folder / "joined.jsonl.gz").stdout)
    (hang,) = (finding for finding in findings["findings"] if finding["kind"] == "hang")
    assert [(one["rank"], one["pid"]) for one in hang["processes"] if one["suspect"]] == [
        (1, job.late)
    ]
    assert Path(f"/proc/{job.late}/cmdline").read_bytes(), "the job has ended"


def raw_answer(port, form):
    """With the replies to the commands, since an old release refuses the format."""
    with socket.create_connection(("127.0.0.1", port), 10) as ras, ras.makefile("rb") as replies:
        ras.sendall(f"CLIENT PROTOCOL 2\nSET FORMAT {form}\nVERBOSE STATUS\n".encode())
        return replies.read().decode()


def test_ras_gives_nccls_view(job):
    """It comes last, since a query can crash the job. The text begins with NCCL's version."""
    done = gpumond("why", "--pid", job.torchrun, "--ras")
    print(f"\n{done.stdout}{done.stderr}")
    for form in "text", "json":
        print(f"--- NCCL's answer as {form}\n{raw_answer(job.ras_port, form)}--- end")
    said = " ".join(done.stdout.split())
    assert f"its rank 1 (pid {job.late} on" in said or "MISMATCH" in said  # from JSON, or from text
