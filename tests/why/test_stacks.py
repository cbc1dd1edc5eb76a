import json
import os
import subprocess
import sys

import pytest

from gpumond.host import stacks
from gpumond.host.procfs import Procfs
from gpumond.model.rank import Call
from tests.support.shell import idle_shell

THREADS = """\
import threading, time
threading.Thread(target=lambda: time.sleep(60), daemon=True).start()
def train(): print(flush=True); time.sleep(60)
train()
"""


def test_python_gives_its_main_thread_and_another_program_says_what_it_is():
    python = subprocess.Popen([sys.executable, "-S", "-c", THREADS], stdout=subprocess.PIPE)
    with python, idle_shell() as other:
        python.stdout.readline()
        taken = stacks.take_stack(python.pid), stacks.take_stack(other.pid)
        python.kill()
    assert taken == ((Call("train", "<string>", 3), Call("<module>", "<string>", 4)), "not_python")


def dump(*names):
    frames = ([{"name": name, "filename": "a.py", "line": 1}] * 999 for name in names)
    return json.dumps([{"os_thread_id": None, "frames": its} for its in frames])


@pytest.fixture
def py_spy(tmp_path, monkeypatch):
    def install(script):
        (tmp_path / "py-spy").write_text(f"#!/bin/sh\ncd {tmp_path}\n{script}")
        (tmp_path / "py-spy").chmod(0o755)

    monkeypatch.setattr(stacks, "py_spy", lambda: str(tmp_path / "py-spy"))
    monkeypatch.setattr(stacks, "Procfs", lambda: Procfs(str(tmp_path)))
    (tmp_path / "sys/kernel/yama").mkdir(parents=True)
    return install


def test_a_torn_read_is_tried_again_and_threads_need_no_ids(py_spy, tmp_path):
    (tmp_path / "torn").write_text(dump("\0"))
    (tmp_path / "whole").write_text(dump("side", "Trainer.main"))
    py_spy("cat torn; mv whole torn; true")
    assert stacks.take_stack(os.getpid()) == (Call("main", "a.py", 1),) * stacks.MAX_CALLS


@pytest.mark.parametrize("scope, refusal", [("0", "permission"), ("1", "yama")])
def test_refusals_are_told_apart(py_spy, tmp_path, scope, refusal):
    (tmp_path / "sys/kernel/yama/ptrace_scope").write_text(f"{scope}\n")
    py_spy("echo 'Permission Denied: Try running again' >&2; exit 1")
    assert stacks.take_stack(os.getpid()) == refusal


def test_it_gives_up_on_a_stuck_read(py_spy):
    py_spy("exec sleep 600")
    assert stacks.take_stack(os.getpid(), 0.02) == "failed"
