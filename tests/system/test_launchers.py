"""Real jobs that torchrun did not start. Each has a pid namespace, in which it is the only job."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import GPUMOND, free_port, wait_for

pytestmark = pytest.mark.system

SCRIPT = Path(__file__).parents[1] / "support/launched_train.py"
LATE_LINE = next(n for n, s in enumerate(SCRIPT.read_text().splitlines(), 1) if "late line" in s)
# The job's output goes to standard error. The shell runs the command at the end of its input.
SHELL = '"$1" "$2" "$3" "$4" >&2 & shift 4; read -r _; "$@"'


@pytest.mark.parametrize(("kind", "ranks"), [("lightning", 2), ("spawn", 3), ("single", 1)])
def test_bare_why_finds_the_job_and_numbers_its_ranks(tmp_path, kind, ranks):
    command = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", SHELL, "sh"]
    command += [sys.executable, SCRIPT, kind, tmp_path, *GPUMOND, "why", "--json"]
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    files = [tmp_path / f"pid{rank}" for rank in range(ranks)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, env=env, **pipes) as shell:
        try:
            wait_for(lambda: all(file.exists() for file in files), 120)
            answer = json.loads(shell.communicate(timeout=60)[0])
        finally:
            shell.kill()
    pids, processes = [int(file.read_text()) for file in files], answer["processes"]
    numbers = range(ranks) if ranks > 1 else [None]
    assert {p["pid"]: p["rank"] for p in processes} == dict(zip(pids, numbers, strict=True))
    assert answer["job_id"] == "pid-2"
    (late,) = (process for process in processes if process["pid"] == pids[-1])
    assert f"{SCRIPT.name}:{LATE_LINE}" in json.dumps(late)
