"""A node is what it should be: by its own cards, and by what the site expects."""

import threading
from dataclasses import replace

import pytest

from gpumond.daemon.config import Config
from gpumond.detect.hardware import at_rest
from gpumond.detect.hardware.settings import Expectations
from gpumond.host.procfs import Procfs
from tests.cli.test_sick_nodes import IDLE, on, steer, verdict

EMPTY = IDLE | {"temperature": 35}
ALL = 0, 1


@pytest.fixture
def on_host(monkeypatch):
    """The tests themselves may run in a container."""
    monkeypatch.setattr(Procfs, "shows_every_process", lambda self: True)


@pytest.mark.parametrize(
    ("changes", "expect", "cause", "words"),
    [
        (on(*ALL, links_down=15), {}, "link_missing", "14 NVLinks up, where there should be 18"),
        (on(1, limit_mw=400_000), {}, "power_limit", "400 W, where like cards here have 700 W"),
        (on(1, temperature=85), {}, "hot_idle", "GPU 1 is idle, and yet stays at 85 C"),
        (on(1, memory_mib=58 * 1024), {}, "held_memory", "GiB of memory, with no process"),
        (on(*ALL, links=12), {"nvlinks": 18}, "link_missing", "where expect.nvlinks is 18"),
        (on(*ALL, links=0), {"nvlinks": 18}, "link_missing", "each have 0 NVLinks up"),
        (on(*ALL, limit_mw=650_000), {"power_limit": 700}, "power_limit", "power-limit is 700 W"),
        ({}, {"power_limit": 500}, "power_limit", "700 W, where expect.power-limit is 500 W"),
        (on(*ALL, pcie_lanes=8), {"pcie_width": 16}, "pcie_link", "expect.pcie-width is 16"),
    ],
)
def test_an_idle_node_that_is_amiss(
    call, start, on_host, monkeypatch, changes, expect, cause, words
):
    config = Config(expect=Expectations(**expect))
    rig = start(config, before=lambda nvml: steer(nvml, changes), **EMPTY)
    for name, value in expect.items():
        monkeypatch.setenv(f"GPUMOND_EXPECT_{name.upper()}", str(value))
    done = call("check")
    assert done.code == 1 and words in done.out and "no daemon" in done.out
    rig.advance(70)
    assert {found for _, found, _ in rig.findings()} == {cause} and verdict(rig) == (1, False)
    assert rig.samples("gpumond_finding", gpu="1", role="suspect")
    if expect:
        rig.pipeline.reconfigure(Config())
        rig.advance(2)
        assert not rig.findings()
        rig.pipeline.reconfigure(config)
        rig.advance(2)
        assert verdict(rig) == (1, False)


@pytest.mark.parametrize(
    ("changes", "expect"),
    [
        ({}, {"nvlinks": 18, "power_limit": 700, "pcie_width": 16}),
        (on(*ALL, limit_mw=400_000), {}),
        (on(1, limit_mw=400_000, default_limit_mw=400_000), {}),
        (on(*ALL, links_asleep=2**18 - 1), {"nvlinks": 18}),
        (on(*ALL, links_down=15), {"nvlinks": 14}),
        (on(1, mig_instances=2, links_down=2**18 - 1), {"nvlinks": 18}),
        (on(1, pcie_generation=1, pcie_lanes=8), {"pcie_width": 16}),
        (on(1, memory_mib=58 * 1024, pids=[1]), {}),
        (on(1, temperature=85, utilization=97, power_mw=600_000), {}),
    ],
    ids=["met", "policy", "variant", "asleep", "declared", "MIG", "saving", "loaded", "working"],
)
def test_a_node_that_is_as_it_should_be(start, on_host, changes, expect):
    config = Config(expect=Expectations(**expect))
    rig = start(config, before=lambda nvml: steer(nvml, changes), **EMPTY)
    for _ in range(3):
        rig.advance(40)
        assert not rig.findings()


