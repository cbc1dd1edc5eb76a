"""Nodes that answer every call and are sick all the same: in one look, and through the daemon."""

import pytest

from gpumond.daemon.config import Config
from gpumond.detect.thresholds import Thresholds
from gpumond.health.problems import Context, problems
from gpumond.jobs.settings import SlurmSettings
from gpumond.model.boards import is_sxm
from tests.support.slurm_node import write
from tests.support.standin import HBM3, PCIE, SXM
from tests.support.sysfs import DOWN, Sysfs

DARK = {"links_down": 0b1111}
JOINED = {"fabric_state": 3, "fabric_health_mask": 0b01_01_0001_10_10_10_10}
IDLE = {"utilization": 0, "memory_activity": 0, "sm_activity": 0, "power_mw": 70_000}
IDLE |= {"memory_mib": 0}


def on(*gpus, **slots):
    return dict.fromkeys(gpus, slots)


def steer(nvml, changes):
    for index, slots in changes.items():
        nvml.set(index, **slots)


def verdict(rig):
    status = rig.store.status()
    found = problems(status, Context(status["time"], True))
    return (found[0].level if found else 0), any(problem.drain_reason for problem in found)


@pytest.fixture
def booted(tmp_path, monkeypatch):
    def booted(seconds):
        write(tmp_path / "proc/uptime", f"{seconds}.25 9.00\n")
        monkeypatch.setenv("GPUMOND_SLURM_PROCFS", str(tmp_path / "proc"))
        return Config(slurm=SlurmSettings(procfs=str(tmp_path / "proc")))

    return booted


@pytest.mark.parametrize(
    ("changes", "code", "cause", "words"),
    [
        (on(0, 1, fabric_state=2), 2, "fabric_down", "GPUs 0, 1 with the NVSwitch fabric has not"),
        (on(1, fabric_state=3, fabric_status=999), 2, "fabric_down", "error 999"),
        (on(1, fabric_state=3, fabric_health_mask=0x9A), 2, "fabric_unhealthy", "unhealthy route"),
        (on(1, fabric_state=3, fabric_health_mask=0xA9), 1, "fabric_unhealthy", "bandwidth"),
        (on(0, 1, name=HBM3, **DARK), 2, "all_links_down", "Every NVLink is down on GPUs 0, 1"),
        (on(1, pcie_lanes=8), 1, "pcie_link", "Gen5 x8, where it can do Gen5 x16"),
        (on(1, pcie_generation=3), 1, "pcie_link", "Gen3 x16, where it can do Gen5 x16"),
        (on(0, 1, pcie_generation=1), 1, "pcie_link", "Gen1 x16"),
        (on(1, clock_reasons=0x89, **IDLE), 1, "power_brake", "GPU 1 is slowed by the power brake"),
        (on(1, clock_reasons=0xA8), 1, "power_brake", "GPU 1 is slowed by the power brake"),
        (on(1, recovery_action=5), 1, "imex_recovery", "IMEX domain"),
        (on(1, recovery_action=6), 2, "reset_needed", "reset of its PCIe bus"),
        (on(1, recovery_action=7), 2, "reset_needed", "reboot of the whole system"),
    ],
)
def test_sick(call, start, changes, code, cause, words):
    rig = start(links=4, before=lambda nvml: steer(nvml, changes))
    done = call("check")
    assert done.code == code and words in done.out and "no daemon" in done.out
    rig.advance(70)
    findings = rig.store.status()["findings"]
    assert {one["cause"] for one in findings} == {cause} and all(f["advice"] for f in findings)
    assert verdict(rig) == (code, cause == "fabric_down")
    assert rig.samples("gpumond_finding", gpu="1", role="suspect")


@pytest.mark.parametrize(
    ("gpus", "changes"),
    [
        (2, on(0, 1, name=PCIE, **DARK)),
        (1, on(0, name=SXM, **DARK)),
        (2, on(0, 1, name=SXM, mig_instances=2, **DARK)),
        (2, on(0, 1, pcie_lanes=8, pcie_generation=3, **JOINED)),
        (2, on(1, pcie_lanes=8, pcie_max_lanes=8, pcie_generation=4, pcie_max_generation=4)),
        (2, on(1, pcie_generation=1, pcie_lanes=8, clock_reasons=1, **IDLE)),
        (2, on(1, ecc_corrected=10**9)),
    ],
    ids=["no bridges", "lone", "MIG", "slots alike", "lesser slot", "idle link", "old count"],
)
def test_well(start, gpus, changes):
    rig = start(gpus=gpus, links=4, before=lambda nvml: steer(nvml, changes))
    for _ in range(3):
        assert not rig.findings()
        rig.advance(50)


@pytest.mark.parametrize("changes", [on(0, 1, fabric_state=2), on(0, 1, **DARK), on(1, **DARK)])
def test_links_may_train_after_a_boot(call, start, booted, changes):
    rig = start(booted(45), links=4, before=lambda nvml: steer(nvml, changes))
    assert not rig.findings() and "still be training" in " ".join(rig.store.status()["unchecked"])
    done = call("check")
    assert done.code == 0 and "still training" in done.out
    booted(601)
    rig.advance(12)
    assert verdict(rig)[0] == 2 and "training" not in " ".join(rig.store.status()["unchecked"])


