import bz2
import fcntl
import gzip
import lzma
import os
import pty
import random
import re
import struct
import sys
import termios

import pytest

from gpumond.cli.files import progress
from gpumond.cli.main import main
from gpumond.model.files import on_read, open_bytes


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    noise = random.Random(0).randbytes
    rows = "".join(f"{t},0,50,200,{noise(2000).hex()}\n" for t in range(200))
    path = tmp_path / "log.csv.gz"
    path.write_bytes(gzip.compress(f"t,index,util,power,remark\n{rows}".encode(), 1))
    return str(path)


def on_a_terminal(monkeypatch, *words):
    screen, device = pty.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with (
        os.fdopen(device, "w") as terminal,
        os.fdopen(screen, "rb", 0),
        monkeypatch.context() as patch,
    ):
        patch.setattr(sys, "stderr", terminal)
        main(words)
        print("END", file=terminal, flush=True)
        shown = b""
        while not shown.endswith(b"END\r\n"):
            shown += os.read(screen, 2**16)
    return shown.decode()


@pytest.mark.parametrize("command", ["analyze", "report"])
def test_the_bar_fills_and_is_erased_before_an_error(monkeypatch, log, command):
    monkeypatch.setattr(progress, "REDRAW_SECONDS", 0)
    shown = on_a_terminal(monkeypatch, command, log, "--group", "5")
    percents = [int(each) for each in re.findall(r"(\d+)%\|", shown)]
    assert percents == sorted(percents)
    assert percents[0] < 50 < percents[-1] == 100
    bar, blank = re.search(r"\r(Reading[^\r]*)\r( +)\rgpumond: ", shown).groups()
    assert len(blank) >= len(bar)


def test_no_bar_for_short_work_or_off_a_terminal(monkeypatch, capfd, log):
    assert main(["analyze", log]) == 0
    assert "\r" not in capfd.readouterr().err
    monkeypatch.setattr(progress, "DELAY_SECONDS", 60)
    assert "Reading" not in on_a_terminal(monkeypatch, "analyze", log)


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_counting_changes_no_byte(tmp_path, pack):
    data, counts = random.Random(0).randbytes(70_000), []
    (path := tmp_path / "file").write_bytes(pack(data))
    token = on_read.set(counts.append)
    with open_bytes(str(path)) as chunks:
        read = b"".join(chunks)
    on_read.reset(token)
    assert read == data
    assert sum(counts) == pytest.approx(path.stat().st_size, abs=64)
