"""Every format that carries the GPU's activities gives them under one name, from 0 to 1."""

import json

import pytest

# Graphics activity of 1% must not read as 1, nor tensor activity of 1% beside busy SMs.
EXPECTED = {
    "utilization_ratio": 1,
    "power_watts": 338,
    "graphics_activity_ratio": 0.01,
    "sm_activity_ratio": 0.53,
    "tensor_activity_ratio": 0.01,
    "dram_activity_ratio": 0.2,
    "sm_clock_hertz": 1.98e9,
}
TIMES = range(1784019600, 1784019603)
OLD_NAMES = {
    "DCGM_FI_DEV_GPU_UTIL": 100,
    "DCGM_FI_DEV_POWER_USAGE": 338,
    "DCGM_FI_PROF_GR_ENGINE_ACTIVE": 0.01,
    "DCGM_FI_PROF_SM_ACTIVE": 0.53,
    "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": 0.01,
    "DCGM_FI_PROF_DRAM_ACTIVE": 0.2,
    "DCGM_FI_DEV_SM_CLOCK": 1980,
}
NEW_NAMES = {  # of dcgm-exporter 4.9
    "DCGM_FI_PROF_SM_UTIL_RATIO": 0.53,
    "DCGM_FI_DEV_GPU_UTIL_RATIO": 1,
    "DCGM_FI_DEV_BOARD_POWER_WATTS": 338,
    "DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO": 0.01,
    "DCGM_FI_PROF_TENSOR_UTIL_RATIO": 0.01,
    "DCGM_FI_PROF_DRAM_UTIL_RATIO": 0.2,
    "DCGM_FI_DEV_SM_CLOCK_HERTZ": 1.98e9,
}
DCGMI = (
    "#Entity   GPUTL   POWER    GRACT   SMACT   TENSO   DRAMA   SMCLK\nID                W\n"
    + "GPU 0     100     338.000  0.010   0.530   0.010   0.200   1980\n" * 3
)
DMON = (
    "# gpu    pwr     sm   pclk  gract smutil mmaact   dram\n"
    "# Idx      W      %    MHz  GPM:%  GPM:%  GPM:%  GPM:%\n"
    "    0    338    100   1980      -      -      -      -\n"
    + "    0    338    100   1980      1     53      1     20\n"
    * 2
)


def wide(metrics):
    cells = ",".join(map(str, metrics.values()))
    return f"timestamp,gpu,{','.join(metrics)}\n" + "".join(f"{t},0,{cells}\n" for t in TIMES)


def long(metrics):
    rows = (f"{t},0,{name},{value}\n" for name, value in metrics.items() for t in TIMES)
    return "timestamp,gpu,metric,value\n" + "".join(rows)


def scraped(metrics):
    return "".join(f'{n}{{gpu="0"}} {v} {t}000\n' for t in TIMES for n, v in metrics.items())


def last_values(log):
    return log.frames[-1].gpus[0].values


@pytest.mark.parametrize("metrics", [OLD_NAMES, NEW_NAMES], ids=["old", "new"])
@pytest.mark.parametrize("export", [wide, long, scraped])
def test_dcgm_exporter(read, export, metrics):
    assert last_values(read(export(metrics))) == pytest.approx(EXPECTED)


@pytest.mark.parametrize("text", [DCGMI, DMON], ids=["dcgmi", "nvidia-smi"])
def test_dmon(read, text):
    assert last_values(read(text)) == pytest.approx(EXPECTED)


def test_gpm_has_no_value_in_its_first_row(read):
    assert read(DMON).column("sm_activity_ratio") == [None, 0.53, 0.53]


@pytest.mark.parametrize("scale", [1, 100])
def test_wandb_in_percent_or_as_dcgm_gave_it(read, scale):
    row = {"gpu": 100, "powerWatts": 338, "smClock": 1980}
    row |= {"smActive": 0.53 * scale, "pipeTensorActive": 0.01 * scale, "dramActive": 0.2 * scale}
    row = {f"system.gpu.0.{name}": value for name, value in row.items()}
    log = read("".join(json.dumps({"_timestamp": t} | row) + "\n" for t in TIMES))
    expected = {name: value for name, value in EXPECTED.items() if "graphics" not in name}
    assert last_values(log) == pytest.approx(expected)


def test_a_low_activity_is_in_percent_if_the_others_are(read):
    log = read(wide({"util": 100, "tensor_active": 0.5, "sm_active": 53}))
    assert log.column("tensor_activity_ratio") == [0.005] * 3
    assert log.notes == ["columns that are taken as percent: tensor_active, sm_active"]


def test_sm_activity_never_stands_in_for_utilization(read):
    metrics = {"DCGM_FI_PROF_SM_UTIL_RATIO": 0.1, "DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO": 1}
    assert read(long(metrics)).column("utilization_ratio") == [1] * 3


@pytest.mark.parametrize(
    ("title", "reading"),
    [
        ("DCGM_FI_PROF_SM_OCCUPANCY_RATIO", "sm_occupancy_ratio"),
        ("DCGM_FI_DEV_FB_USED_BYTES", "memory_used_bytes"),
        ("DCGM_FI_DEV_FB_CAPACITY_BYTES", "memory_total_bytes"),
        ("DCGM_FI_DEV_GPU_TEMP_CELSIUS", "temperature_celsius"),
        ("DCGM_FI_PROF_PCIE_TX_BYTES_PER_SECOND", "pcie_transmit_bytes_per_second"),
    ],
)
def test_the_exporters_other_new_names_are_in_base_units(read, title, reading):
    assert read(long(NEW_NAMES | {title: 1})).column(reading) == [1] * 3
