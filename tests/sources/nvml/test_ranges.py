import math

import pytest

from gpumond.model.readings import highest, is_possible
from gpumond.sources.nvml.readings import READINGS


def test_every_reading_has_a_unit_with_a_known_range():
    assert [name for name in READINGS if highest(name) == math.inf] == []


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("utilization_ratio", 1, 1.01),
        ("fan_speed_ratio", 1.5, 2.01),
        ("power_watts", 0, -1),
        ("memory_clock_hertz", 1.4e10, 2e11),
        ("sm_clock_hertz", 2e9, 1.4e10),
        ("pcie_replays_total", 2**32 - 2, 2**32 - 1),
        ("ecc_corrected_errors_total", 2**32, 2**64 - 1),
    ],
)
def test_the_range_follows_the_end_of_the_name(name, valid, invalid):
    assert is_possible(name, valid) and not is_possible(name, invalid)
