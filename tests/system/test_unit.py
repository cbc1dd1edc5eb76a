import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import Daemon, wait_for
from tests.support.prometheus import ROOT
from tests.support.standin import StandIn

pytestmark = pytest.mark.system

UNIT = ROOT / "systemd/gpumond.service"


def analyze(*words):
    return subprocess.run(["systemd-analyze", *words], capture_output=True, text=True)


def test_systemd_accepts_the_unit(tmp_path):
    installed = tmp_path / UNIT.name  # verify wants the program to exist
    installed.write_text(
        UNIT.read_text().replace("/opt/gpumond/bin", str(Path(sys.executable).parent))
    )
    done = analyze("verify", installed)
    assert done.returncode == 0 and UNIT.name not in done.stderr, done.stderr


def test_its_exposure_is_2_or_less():
    done = analyze("security", "--offline=true", "--threshold=20", UNIT)
    assert done.returncode == 0, done.stdout


def test_the_daemon_tells_systemd_of_its_life_even_while_a_gpu_hangs(tmp_path):
    nvml = StandIn(tmp_path)
    nvml.set(0, hangs=1)
    env = nvml.env | {"NOTIFY_SOCKET": str(tmp_path / "notify")}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(env["NOTIFY_SOCKET"])
        manager.settimeout(60)  # the unit's WatchdogSec

        def hear(word):
            wait_for(lambda: word in manager.recv(999).decode().split(), 60)

        def hung():
            hear("WATCHDOG=1")
            return any(gpu["fault"] == "hung" for gpu in daemon.status()["gpus"])

        with Daemon(tmp_path, env=env) as daemon:
            hear("READY=1")
            wait_for(hung, 60)
            daemon.process.send_signal(signal.SIGHUP)
            for word in "RELOADING=1", "READY=1", "WATCHDOG=1":
                hear(word)
        hear("STOPPING=1")