def test_a_port_that_is_down_just_after_a_boot_resumes_no_node(
    call, start, booted, tmp_path, monkeypatch
):
    Sysfs(tmp_path / "sys", gpus=2).set("mlx5_1", state=DOWN)
    monkeypatch.setenv("GPUMOND_HOST_SYSFS", str(tmp_path / "sys"))
    monkeypatch.setenv("GPUMOND_EXPECT_PORTS", "2")
    start(booted(45))
    done, dry_run = call("check"), call("check", "--dry-run")
    assert (done.code, dry_run.code) == (0, 3) and "ports are still training" in dry_run.out


def test_a_failed_registration_is_final_even_just_after_a_boot(start, booted):
    assert verdict(start(booted(45), fabric_state=3, fabric_status=999)) == (2, True)


def test_the_fabric_may_train_after_a_reset(start):
    rig = start(links=4, **JOINED)
    rig.pipeline.pause(600)
    rig.advance(2)
    rig.nvml.set(1, fabric_state=2)
    rig.pipeline.resume()
    rig.until(lambda: rig.store.status()["gpus"][1]["links_training"])
    assert verdict(rig) == (0, False)
    rig.advance(190)
    assert verdict(rig) == (2, True)


@pytest.mark.parametrize(
    ("slots", "code", "words"),
    [
        ({"name": SXM, **DARK}, 1, "Every NVLink is down"),
        ({"name": SXM, "fabric_state": 1}, 1, "nvidia-fabricmanager"),
        ({"name": SXM, "links": 0}, 0, "on a board that has them"),
        ({"name": PCIE, **DARK}, 0, "usual for PCIe cards"),
    ],
)
def test_doctor_knows_a_board_from_cards(call, nvml, slots, code, words):
    steer(nvml, on(0, 1, **slots))
    done = call("doctor")
    text = " ".join(done.out.split())
    assert done.code == code and words in text and ("PCIe cards" in text) == (slots["name"] == PCIE)


def test_boards_by_their_names():
    modules = "Tesla V100-SXM2-32GB, A100-SXM4-80GB, H100 80GB HBM3, H200, H20-3e, B200, GB300"
    cards = "A100 80GB PCIe, H100 PCIe, H100 NVL, H200 NVL, GH200 480GB, RTX A6000, L40S, GB10"
    assert all(is_sxm(f"NVIDIA {name}") for name in modules.split(", "))
    assert not any(is_sxm(f"NVIDIA {name}") for name in cards.split(", "))


@pytest.mark.slow
def test_a_flood_of_corrected_errors_needs_no_daemon(call, nvml):
    nvml.set(0, ecc_corrected=10**9)
    nvml.set(1, ecc_corrected=10**6, ecc_corrected_a_second=5000)
    done = call("check")
    assert done.code == 1 and "GPU 1 corrected about" in done.out and "GPU 0" not in done.out


def test_a_flood_stands_until_a_reset_and_a_trickle_is_nothing(start):
    rig = start(links=0)
    rig.nvml.set(1, ecc_corrected=500)
    rig.advance(200)
    assert not rig.findings()
    rig.nvml.set(1, ecc_corrected=500 + 60 * 3000)
    rig.advance(200)
    [finding] = rig.store.status()["findings"]
    assert "about 3,000 ECC errors a second" in finding["evidence"] and verdict(rig) == (1, False)
    rig.nvml.set(1, ecc_corrected=0)
    rig.advance(70)
    assert not rig.findings()


@pytest.mark.parametrize("wakes", [True, False])
def test_a_link_that_was_read_while_idle_is_read_again_under_load(start, wakes):
    rig = start(links=0, before=lambda nvml: nvml.set(1, pcie_generation=1, **IDLE))
    rig.advance(4)
    rig.nvml.set(1, utilization=97, memory_activity=55, sm_activity=88, power_mw=571_500)
    rig.nvml.set(1, pcie_generation=5 if wakes else 1)
    for _ in range(12):
        rig.advance(10)
        assert ("gpu_fault", "pcie_link", [1]) not in rig.findings()
    rig.advance(30)
    rig.nvml.set(1, **IDLE)
    rig.advance(70)  # the fault outlasts the load
    assert (("gpu_fault", "pcie_link", [1]) in rig.findings()) != wakes


def test_held_findings_outlast_a_reload_with_new_thresholds(start):
    rig = start(links=0, before=lambda nvml: nvml.set(0, pcie_lanes=8))
    rig.nvml.set(0, **IDLE)
    rig.nvml.set(1, ecc_corrected=10**6)
    rig.advance(90)
    held = [("gpu_fault", "ecc_rate", [1]), ("gpu_fault", "pcie_link", [0])]
    assert sorted(rig.findings()) == held
    rig.pipeline.reconfigure(Config(detect=Thresholds(error_memory=600)))
    for _ in range(6):
        rig.advance(2)
        assert sorted(rig.findings()) == held
    rig.pipeline.reconfigure(Config(detect=Thresholds(error_memory=10)))
    rig.advance(20)
    assert not rig.findings()
