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
for _ in range(3): threading.Thread(target=lambda: time.sleep(60), name="log", daemon=True).start()
def train(): print(flush=True); time.sleep(60)
train()
"""


def test_python_gives_its_threads_and_another_program_says_what_it_is():
    python = subprocess.Popen([sys.executable, "-S", "-c", THREADS], stdout=subprocess.PIPE)
    with python, idle_shell() as other:
        python.stdout.readline()
        taken, refusal = stacks.take_stack(python.pid), stacks.take_stack(other.pid)
        python.kill()
    assert taken.main == (Call("train", "<string>", 3), Call("<module>", "<string>", 4))
    assert ("log", Call("<lambda>", "<string>", 2)) in [(t.name, t.stack[0]) for t in taken.threads]
    assert refusal == "not_python"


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
    assert stacks.take_stack(os.getpid()).main == (Call("main", "a.py", 1),) * stacks.MAX_CALLS


def test_threads_are_bounded_and_those_that_are_alike_or_torn_take_no_room(py_spy, tmp_path):
    (tmp_path / "many").write_text(dump(*map(str, range(30)), "\0", "pool", "pool", "main"))
    py_spy("cat many")
    threads = stacks.take_stack(os.getpid()).threads
    assert [thread.stack[0].function for thread in threads[:3]] == ["pool", "29", "28"]
    assert (len(threads), len(threads[0].stack)) == (stacks.MAX_THREADS, stacks.MAX_THREAD_CALLS)


@pytest.mark.parametrize("scope, refusal", [("0", "permission"), ("1", "yama")])
def test_refusals_are_told_apart(py_spy, tmp_path, scope, refusal):
    (tmp_path / "sys/kernel/yama/ptrace_scope").write_text(f"{scope}\n")
    py_spy("echo 'Permission Denied: Try running again' >&2; exit 1")
    assert stacks.take_stack(os.getpid()) == refusal


def test_it_gives_up_on_a_stuck_read(py_spy):
    py_spy("exec sleep 600")
    assert stacks.take_stack(os.getpid(), 0.02) == "failed"
