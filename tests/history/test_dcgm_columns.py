"""DCGM's activity and traffic in a script's log, and the columns that are skipped."""

import pytest

SM = "sm_activity_ratio"


def log_with(titles, *rows):
    lines = (f"{second},0,100,300,{row}\n" for second, row in enumerate(rows))
    return f"t,gpu,util,power,{titles}\n" + "".join(lines)


@pytest.mark.parametrize(
    ("title", "cell", "reading", "value"),
    [
        ("sm_active", "0.25", SM, 0.25),
        ("sm_active", "1", SM, 1),
        ("sm_active", "25", SM, 0.25),
        ("sm_active", "0.5 %", SM, 0.005),
        ("sm_active_pct", "0.5", SM, 0.005),
        ("smutil", "1", SM, 0.01),
        ("SMACT", "0.25", SM, 0.25),
        ("DCGM_FI_PROF_SM_ACTIVE", "0.25", SM, 0.25),
        ("DCGM_FI_PROF_SM_OCCUPANCY", "0.25", "sm_occupancy_ratio", 0.25),
        ("DCGM_FI_PROF_GR_ENGINE_ACTIVE", "0.25", "graphics_activity_ratio", 0.25),
        ("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", "0.25", "tensor_activity_ratio", 0.25),
        ("tensor_active", "0.25", "tensor_activity_ratio", 0.25),
        ("dram_active", "0.000006", "dram_activity_ratio", 6e-6),
        ("pcie_tx_bytes_s", "1394393", "pcie_transmit_bytes_per_second", 1394393),
        ("pcie_rx_mib_s", "2", "pcie_receive_bytes_per_second", 2**21),
        ("PCIe RX [KB/s]", "2", "pcie_receive_bytes_per_second", 2048),
        ("DCGM_FI_PROF_PCIE_RX_BYTES", "5", "pcie_receive_bytes_per_second", 5),
        ("nvlink_rx_bytes_s", "3e11", "nvlink_receive_bytes_per_second", 3e11),
        ("nvlink_transmit_bytes_per_second", "5", "nvlink_transmit_bytes_per_second", 5),
        ("DCGM_FI_PROF_NVLINK_TX_BYTES", "5", "nvlink_transmit_bytes_per_second", 5),
    ],
)
def test_a_column_gives_its_reading(read, title, cell, reading, value):
    assert read(log_with(title, cell)).column(reading) == [pytest.approx(value)]


def test_percentages_are_known_after_a_long_idle_start(read):
    column = read(log_with("sm_active", *["0.0"] * 5000, *["80.0"] * 10, "1.0")).column(SM)
    assert column[5000:] == [*[0.8] * 10, 0.01]


def test_a_stray_value_leaves_the_scale_as_it_is(read):
    column = read(log_with("sm_active", *["0.5"] * 30, "7", "0.9")).column(SM)
    assert column[-3:] == [0.5, None, 0.9]


def test_dcgms_blank_is_no_traffic(read):
    (gpu,) = read(log_with("nvlink_tx_bytes_s", 0x7FFFFFFFFFFFFFF0)).frames[0].gpus
    assert gpu.rejected == ("nvlink_transmit_bytes_per_second",)


def test_skipped_columns_that_hold_values_are_named(read):
    log = read(log_with("fp16_active,pcie_tx,nvlink_rx_bytes,loss,sm_active", "0.1,5,5,N/A,0.5"))
    assert log.notes == ["columns that are not used: fp16_active, pcie_tx, nvlink_rx_bytes"]
    assert log.frames[0].gpus[0].values.keys() == {"utilization_ratio", "power_watts", SM}


def test_the_note_on_a_wide_log_stays_short(read):
    log = read(log_with(",".join(f"loss{n}" for n in range(40)), ",".join("1" * 40)))
    assert log.notes[0].endswith("loss11 and 28 more")
