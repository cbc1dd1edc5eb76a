"""`doctor` on a service that is down, a refused reload, and what has not been read yet."""

import os
import signal
import threading

import pytest

from gpumond.health.doctor.gpus import examine_gpus
from gpumond.health.node_status import NodeStatus
from tests.support.daemon import Daemon, wait_for
from tests.support.standin import DRIVER


@pytest.mark.parametrize(
    ("states", "said"),
    [
        (["loaded active running"], "ok service"),
        (["loaded activating start", "loaded active running"], "ok service"),
        (["loaded inactive dead"], "FAIL service"),
        (["loaded failed failed"], "FAIL service"),
        (["loaded activating auto-restart"], "FAIL service"),
        (["not-found inactive dead"], "limit daemon"),
        (["masked inactive dead"], "limit daemon"),
    ],
)
def test_the_service(call, nvml, tmp_path, monkeypatch, states, said):
    (tmp_path / "states").write_text("\n".join([*states, ""]))
    (tmp_path / "systemctl").write_text(
        f"#!/bin/sh\ncd {tmp_path}; read a b c <states; sed -i 1d states\n"
        "printf 'LoadState=%s\\nActiveState=%s\\nSubState=%s\\n' $a $b $c"
    )
    (tmp_path / "systemctl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    code, out, _ = call("doctor")
    assert out.split()[:2] == said.split() and code == said.startswith("FAIL")


@pytest.mark.system
def test_a_refused_reload_stands_until_one_succeeds(call, tmp_path):
    def reload(text, successful):
        config.write_text(text)
        daemon.process.send_signal(signal.SIGHUP)
        wait_for(lambda: daemon.value("gpumond_config_last_reload_successful") == successful)
        return call("doctor", state_dir=daemon.state_dir)

    (config := tmp_path / "config.toml").touch()
    with Daemon(tmp_path, "--demo", "healthy", "--interval=200ms", "--config", config) as daemon:
        code, out, _ = reload('summary-interval = "soon"', 0)
        assert code == 1 and "reload was refused" in out
        assert "soon" in daemon.status()["reload_problem"]
        assert reload('summary-interval = "1s"', 1).code == 0
        wait_for(lambda: daemon.status()["reload_problem"] is None)


def test_a_state_file_that_cannot_be_written_fails_until_it_can(call, nvml, tmp_path):
    (blocker := tmp_path / "state/.state.json.tmp").mkdir(parents=True)
    with Daemon(tmp_path, "--interval=200ms") as daemon:
        wait_for(lambda: daemon.status()["state_problem"])
        code, out, _ = call("doctor", state_dir=daemon.state_dir)
        assert code == 1 and "a restart would forget" in out
        blocker.rmdir()
        wait_for(lambda: daemon.status()["state_problem"] is None)


@pytest.mark.system
def test_it_waits_for_a_driver_that_is_starting(call, nvml, tmp_path):
    nvml.set(DRIVER, hangs=1)
    with Daemon(tmp_path, "--interval=200ms") as daemon:
        assert not daemon.status()["nvml"]["up"]
        threading.Timer(1.2, lambda: nvml.set(DRIVER, hangs=0)).start()
        code, out, _ = call("doctor", state_dir=daemon.state_dir)
    assert code == 0 and "8 of 8 links are up" in out


@pytest.mark.parametrize(
    ("unread", "text"),
    [(1, "4 of 4 links are up; 4 links could not be read"), (2, "8 links could not be read")],
)
def test_an_unread_link_is_neither_up_nor_down(start, tmp_path, unread, text):
    status = start(gpus=2, links=4).store.status()
    for gpu in status["gpus"][:unread]:
        gpu["links"] = [link | {"state": None} for link in gpu["links"]]
    results = examine_gpus(NodeStatus(status, "daemon"), str(tmp_path), tmp_path)
    assert [(one.level, one.text) for one in results if one.topic == "NVLink"] == [("limit", text)]
