"""The daemon as a process, on the stand-in: hangs, signals and clocks take real time."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from gpumond.daemon.client import ask_daemon
from gpumond.model.errors import UserError
from tests.support.clock_step import WallClock
from tests.support.daemon import GPUMOND, Daemon, children, gpumond, wait_for
from tests.support.prometheus import ROOT
from tests.support.standin import DRIVER, StandIn, uuid

pytestmark = pytest.mark.system


@pytest.fixture
def nvml(tmp_path):
    return StandIn(tmp_path, gpus=3)


@contextlib.contextmanager
def running(folder, env, *flags):
    with Daemon(folder, *flags, env=env) as daemon:
        wait_for(lambda: ups(daemon) == [1, 1, 1])
        yield daemon


@pytest.fixture
def daemon(tmp_path, nvml):
    with running(tmp_path, nvml.env) as daemon:
        yield daemon


def ups(daemon):
    return [sample.value for sample in daemon.samples("gpumond_gpu_up")]


def is_gone(pid):
    try:
        return "\nState:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


def polls_go_on(nvml):
    before = nvml.get(0, "polls")
    return wait_for(lambda: nvml.get(0, "polls") >= before + 3, 20)


def test_promtool_passes_the_golden_file_and_every_family_of_the_demo(tmp_path):
    with Daemon(tmp_path, "--demo", "shared", "--metrics.link-detail") as daemon:
        texts = daemon.get("/metrics")[1], (ROOT / "tests/data/metrics.txt").read_text()
    for text in texts:
        done = subprocess.run(
            ["promtool", "check", "metrics"], input=text, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr


def test_a_hung_gpu_goes_down_alone_and_returns(daemon, nvml):
    nvml.set(1, hangs=1)
    wait_for(lambda: ups(daemon) == [1, 0, 1], 17)
    assert daemon.value("gpumond_gpu_up", uuid=uuid(1)) == 0
    assert not daemon.samples("gpumond_gpu_power_watts", gpu="1")
    assert daemon.command("check").returncode == 2
    polls_go_on(nvml)
    nvml.set(1, hangs=0)
    wait_for(lambda: ups(daemon) == [1, 1, 1], 60)


def test_a_hung_driver_blames_no_gpu_and_check_still_answers(daemon, nvml, tmp_path):
    nvml.set(DRIVER, hangs=1)
    alone = gpumond("check", "--state-dir", tmp_path, env=nvml.env)
    assert (alone.returncode, alone.stdout[:7]) == (3, "UNKNOWN")
    wait_for(lambda: daemon.value("gpumond_nvml_up") == 0)
    assert not daemon.samples("gpumond_gpu_power_watts") and not daemon.log("finding raised")
    assert (daemon.get("/healthz")[0], daemon.get("/readyz")[0]) == (200, 503)
    nvml.set(DRIVER, hangs=0)
    wait_for(lambda: ups(daemon) == [1, 1, 1], 60)
    assert not daemon.log("finding raised")


def test_with_no_library_it_serves_and_says_so_once(tmp_path):
    (tmp_path / "libnvidia-ml.so.1").write_text("")  # hides the real one, if there is one
    with Daemon(tmp_path, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}) as daemon:
        time.sleep(9)
        assert daemon.value("gpumond_nvml_up") == 0 and not daemon.samples("gpumond_gpu_up")
        [line] = [line for line in daemon.log() if line["level"] == "error"]
        assert "libnvidia-ml.so.1" in line["problem"]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_no_child_outlives_the_daemon_even_in_a_call(daemon, nvml, number, code):
    nvml.set(0, hangs=1)
    calls = nvml.get(0, "calls")
    wait_for(lambda: nvml.get(0, "calls") > calls)
    [child] = children(daemon.process.pid)
    daemon.process.send_signal(number)
    assert daemon.process.wait(3) == code
    wait_for(lambda: is_gone(child), 5)


def test_a_reload_takes_a_good_file_and_keeps_the_old_for_a_bad_one(tmp_path, nvml):
    def reload(text, event):
        config.write_text(text)
        daemon.process.send_signal(signal.SIGHUP)
        return wait_for(lambda: daemon.log(event))[0]

    config = tmp_path / "config.toml"
    config.write_text("")
    with running(tmp_path, nvml.env, "--config", config) as daemon:
        reload('interval = "500ms"', "configuration reloaded")
        assert "intervall" in reload("intervall = 9", "kept the old configuration")["problem"]
        polls_go_on(nvml)
        assert daemon.value("gpumond_gpu_interval_seconds", gpu="0") == 0.5


def test_the_server_logs_where_and_as_the_daemon_does(tmp_path):
    web = tmp_path / "web.yml"
    web.write_text("")
    with Daemon(tmp_path, "--demo", "--web.config.file", web) as daemon:
        web.write_text("rate_limit: {}")
        assert daemon.get("/healthz")[0] == 200
        assert "rate_limit" in wait_for(lambda: daemon.log("kept the old web config"))[0]["problem"]


def test_steps_of_the_wall_clock_stop_nothing(tmp_path, nvml):
    clock = WallClock(tmp_path)
    with running(tmp_path, nvml.env | clock.variables, "--interval", "500ms") as daemon:
        for ahead in -86400, 10**8, 0:
            clock.set(ahead)
            time.sleep(1)
            polls_go_on(nvml)
            read_at = daemon.value("gpumond_gpu_last_read_timestamp_seconds", gpu="0")
            assert read_at == pytest.approx(time.time() + ahead, abs=30)
            assert ups(daemon) == [1, 1, 1]


def test_a_closed_log_and_a_full_disk_stop_nothing(tmp_path, nvml):
    command = [*GPUMOND, "run", "--web.listen-address=127.0.0.1:0", "--state-dir", tmp_path]
    command += ["--interval=200ms", "--summary-interval=200ms", f"--textfile={tmp_path}/a.prom"]
    with subprocess.Popen(
        ["prlimit", "--fsize=100", *command], stderr=subprocess.PIPE, env=nvml.env
    ) as process:
        try:
            wait_for(lambda: "textfile" in json.loads(process.stderr.readline())["event"])
            process.stderr.close()
            time.sleep(1)
            polls_go_on(nvml)
            assert not list(tmp_path.glob("*.prom*"))
        finally:
            process.terminate()
    assert process.returncode == 0


def test_a_pause_leaves_no_child_and_is_for_the_owner_alone(daemon):
    def as_nobody(request):
        os.seteuid(65534)
        try:
            return ask_daemon(f"/proc/self/fd/{folder}", request)
        finally:
            os.seteuid(0)

    folder = os.open(daemon.state_dir, os.O_PATH)
    assert as_nobody("status")["nvml"]["up"]
    with pytest.raises(UserError, match="owner or root"):
        as_nobody("pause 60")
    os.close(folder)
    assert daemon.command("pause").returncode == 0
    assert not children(daemon.process.pid) and daemon.value("gpumond_paused") == 1
    assert daemon.command("check").returncode == 3
    assert daemon.command("resume").returncode == 0
    wait_for(lambda: ups(daemon) == [1, 1, 1])


def test_a_busy_port_or_folder_gets_one_line(daemon, tmp_path):
    for address, folder, named in (
        (daemon.address, tmp_path / "other", daemon.address),
        ("127.0.0.1:0", daemon.state_dir, str(daemon.state_dir)),
    ):
        done = gpumond("run", "--demo", "--web.listen-address", address, "--state-dir", folder)
        assert done.returncode == 2 and named in done.stderr and done.stderr.count("\n") == 1