def test_a_capped_card_has_one_finding_under_load(call, start):
    rig = start(before=lambda nvml: nvml.set(1, limit_mw=400_000, power_mw=398_000))
    assert call("check").code == 1
    rig.advance(80)
    assert rig.findings() == [("throttled", "lowered_cap", [1])]


@pytest.mark.parametrize("memory_mib", [500, 58 * 1024])
@pytest.mark.parametrize("blind", ["hidden", "MIG", "Grace"])
def test_memory_that_cannot_be_judged_is_named_and_fails_no_node(
    call, start, monkeypatch, blind, memory_mib
):
    monkeypatch.setattr(Procfs, "shows_every_process", lambda self: blind != "hidden")
    monkeypatch.setattr(at_rest, "lends_memory", lambda model: blind == "Grace")
    changes = {"memory_mib": memory_mib, "mig_instances": 2 * (blind == "MIG")}
    rig = start(before=lambda nvml: nvml.set(1, **changes), **EMPTY)
    rig.advance(120)
    done = call("check")
    in_doubt = memory_mib > 2048 or blind == "MIG"  # MIG also hides the card's memory
    assert not rig.findings() and done.code == 0
    assert ("could not judge held memory" in done.out) == in_doubt
    said = [text for text in rig.store.status()["unchecked"] if "no process holds" in text]
    assert ["on GPU 1," in text for text in said] == [True] * in_doubt


def test_a_procfs_of_another_namespace_does_not_show_every_process(tmp_path):
    (tmp_path / "self/ns").mkdir(parents=True)
    (tmp_path / "1").symlink_to("/proc/1")
    assert not Procfs(str(tmp_path)).shows_every_process()
    (tmp_path / "self/ns/pid").touch()
    assert not Procfs(str(tmp_path)).shows_every_process()


def test_the_end_of_a_job_is_no_fault(start, on_host):
    rig = start(**EMPTY | {"temperature": 89, "memory_mib": 60_000})
    for step in range(12):
        rig.nvml.set(1, temperature=89 - step, memory_mib=60_000 * (step < 3))
        rig.nvml.set(0, **EMPTY)
        rig.advance(10)
        assert not rig.findings()


@pytest.mark.slow
def test_check_looks_twice_at_a_card_whose_job_has_just_ended(call, nvml, on_host, monkeypatch):
    steer(nvml, on(*ALL, **EMPTY | {"temperature": 86, "memory_mib": 60_000}))
    looks = []

    def sleep(seconds):
        if seconds > 1:
            looks.append(seconds)
            steer(nvml, on(*ALL, temperature=84, memory_mib=30_000))
        threading.Event().wait(seconds)

    monkeypatch.setattr("time.sleep", sleep)
    assert call("check").code == 0 and len(looks) == 1


@pytest.mark.parametrize(
    "changes", [{"temperature": 85}, {"memory_mib": 60_000}, {"limit_mw": 400_000}]
)
def test_a_finding_lasts_through_a_reload_and_ends_with_its_cause(start, on_host, changes):
    rig = start(before=lambda nvml: nvml.set(1, **changes), **EMPTY)
    rig.advance(70)
    [before] = rig.store.status()["findings"]
    rig.pipeline.reconfigure(Config(detect=replace(Config().detect, boot_grace=1)))
    for _ in range(8):
        rig.advance(10)
        assert [one["start"] for one in rig.store.status()["findings"]] == [before["start"]]
    rig.nvml.set(1, **EMPTY, limit_mw=700_000)
    rig.advance(90)
    assert not rig.findings()


@pytest.mark.parametrize(
    ("packed", "code"), [(15 << 8 | 255, 0), (1 << 8 | 12, 0), (2 << 8 | 12, 2), (0, 0)]
)
def test_the_bit_error_rate_of_nvlink_5_needs_no_daemon(call, nvml, packed, code):
    nvml.set(1, nvlink5=1, link_errors=9, effective_ber=packed)
    done = call("check")
    assert done.code == code and ("bit error rate of 2e-12 on NVLink 0" in done.out) == bool(code)
