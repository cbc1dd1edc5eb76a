"""The task on each node: when it ends, and whose stacks it takes."""

import os
import subprocess
import sys

import pytest

from gpumond.host.procfs import Procfs
from gpumond.top.ranks import RankWatch

TASK = "from gpumond.top import task; task.PATIENCE_SECONDS = {}; task.main('', 'n', '', 'healthy')"


@pytest.mark.slow
@pytest.mark.parametrize("patience", [0.5, 600], ids=["silent", "closed"])
def test_it_ends_when_its_input_is_silent_or_closed(patience):
    command = sys.executable, "-c", TASK.format(patience)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as task:
        if patience > 60:
            task.stdin.close()
        assert task.wait(60) == 0


def test_stacks_go_only_to_the_owner_and_root(monkeypatch):
    pid, owner = os.getpid(), os.getuid()
    process = {"pid": pid, "name": "python", "job_id": "7", "memory_bytes": 1}
    watch = RankWatch(Procfs(), "")
    gpu = {"index": 0, "uuid": "u", "readings": {}, "processes": [process]}
    watch.read({"source": "nvml", "gpus": [gpu]})
    assert watch.readable("8") == []
    for uid, allowed in (owner, [pid]), (0, [pid]), (owner + 1, []):
        monkeypatch.setattr(os, "getuid", lambda uid=uid: uid)
        assert watch.readable("7") == allowed


def test_where_pids_are_the_hosts_a_job_with_no_launcher_is_found(monkeypatch):
    code = "open('/proc/self/comm', 'w').write('pt_nccl_watchdg'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as rank:
        rank.stdout.readline()
        monkeypatch.setattr(Procfs, "own_tasks", lambda procfs: [procfs.task(rank.pid)])
        gpu = {"index": 0, "uuid": "u", "readings": {"memory_used_bytes": 2**30}, "processes": []}
        (found,) = RankWatch(Procfs(), "").read({"source": "nvml", "gpus": [gpu]})
        rank.communicate(b"\n")
    assert (found.sample.main.pid, found.job_id) == (rank.pid, f"pid-{rank.pid}")
