"""The daemon on a real GPU, the first that NVML lists, which nothing else may be using."""

import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpumond.health.problems import NODE_KINDS
from tests.support.daemon import Daemon, samples, wait_for

pytestmark = pytest.mark.gpu

MIB = 2**20
# nvidia-smi's field: our reading, its unit in ours, and by how much two looks may differ.
AGREEMENT = {
    "utilization.gpu": ("utilization_ratio", 0.01, 3),
    "utilization.memory": ("memory_activity_ratio", 0.01, 5),
    "power.draw": ("power_watts", 1, 20),
    "enforced.power.limit": ("power_limit_watts", 1, 0.01),
    "memory.used": ("memory_used_bytes", MIB, 2),
    "memory.reserved": ("memory_reserved_bytes", MIB, 1),
    "memory.total": ("memory_total_bytes", MIB, 1),
    "clocks.sm": ("sm_clock_hertz", 1e6, 60),
    "clocks.mem": ("memory_clock_hertz", 1e6, 1),
    "temperature.gpu": ("temperature_celsius", 1, 2),
    "pcie.link.width.current": ("pcie_link_lanes", 1, 0),
    "pcie.link.gen.max": ("pcie_link_max_generation", 1, 0),
    "pcie.link.gen.gpumax": ("pcie_gpu_max_generation", 1, 0),
    "ecc.errors.uncorrected.volatile.total": ("ecc_uncorrected_errors_total", 1, 0),
}


@pytest.fixture
def load():
    """Call it with `train` or `spin`."""
    command = [sys.executable, Path(__file__).with_name("load.py")]
    env = {**os.environ, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, **pipes) as process:

        def switch(word):
            print(word, file=process.stdin, flush=True)
            assert process.stdout.readline().strip() == word
            return process.pid

        yield switch


def nvidia_smi(*fields):
    command = [
        "nvidia-smi",
        "--id=0",
        f"--query-gpu={','.join(fields)}",
        "--format=csv,noheader,nounits",
    ]
    cells = subprocess.check_output(command, text=True).strip().split(", ")
    return dict(zip(fields, cells, strict=True))


def test_metrics_agree_with_nvidia_smi_under_load(tmp_path, load):
    pid = load("train")
    with Daemon(tmp_path, "--interval", "200ms") as daemon:
        time.sleep(5)  # for power and temperature to level off
        looks = []
        for _ in range(71):  # under the power cap, the SM clock jumps about by 70 MHz
            theirs, text = nvidia_smi(*AGREEMENT), daemon.get("/metrics")[1]
            looks.append((theirs, {s.name: s.value for s in samples(text, gpu="0")}))
            time.sleep(0.2)
        info = daemon.samples("gpumond_gpu_info", gpu="0")[0].labels
        assert pid in [process["pid"] for process in daemon.status()["gpus"][0]["processes"]]
    assert [info["uuid"], info["model"], info["pci_bus_id"]] == [
        *nvidia_smi("uuid", "name", "pci.bus_id").values()
    ]
    for field, (reading, unit, tolerance) in AGREEMENT.items():
        name = f"gpumond_gpu_{reading}"
        if "N/A" in looks[0][0][field]:
            assert name not in looks[0][1]
            continue
        theirs = statistics.median(float(look[0][field]) for look in looks)
        ours = statistics.median(look[1][name] / unit for look in looks)
        print(f"{field}: nvidia-smi {theirs:g}, gpumond {ours:g}")
        assert ours == pytest.approx(theirs, abs=tolerance), field


def test_serial_and_fabric_agree_with_nvidia_smi_and_xids_are_watched(tmp_path):
    with Daemon(tmp_path) as daemon:
        wait_for(lambda: daemon.value("gpumond_gpu_up", gpu="0"))
        time.sleep(12)  # two waits for an XID time out
        gpu = daemon.status()["gpus"][0]
        serials = [s.labels["serial"] for s in daemon.samples("gpumond_gpu_serial_info", gpu="0")]
        assert gpu["xids_watched"] and daemon.value("gpumond_gpu_xids_watched", gpu="0") == 1
        assert daemon.value("gpumond_gpu_xids_unwatched_seconds_total", gpu="0") == 0
        assert not daemon.samples("gpumond_nvml_errors_total")
    theirs = nvidia_smi("serial", "fabric.state", "fabric.status")
    print(theirs, gpu["serial"], {k: v for k, v in gpu["readings"].items() if "fabric" in k})
    assert serials == ([] if "N/A" in theirs["serial"] else [theirs["serial"]])
    states = {"not started": 1, "in progress": 2, "completed": 3}
    assert gpu["readings"].get("fabric_state") == states.get(theirs["fabric.state"].lower())
    if gpu["readings"].get("fabric_state") == 3:
        assert (gpu["readings"]["fabric_status"] == 0) == (theirs["fabric.status"] == "Success")


def test_a_healthy_card_is_what_it_should_be_and_a_wrong_limit_is_found(tmp_path, load):
    def check(**variables):
        command = [sys.executable, "-m", "gpumond", "check", "--state-dir", tmp_path / "none"]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        print(done.stdout, done.stderr, nvidia_smi("temperature.gpu", "memory.used"))
        return done

    def stays_well(seconds):
        for _ in range(seconds // 5):
            time.sleep(5)
            assert not [one for one in daemon.status()["findings"] if one["kind"] in NODE_KINDS]
        assert check().returncode == 0

    limit = float(nvidia_smi("enforced.power.limit")["enforced.power.limit"])
    with Daemon(tmp_path, "--expect.power-limit", str(limit)) as daemon:
        stays_well(5)
        pid = load("train")
        stays_well(20)
        os.kill(pid, signal.SIGSTOP)  # idle, hot, and with memory that a container may not explain
        try:
            assert check().returncode == 0
            stays_well(60)
        finally:
            os.kill(pid, signal.SIGKILL)
        assert check().returncode == 0
    wrong = check(GPUMOND_EXPECT_POWER_LIMIT=str(limit + 50))
    assert wrong.returncode == 1 and f"expect.power-limit is {limit + 50:.0f} W" in wrong.stdout


def test_work_shows_as_work_and_a_spinning_kernel_becomes_a_hang(tmp_path, load):
    def reading(name):
        return daemon.value(f"gpumond_gpu_{name}", gpu="0")

    load("train")
    with Daemon(tmp_path) as daemon:
        time.sleep(40)
        print(daemon.command("status").stdout, daemon.status()["gpus"][0]["readings"])
        assert daemon.value("gpumond_gpu_state", gpu="0", state="working") == 1
        assert not daemon.samples("gpumond_finding")
        working_watts = reading("power_watts")
        load("spin")
        start = time.monotonic()
        wait_for(lambda: daemon.value("gpumond_gpu_state", gpu="0", state="waiting"), 90)
        assert reading("utilization_ratio") > 0.95
        assert reading("power_watts") < working_watts / 2
        wait_for(lambda: time.sleep(2) or daemon.samples("gpumond_finding", kind="hang"), 360)
        print(daemon.command("status").stdout, f"after {time.monotonic() - start:.0f} s")
        assert time.monotonic() - start < 360
