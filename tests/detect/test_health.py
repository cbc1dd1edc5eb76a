import pytest

from benchmarks.accuracy import detect
from benchmarks.accuracy_frames import T0, one_job
from gpumond.model.gpu import Card, Gpu, Link, MigInstance, Process
from gpumond.model.job import Allocation, Hold, Job, Owner
from gpumond.model.snapshot import Frame
from gpumond.wording.evidence import describe

WORKING = {
    "utilization_ratio": 0.98,
    "memory_activity_ratio": 0.5,
    "power_watts": 600,
    "power_limit_watts": 700,
    "memory_used_bytes": 2**35,
    "sm_clock_hertz": 1.9e9,
}
EMPTY = {
    "utilization_ratio": 0,
    "memory_activity_ratio": 0,
    "power_watts": 75,
    "memory_used_bytes": 0,
}


def run(change, seconds=300, allocation=None, model="H100 NVL"):
    """Four working GPUs. `change(index, time)` gives fields of Gpu to replace."""

    def gpu(index, time):
        card = Card(index, model=model, pci_bus_id=f"00000000:0{index}:00.0")
        fields = change(index, time) or {}
        return Gpu(card, read_at=T0 + time)._replace(
            **fields | {"values": WORKING | fields.get("values", {})}
        )

    allocation = allocation or one_job(4)
    return detect(
        Frame(T0 + time, tuple(gpu(index, time) for index in range(4)), allocation)
        for time in range(0, seconds, 5)
    )


def gist(findings):
    return [(f.kind, f.cause, [card.index for card in f.suspects]) for f in findings]


def on_gpu_1(**values):
    return lambda index, time: index == 1 and {"values": values}


@pytest.mark.parametrize(
    ("values", "kind", "cause"),
    [
        ({"clock_reasons": 0x40}, "throttled", "thermal"),
        ({"clock_reasons": 0x88}, "throttled", "power_brake"),
        ({"clock_reasons": 0x4, "power_limit_watts": 600}, "throttled", "lowered_cap"),
        ({"ecc_uncorrected_errors_total": 1}, "gpu_fault", "ecc"),
        ({"row_remap_failed": 1}, "gpu_fault", "remap_failed"),
        (EMPTY | {"utilization_ratio": 1}, "sensor_fault", "stuck_gauge"),
    ],
)
def test_one_gpu_is_unwell(values, kind, cause):
    assert gist(run(on_gpu_1(**values))) == [(kind, cause, [1])]


def test_a_clock_is_judged_by_the_middle_of_two_peers():
    clocks = 1.2e9, 1.6e9, 2e9, 0
    [found] = run(lambda index, time: {"values": {"sm_clock_hertz": clocks[index]}})
    assert (found.evidence.clock_hertz, found.evidence.peer_clock_hertz) == (1.2e9, 1.8e9)
    assert "1200 MHz beside its peers' 1800" in describe(found)


@pytest.mark.parametrize(
    ("capped", "since", "severities"),
    [(range(4), 0, ["info"] * 4), (range(4), 60, ["warning"] * 4), ([1], 0, ["warning"])],
)
def test_a_cap_that_every_card_has_always_had_pages_nobody(capped, since, severities):
    lowered = {"clock_reasons": 0x4, "power_limit_watts": 600, "power_default_limit_watts": 700}
    found = run(lambda index, time: index in capped and time >= since and {"values": lowered})
    assert [finding.severity for finding in found] == severities


def test_the_normal_power_cap_and_a_moment_of_heat_are_nothing():
    assert not run(on_gpu_1(clock_reasons=0x4, power_watts=695, sm_clock_hertz=1.5e9))
    assert not run(lambda index, time: 100 < time < 130 and {"values": {"clock_reasons": 0x20}})


