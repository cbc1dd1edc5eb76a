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

UNITS = [path for kind in ("service", "path", "timer") for path in ROOT.glob(f"systemd/*.{kind}")]


def analyze(*words):
    return subprocess.run(["systemd-analyze", *words], capture_output=True, text=True)


def test_systemd_accepts_the_units(tmp_path):
    for unit in UNITS:  # verify wants the program to exist
        text = unit.read_text().replace("/opt/gpumond/bin", str(Path(sys.executable).parent))
        (tmp_path / unit.name).write_text(text)
    done = analyze("verify", *tmp_path.iterdir())
    assert len(UNITS) == 5 and done.returncode == 0 and "gpumond" not in done.stderr, done.stderr


@pytest.mark.parametrize("name", ["gpumond", "gpumond-stacks", "gpumond-reclaim"])
def test_its_exposure_is_2_or_less(name):
    unit = ROOT / f"systemd/{name}.service"
    done = analyze("security", "--offline=true", "--threshold=20", unit)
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
