import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumond.history.logs.columns import recognize

NAMES = {
    "time": "timestamp|ts|Time|t|elapsed_s|ts_iso|unix_time|epoch_ms|utc|Date/Time|time_s|datetime",
    "index": "index|gpu|gpu_index|GPU ID|gpu_idx|device|# gpu|idx",
    "uuid": "uuid|gpu_uuid",
    "bus": "pci.bus_id|gpu_bus_id",
    "model": "name|gpu_name|GPU Name",
    "utilization_ratio": "utilization.gpu [%]|utilization_gpu_percent|util_pct|gpu_util|GPU-Util"
    "|GPU Utilization (%)|gpuUtil|GPUUtilization|gpu_pct|sm_util|util|gpu_load|GPU Usage %"
    "|DCGM_FI_DEV_GPU_UTIL|utilisation",
    "memory_activity_ratio": "utilization.memory [%]|mem_util|util_mem_pct|memory_util_percent",
    "power_watts": "power.draw [W]|power.draw.average [W]|power.draw.instant [W]|power_W|pwr|watts"
    "|Power Draw (W)|powerDraw|power_usage|gpu_w|power_mW|DCGM_FI_DEV_POWER_USAGE",
    "power_limit_watts": "power.limit [W]|enforced.power.limit [W]|power_limit_w|power_cap",
    "memory_used_bytes": "memory.used [MiB]|mem_used_mib|used_MiB|vram|fb|mem_mb|memUsedMiB",
    "sm_clock_hertz": "clocks.sm|clocks.current.sm [MHz]|sm_mhz|sm_clk_mhz|pclk|clocks.gr",
    "memory_clock_hertz": "clocks.mem|mem_mhz|mclk",
    "temperature_celsius": "temperature.gpu|temp_c|Temperature (°C)|gtemp",
    "clock_reasons": "clocks_throttle_reasons.active|clocks_event_reasons.active",
    None: "cpu_util|cpu_pct|load1|load_avg|mem_pct|memory.free [MiB]|power.max_limit [W]|pstate"
    "|module.power.draw.average [W]|cpu_package_w|total_power_w|clocks.max.sm [MHz]|pci.device_id"
    "|temperature.gpu.tlimit|clocks_event_reasons.supported|fan.speed [%]|step_time|ram_used_mb"
    "|used|Used %|gpu_used",
}


@pytest.mark.parametrize("meaning", NAMES)
def test_a_column_is_known_by_its_name(meaning):
    found = {title: recognize(title) for title in NAMES[meaning].split("|")}
    assert {title: c and c.meaning for title, c in found.items()} == dict.fromkeys(found, meaning)


@pytest.mark.parametrize(
    ("title", "scale"),
    [("power_mW", 0.001), ("mem_used_gb", 2**30), ("util_ratio", 1), ("elapsed_ms", 0.001)],
)
def test_a_name_may_give_the_unit(title, scale):
    assert recognize(title).scale == scale


@given(
    st.lists(
        st.sampled_from(["gpu", "power", "mem", "sm", "w", "%", "0", "12", "ms", "time", "é", "_"])
    )
    | st.text()
)
def test_any_title_has_a_unit_or_no_meaning(words):
    column = recognize(" ".join(words))
    assert column is None or column.scale > 0