@pytest.mark.parametrize(
    ("own", "limit", "slow"),
    [
        ({"power_watts": 470}, 700, True),
        ({"power_watts": 620}, 700, True),
        ({"power_watts": 470}, 0, True),
        ({"power_watts": 600}, 0, True),
        ({"power_watts": 470, "sm_clock_hertz": 1.65e9}, 700, False),
        ({"power_watts": 470, "utilization_ratio": 0.7}, 700, False),
        ({"power_watts": 695}, 700, False),
        ({"power_watts": 695}, 0, False),
        ({"power_watts": 620, "utilization_ratio": 0.9}, 700, False),
        ({"power_watts": 620, "clock_reasons": 0x4}, 700, False),
        ({"power_watts": 595, "memory_used_bytes": 2**33}, 0, False),
    ],
)
def test_a_clock_a_fifth_lower_is_a_fault_unless_the_full_limit_explains_it(own, limit, slow):
    def change(index, time):
        values = {"sm_clock_hertz": 1.485e9} | own if index == 1 else {}
        return {"values": values | {"power_limit_watts": limit}}

    found = [finding for finding in run(change) if finding.kind == "throttled"]
    assert gist(found) == [("throttled", "low_clock", [1])] * slow


def test_a_clock_that_is_low_for_under_a_minute_is_nothing():
    assert not run(lambda i, t: 100 < t < 150 and on_gpu_1(sm_clock_hertz=0.8e9)(i, t))


def test_a_flickering_fault_is_one_finding_that_ends():
    [finding] = run(
        lambda i, t: i == 1 and t < 400 and t % 100 < 80 and on_gpu_1(clock_reasons=0x20)(i, t), 600
    )
    assert T0 + 360 <= finding.end <= T0 + 400


def test_unused_gpus_are_an_idle_allocation_within_20_minutes():
    [finding] = run(lambda index, time: index > 1 and {"values": EMPTY}, 1500)
    assert gist([finding]) == [("idle_allocation", None, [2, 3])]
    assert 900 < finding.raised - T0 <= 1200 and finding.job_id == "1"


def links(states, far="switch", errors=0, bus_id=None):
    found = (
        Link(n, s, remote_type=far, remote_bus_id=bus_id, errors={"crc": errors * (n == 0)})
        for n, s in enumerate(states)
    )
    return {"links": tuple(found)}


UP = ["up"] * 18


def test_a_gpu_with_every_link_down_beside_its_peers():
    [finding] = run(lambda index, time: links(["down"] * 18 if index == 2 else UP))
    assert gist([finding]) == [("nvlink_degraded", "all_links_down", [2])]
    assert finding.severity == "critical"


def test_a_link_that_goes_down_names_both_ends():
    def change(index, time):
        states = ["down" if index < 2 and time > 100 else "up", "up"]
        return links(states, "gpu", bus_id=f"0000:0{index ^ 1}:00.0")

    assert gist(run(change)) == [("nvlink_degraded", "link_down", [0, 1])]


@pytest.mark.parametrize(
    ("model", "up", "far", "missing"),
    [
        ("NVIDIA H100 80GB HBM3", 14, "switch", True),
        ("NVIDIA H200", 17, "switch", True),
        ("NVIDIA H800", 6, "switch", True),
        ("NVIDIA H800", 8, "switch", False),
        ("NVIDIA A800-SXM4-80GB", 8, "switch", False),
        ("NVIDIA H20", 14, "switch", False),
        ("NVIDIA A100-SXM4-80GB", 12, "switch", False),
        ("NVIDIA H100 80GB HBM3", 12, "gpu", False),
        ("NVIDIA H100 NVL", 12, "gpu", False),
    ],
)
def test_links_to_a_switch_must_all_be_up(model, up, far, missing):
    found = run(lambda i, t: links(["up"] * up + ["down"] * (18 - up), far), 30, model=model)
    assert gist(found) == [("nvlink_degraded", "link_missing", [0, 1, 2, 3])] * missing


def test_a_card_may_be_left_out_of_a_wide_bridge():
    def bridged(index, time):
        state = "up" if index else "down"
        return {"links": tuple(Link(n, state, remote_bus_id=f"0000:0{n}:00.0") for n in range(3))}

    assert not run(bridged, 30)


