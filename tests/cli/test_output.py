"""A standard output that is full, closed, or no longer read."""

import ctypes
import fcntl
import os
import subprocess
import sys

import pytest

from gpumond.cli.main import main
from tests.support.daemon import GPUMOND, Daemon


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("demo"), "--demo", "healthy") as daemon:
        yield daemon


def full():
    """A file that cannot grow."""
    allow_sealing, add_seals, seal_grow = 2, 1033, 4  # some builds of Python lack the names
    descriptor = ctypes.CDLL(None).memfd_create(b"full", allow_sealing)
    fcntl.fcntl(descriptor, add_seals, seal_grow)
    return os.fdopen(descriptor, "w")


def unread():
    reader, writer = os.pipe()
    os.close(reader)
    return os.fdopen(writer, "w")


@pytest.mark.parametrize("output", [full, unread, lambda: None], ids=["full", "unread", "closed"])
@pytest.mark.parametrize("words", ["check", "status", "nvlink -s", "doctor", "resume", "run -h"])
def test_one_line_and_an_exit_code(demo, capsys, monkeypatch, output, words):
    monkeypatch.setattr(sys, "stdout", output())
    code = main([*words.split(), "--state-dir", str(demo.state_dir)])
    said = capsys.readouterr().err
    if output is unread and words != "check":
        assert (code, said) == (141, "")
    else:
        assert code == (3 if words == "check" else 2) and said.count("\n") == 1
        assert said.startswith("gpumond: cannot write to standard output: ")


def test_the_exit_code_holds_when_standard_error_is_full_too(demo):
    with full() as file:
        command = [*GPUMOND, "check", "--state-dir", demo.state_dir]
        assert subprocess.run(command, stdout=file, stderr=file).returncode == 3


def test_a_crash_of_check_is_not_the_exit_code_of_a_warning(call, monkeypatch):
    monkeypatch.setattr("gpumond.cli.node.check.check", lambda *_: 1 / 0)
    code, _, said = call("check")
    assert code == 3 and "ZeroDivisionError" in said and said.count("\n") == 1
