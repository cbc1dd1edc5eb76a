"""Faults that show at once. Hangs take real time, and are in tests/system/test_daemon.py."""

import pytest

from tests.support.standin import (
    DRIVER,
    DRIVER_NOT_LOADED,
    GPU_LOST,
    NO_PERMISSION,
    UNKNOWN,
    VERSION_MISMATCH,
    uuid,
)


def ups(rig):
    return {s.labels.get("uuid"): s.value for s in rig.samples("gpumond_gpu_up")}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"crashes": 1}, "unanswering"),
        ({"error": GPU_LOST}, "lost"),
        ({"error": UNKNOWN}, "unanswering"),
    ],
)
def test_a_failed_gpu_has_no_readings_until_it_recovers(start, fault, cause):
    rig = start(gpus=3)
    rig.nvml.set(1, **fault)
    rig.until(lambda: rig.findings() == [("gpu_fault", cause, [1])], 14)
    assert ups(rig) == {uuid(0): 1, uuid(1): 0, uuid(2): 1}
    assert not rig.samples("gpumond_gpu_power_watts", gpu="1")
    assert not rig.samples("gpumond_nvlink_up", gpu="1")
    rig.nvml.set(1, crashes=0, error=0)
    rig.until(lambda: all(ups(rig).values()))
    assert not rig.findings()


def test_a_gpu_that_the_driver_stops_counting_keeps_its_uuid(start):
    rig = start(gpus=3)
    rig.nvml.set(1, absent=1, crashes=1)
    rig.until(lambda: ups(rig) == {uuid(0): 1, uuid(1): 0, uuid(2): 1} and rig.findings())
    [finding] = rig.store.status()["findings"]
    assert (finding["cause"], finding["suspect_uuids"]) == ("lost", [uuid(1)])


def test_a_gpu_that_we_may_not_open_is_not_broken(start):
    rig = start(before=lambda nvml: nvml.set(1, error=NO_PERMISSION))
    assert [gpu["fault"] for gpu in rig.store.status()["gpus"]] == [None, "denied"]
    assert not rig.findings()


@pytest.mark.parametrize(
    ("error", "words"), [(DRIVER_NOT_LOADED, "not loaded"), (VERSION_MISMATCH, "mismatch")]
)
def test_a_driver_that_comes_late_and_goes_again_blames_no_gpu(start, error, words):
    rig = start(before=lambda nvml: nvml.set(DRIVER, error=error))
    rig.advance(60)
    assert rig.value("gpumond_nvml_up") == 0 and words in rig.store.status()["nvml"]["problem"]
    rig.nvml.set(DRIVER, error=0)
    rig.until(lambda: list(ups(rig).values()) == [1, 1], 22)
    rig.nvml.set(DRIVER, error=error)
    rig.advance(2)
    assert rig.value("gpumond_nvml_up") == 0
    assert not rig.samples("gpumond_gpu_power_watts") and not rig.findings()


def test_a_pause_lets_go_of_the_driver_and_expires(start):
    rig = start()
    assert rig.pipeline.pause(60)
    calls = rig.nvml.get(DRIVER, "calls")
    rig.advance(56)
    assert rig.nvml.get(DRIVER, "calls") == calls
    assert rig.value("gpumond_paused") == 1
    assert not rig.samples("gpumond_gpu_power_watts") and not rig.findings()
    rig.until(lambda: rig.samples("gpumond_gpu_power_watts"), 10)
    assert rig.value("gpumond_paused") == 0


def test_a_stuck_loop_serves_no_readings(start):
    rig = start()
    assert rig.store.alive() and rig.store.ready()
    rig.pipeline.clock.skew += 16
    assert not rig.store.alive() and not rig.store.ready()
    assert set(ups(rig).values()) == {0} and not rig.samples("gpumond_gpu_power_watts")