@pytest.mark.parametrize(
    ("before", "after", "rates", "severity"),
    [
        ({}, {"symbol": 1}, {}, "critical"),
        ({}, {"remote_receive": 1}, {}, "critical"),
        ({}, {"discard": 10**6}, {}, None),
        ({"effective": 9}, {"effective": 9}, {"effective": 1e-12}, None),
        ({}, {}, {"symbol": 1e-18}, "critical"),
        ({"recovery": 1}, {"recovery": 1}, {}, "warning"),
        ({"failed_recovery": 1}, {"failed_recovery": 1}, {}, "critical"),
    ],
)
def test_nvlink_5_is_judged_as_dcgm_does(before, after, rates, severity):
    def change(index, time):
        errors = {"symbol": 0} | (after if time > 20 else before)
        return index == 1 and {"links": (Link(0, "up", errors=errors, bit_error_rates=rates),)}

    found = run(change, 60)
    assert [one.severity for one in found] == ([severity] if severity else [])
    assert all(describe(one).endswith("on NVLink 0.") for one in found)


def test_errors_of_a_link_in_training_do_not_count():
    def training(index, time):
        return links(UP if time >= 60 else ["down"] * 18, errors=50 * min(time, 60))

    assert not run(training)


def test_errors_count_when_they_climb():
    def climbing(index, time):
        return links(UP, errors=5000 + (index == 3) * (time // 60))

    assert gist(run(climbing)) == [("nvlink_degraded", "link_errors", [3])]


@pytest.mark.parametrize(
    "change",
    [
        lambda index, time: links(["asleep"] * 18 if index else UP),
        lambda index, time: links(["down"] * 12),
        lambda i, time: links(["up" if i < 2 else "down"] * 4, "gpu", bus_id=f"0000:0{i ^ 1}:00.0"),
    ],
    ids=["asleep", "no bridges", "one bridged pair"],
)
def test_links_that_are_fine(change):
    assert not run(change)


@pytest.mark.parametrize(
    ("owner", "complete", "expected"),
    [
        (Owner("python", "ann", "1"), True, [("stray_process", "wrong_gpu", [3])]),
        (Owner("python", "ann"), True, [("stray_process", "no_job", [3])]),
        (Owner("python", "ann"), False, []),
        (Owner("Xorg", "root", infrastructure=True), True, []),
    ],
)
def test_a_process_on_a_gpu_that_its_job_does_not_hold(owner, complete, expected):
    job = Job("1", (Hold("0"),), source="scontrol")
    allocation = Allocation((job,), {99: owner}, "slurm", complete)
    found = run(lambda index, time: index == 3 and {"processes": (Process(99),)}, 120, allocation)
    assert gist(found) == expected


@pytest.mark.parametrize(("model", "causes"), [("NVIDIA GB10", []), ("NVIDIA L40S", ["pcie_link"])])
def test_a_placeholder_pcie_link_is_no_fault(model, causes):
    link = {"generation": 1, "lanes": 1, "max_generation": 5, "max_lanes": 16}
    values = WORKING | {f"pcie_link_{name}": value for name, value in link.items()}
    gpus = (Gpu(Card(0, model=model), values, T0 + time) for time in range(0, 300, 5))
    assert [one.cause for one in detect(Frame(gpu.read_at, (gpu,)) for gpu in gpus)] == causes


@pytest.mark.parametrize(
    ("values", "gpu_instance"),
    [({}, 1), ({"memory_used_bytes": 2**27}, 1), ({"graphics_activity_ratio": 0.9}, 0)],
    ids=["no readings", "before Hopper", "beside a busy compute instance"],
)
def test_an_empty_mig_slice_is_an_idle_allocation(values, gpu_instance):
    instances = (
        MigInstance(0, "MIG-used", values=values, compute_instance=0),
        MigInstance(gpu_instance, "MIG-empty", values=values, compute_instance=1),
    )
    jobs = Allocation(tuple(Job(one.uuid, (Hold("0", one.uuid),)) for one in instances))
    process = Process(1, gpu_instance=0, compute_instance=0)
    gpu = Gpu(Card(0), {"power_watts": 90}, processes=(process,), instances=instances)
    found = detect(Frame(T0 + t, (gpu._replace(read_at=T0 + t),), jobs) for t in range(0, 1200, 10))
    assert [(one.kind, one.job_id) for one in found] == [("idle_allocation", "MIG-empty")]
