"""The real pynvml and the real child process, on the stand-in library."""

import os
import re
from pathlib import Path

import pytest

from gpumond.daemon.config import Config
from gpumond.export.settings import MetricsSettings
from tests.support.standin import UNSUPPORTED, uuid

GOLDEN = Path(__file__).parents[2] / "data/metrics.txt"
VOLATILE = r"^(gpumond_nvml_seconds_total|gpumond_gpu_(?:last_read|time_seconds)\S+) .*"
MIB = 2**20
DETAIL = Config(metrics=MetricsSettings(link_detail=True))


def test_the_metrics_are_those_of_the_golden_file(start):
    """Set GPUMOND_TEST_UPDATE=1 to rewrite the file, and review the difference."""
    rig = start(gpus=1, links=2, xid=13, xids=1)
    rig.advance(20)
    text = re.sub(VOLATILE, r"\1 1", rig.text(), flags=re.MULTILINE)
    text = re.sub(r'(?<=[{,])version="[^"]*"', 'version="0"', text)
    if os.environ.get("GPUMOND_TEST_UPDATE"):
        GOLDEN.write_text(text)
    assert text == GOLDEN.read_text()


@pytest.mark.parametrize("old_driver", [False, True])
def test_readings_are_in_base_units_on_old_and_new_drivers(start, old_driver):
    rig = start(gpus=1, old_driver=old_driver, clock_reasons=0x4)
    expected = {
        "utilization_ratio": 0.97,
        "power_watts": 571.5,
        "power_limit_watts": 700,
        "energy_joules_total": 123_456.789,
        "sm_clock_hertz": 1.98e9,
        "memory_total_bytes": 81920 * MIB,
        "memory_temperature_celsius": 48,
        "ecc_corrected_errors_total": 3,
        "remapped_correctable_rows_total": 1,
        "nvlink_transmit_bytes_total": sum(1000 + link for link in range(18)) * 1024,
    }
    assert {name: rig.value(f"gpumond_gpu_{name}") for name in expected} == expected
    assert rig.value("gpumond_gpu_clock_limited", reason="power_cap") == 1
    rig.advance(4)
    assert rig.value("gpumond_gpu_sm_activity_ratio") == (None if old_driver else 0.88)
    assert not rig.samples("gpumond_nvml_errors_total")


def test_what_a_card_lacks_has_no_series_and_is_no_error(start):
    rig = start(gpus=1, links=0, limit_mw=UNSUPPORTED, memory_mib=UNSUPPORTED, bad_name=1)
    rig.advance(130)
    assert not re.search("_nvlink|power_limit|memory_used|model=|fan_speed", rig.text())
    assert rig.value("gpumond_gpu_up", uuid=uuid(0)) == 1
    assert not rig.samples("gpumond_nvml_errors_total") and not rig.findings()


def test_an_impossible_value_is_dropped_and_counted_and_a_lasting_one_is_a_finding(start):
    rig = start(gpus=1)
    rig.nvml.set(0, utilization=4294967295)
    rig.advance(2)
    assert rig.value("gpumond_gpu_utilization_ratio") is None
    assert rig.value("gpumond_nvml_errors_total", reading="utilization_ratio") == 1
    assert not rig.findings()
    rig.advance(150)
    assert rig.findings() == [("sensor_fault", "impossible_value", [0])]


def test_a_slow_scrape_sees_the_last_minute(start):
    rig = start(gpus=1, utilization=0)
    rig.advance(60)
    rig.nvml.set(0, utilization=100)
    rig.advance(30)
    window = {
        s.labels["stat"]: s.value for s in rig.samples("gpumond_gpu_utilization_window_ratio")
    }
    assert window == {"min": 0, "max": 1, "mean": pytest.approx(0.5, abs=0.04)}


def test_nvlink_5_has_other_counters_and_sleeping_links_are_up(start):
    rig = start(DETAIL, gpus=1, nvlink5=1, links_asleep=0b11, link_errors=7)
    assert rig.value("gpumond_nvlink_receive_bytes_total", link="3") == 1003 * 2048
    assert rig.value("gpumond_nvlink_up", link="0") == 1
    assert rig.value("gpumond_gpu_nvlink_links", state="asleep") == 2
    assert rig.value("gpumond_gpu_nvlink_errors_total", type="symbol") == 7
    assert rig.value("gpumond_nvlink_speed_bytes_per_second", link="3") == 53.125e9
    assert "remote_bus_id" not in rig.samples("gpumond_nvlink_info", link="3")[0].labels


def test_mig_instances_have_their_own_readings_and_the_card_its_power(start):
    rig = start(gpus=2, before=lambda nvml: nvml.set(1, mig_instances=2))
    rig.advance(4)
    memory = {
        s.labels["gpu_instance"]: s.value for s in rig.samples("gpumond_mig_memory_used_bytes")
    }
    assert memory == {"1": 100 * MIB, "2": 200 * MIB}
    assert rig.value("gpumond_mig_sm_activity_ratio", gpu_instance="2", uuid=uuid(1)) == 0.2
    assert [s.labels["gpu"] for s in rig.samples("gpumond_gpu_utilization_ratio")] == ["0"]
    assert len(rig.samples("gpumond_gpu_power_watts")) == 2


def test_each_xid_is_counted_and_only_the_hardwares_is_a_finding_for_a_while(start):
    rig = start(gpus=2, links=0, pids=[os.getpid()])
    rig.nvml.set(0, xid=31, xids=3)
    rig.nvml.set(1, xid=63, xids=1)
    rig.advance(2)
    assert rig.value("gpumond_gpu_xid_errors_total", gpu="0", xid="31") == 3
    assert rig.findings() == [("gpu_fault", "xid", [1])]
    assert rig.store.status()["findings"][0]["job_id"].startswith("pid-")
    rig.advance(920)
    assert not rig.findings()
    assert rig.value("gpumond_gpu_xid_errors_total", gpu="1", xid="63") == 1


def test_a_full_node_stays_within_its_series_and_a_scrape_calls_nothing(start):
    rig = start(gpus=8, nvlink5=1, pids=[os.getpid()])
    rig.advance(20)
    calls = [rig.nvml.get(index, "calls") for index in range(-1, 8)]
    assert 8 * 18 * 3 < len(rig.samples()) <= 1200
    assert calls == [rig.nvml.get(index, "calls") for index in range(-1, 8)]
    assert "libnvidia-ml" not in Path("/proc/self/maps").read_text()
