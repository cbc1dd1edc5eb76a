"""`top` on a real NCCL wait, through a pty. It needs pyte, to read the screen."""

import fcntl
import os
import pty
import re
import select
import signal
import struct
import subprocess
import sys
import termios
from contextlib import contextmanager, suppress

import pytest

from tests.gpu.test_why import SCRIPT, line_of
from tests.support.daemon import GPUMOND, free_port, wait_for

pytestmark = pytest.mark.gpu

WIDTH, HEIGHT = 80, 24


@pytest.fixture
def late(tmp_path):
    """The pid of rank 1, for which rank 0 waits."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", SCRIPT, tmp_path]
    process = subprocess.Popen([*command, os.environ.get("GPUMOND_TEST_DEVICE", "cuda")])
    marks, pids = [tmp_path / "0", tmp_path / "1"], []
    try:
        wait_for(lambda: process.poll() is not None or all(m.exists() for m in marks), 90)
        assert process.poll() is None, "the ranks have exited"
        pids += (int(mark.read_text().split()[1]) for mark in marks)
        yield pids[1]
    finally:
        process.terminate()
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        process.wait(45)


class Terminal:
    def __init__(self, keyboard):
        import pyte

        self._keyboard, self._screen = keyboard, pyte.Screen(WIDTH, HEIGHT)
        self._stream = pyte.ByteStream(self._screen)

    def press(self, keys):
        os.write(self._keyboard, keys)

    def shows(self, pattern, seconds):
        def text():
            while select.select([self._keyboard], [], [], 0.1)[0]:
                self._stream.feed(os.read(self._keyboard, 2**16))
            return "\n".join(line.rstrip() for line in self._screen.display)

        try:
            return wait_for(lambda: re.search(pattern, text(), re.M | re.S), seconds).string
        finally:
            print("", "-" * WIDTH, *self._screen.display, sep="\n")


@contextmanager
def top(folder):
    keyboard, tty = pty.openpty()
    fcntl.ioctl(tty, termios.TIOCSWINSZ, struct.pack("4H", HEIGHT, WIDTH, 0, 0))
    env = os.environ | {"TERM": "linux", "LC_ALL": "C.UTF-8", "GPUMOND_DETECT_HANG_AFTER": "10s"}
    env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))  # for a mere checkout
    env["TERMINFO_DIRS"] = "/etc/terminfo:/lib/terminfo:/usr/share/terminfo"
    command = *GPUMOND, "top", "--state-dir", folder
    with subprocess.Popen(command, stdin=tty, stdout=tty, stderr=tty, env=env) as process:
        try:
            yield Terminal(keyboard)
            os.write(keyboard, b"q")
            assert process.wait(15) == 0
        finally:
            process.kill()
            os.close(tty)
            os.close(keyboard)


def test_top_shows_the_wait_the_late_rank_and_its_line(late, tmp_path):
    with top(tmp_path) as terminal:
        terminal.shows(r" 1 +\d+% +\d+\.\dG$", 20)  # rank 1, with its CPU and memory
        terminal.press(b"\r")
        stack = terminal.shows(r"odd one.*Rank 0: ", 25)
        assert re.search(rf"^Rank 1 \((GPU \d, )?pid {late}\) .* the odd one", stack, re.M)
        assert re.search(rf"^> write_checkpoint, \S*{line_of('the late line')}$", stack, re.M)
        assert re.search(rf"^Rank 0: .*{line_of('the waiting line')}", stack, re.M)
        terminal.press(b"\x1b")
        terminal.shows(r"History.*░░░.*late 1 ", 20)
        terminal.shows(r"CRITICAL hang", 50)
