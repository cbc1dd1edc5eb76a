import pytest

from tests.support.standin import UNSUPPORTED


def fabric(rig):
    samples = {
        n: rig.samples(f"gpumond_gpu_fabric_{n}") for n in ("state", "status", "health_mask")
    }
    return {name: found[0].value for name, found in samples.items() if found}


@pytest.mark.parametrize(
    ("state", "old_driver", "expected"),
    [
        (0, False, {}),
        (UNSUPPORTED, False, {}),
        (2, False, {"state": 2, "health_mask": 0xA9}),
        (3, False, {"state": 3, "status": 10, "health_mask": 0xA9}),
        (3, True, {"state": 3, "status": 10}),
    ],
)
def test_the_fabric_gives_only_what_holds_in_its_state(start, state, old_driver, expected):
    rig = start(
        gpus=1, old_driver=old_driver, fabric_state=state, fabric_status=10, fabric_health_mask=0xA9
    )
    assert fabric(rig) == expected


def test_a_slow_slot_is_told_from_a_slow_gpu(start):
    rig = start(gpus=1, pcie_generation=1, pcie_max_generation=4)
    names = "link", "link_max", "gpu_max"
    assert [rig.value(f"gpumond_gpu_pcie_{name}_generation") for name in names] == [1, 4, 5]
