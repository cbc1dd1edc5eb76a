import os
import select
import threading

import pytest

from gpumond.cli.main import main
from gpumond.host.procfs import Procfs
from gpumond.profile import attach

PID = os.getpid()


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("--pid 99999999", "there is no process 99999999"),
        ("--pid 0", "there is no process 0"),
        ("--pid 1 -- python", "not both"),
        ("--pid 1 --trace", "cannot be traced"),
        ("--pid 1 --trace-nsys", "cannot be traced"),
        ("--pid 1 --trace-phase train", "cannot be traced"),
    ],
)
def test_what_cannot_be_recorded_is_refused(capsys, words, error):
    assert main(["profile", *words.split()]) == 2
    assert error in capsys.readouterr().err


def test_another_users_process_is_refused(capsys, monkeypatch):
    stranger = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: stranger)
    assert main(["profile", "--pid", str(PID)]) == 2
    assert "another user's" in capsys.readouterr().err


def test_a_reused_pid_ends_the_recording():
    earlier = Procfs().stat(PID)._replace(started=-1)
    ended, pipe = os.pipe()
    with open(ended, "rb"), open(pipe, "wb"):  # noqa: PTH123
        threading.Thread(
            target=attach._await_exit, args=(Procfs(), earlier, pipe), daemon=True
        ).start()
        assert select.select([ended], [], [], 30)[0]


def test_yamas_refusal_is_told_at_the_start_with_its_fix(capfd, monkeypatch):
    monkeypatch.setattr(attach, "take_stack", lambda pid: "yama")
    attach._warn_of_gaps(Procfs(), PID, stacks=False)
    assert "ptrace_scope" not in capfd.readouterr().err
    attach._warn_of_gaps(Procfs(), PID, stacks=True)
    assert "have root run `gpumond profile --pid PID`" in capfd.readouterr().err
