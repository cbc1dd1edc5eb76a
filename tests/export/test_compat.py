import pytest

from gpumond.export import compat
from gpumond.export.exposition import Exposition
from gpumond.model.gpu import Card, Gpu, MigInstance
from gpumond.model.job import Allocation, Hold, Job
from gpumond.model.snapshot import Driver, Frame, Snapshot

MIB = 2**20
CARD = Card(1, "GPU-a", "NVIDIA H200", minor=3, pci_bus_id="00000000:1A:00.0")
JOB = Job("4242", (Hold("GPU-a"),), uid=1000, source="scontrol")
VALUES = {
    "sm_clock_hertz": 1.98e9,
    "memory_clock_hertz": 3.201e9,
    "temperature_celsius": 61,
    "memory_temperature_celsius": 70,
    "power_watts": 572123 * 0.001,
    "energy_joules_total": 987654321 * 0.001,
    "pcie_replays_total": 2,
    "utilization_ratio": 57 * 0.01,
    "memory_activity_ratio": 29 * 0.01,
    "encoder_utilization_ratio": 0.07,
    "decoder_utilization_ratio": 0,
    "memory_total_bytes": 1000 * MIB,
    "memory_used_bytes": 300.5 * MIB,
    "memory_reserved_bytes": 50 * MIB,
    "nvlink_transmit_bytes_per_second": 2e9,
    "nvlink_receive_bytes_per_second": 1e9,
    "remapped_correctable_rows_total": 4,
    "remapped_uncorrectable_rows_total": 5,
    "row_remap_failed": 0,
    "graphics_activity_ratio": 0.9,
    "tensor_activity_ratio": 0.4,
    "dram_activity_ratio": 0.3,
    "pcie_transmit_bytes_per_second": 1e6,
    "pcie_receive_bytes_per_second": 2e6,
}


def node(values=VALUES, jobs=(), instances=(), **more):
    gpu = Gpu(CARD, values, read_at=1 if values else None, instances=instances)
    frame = Frame(1, (gpu,), Allocation(jobs))
    return Snapshot(frame, "n1", "nvml", Driver(up=True, version="580.1"), **more)


def values_of(families):
    return {family.name: value for family in families for _, value in family.samples}


def samples(families, name, *labels):
    return [
        (*(values[family.labels.index(label)] for label in labels), value)
        for family in families
        if family.name == name
        for values, value in family.samples
    ]


def test_dcgm_names_and_units():
    found = {k.removeprefix("DCGM_FI_"): v for k, v in values_of(compat.dcgm(node())).items()}
    assert found == {
        "DEV_SM_CLOCK": 1980,
        "DEV_MEM_CLOCK": 3201,
        "DEV_GPU_TEMP": 61,
        "DEV_MEMORY_TEMP": 70,
        "DEV_POWER_USAGE": 572.123,
        "DEV_TOTAL_ENERGY_CONSUMPTION": 987654321,
        "DEV_PCIE_REPLAY_COUNTER": 2,
        "DEV_GPU_UTIL": 57,
        "DEV_MEM_COPY_UTIL": 29,
        "DEV_ENC_UTIL": 7,
        "DEV_DEC_UTIL": 0,
        "DEV_XID_ERRORS": 0,
        "DEV_FB_FREE": 649,
        "DEV_FB_USED": 300,
        "DEV_FB_RESERVED": 50,
        "DEV_NVLINK_BANDWIDTH_TOTAL": 2929,
        "DEV_CORRECTABLE_REMAPPED_ROWS": 4,
        "DEV_UNCORRECTABLE_REMAPPED_ROWS": 5,
        "DEV_ROW_REMAP_FAILURE": 0,
        "PROF_GR_ENGINE_ACTIVE": 0.9,
        "PROF_PIPE_TENSOR_ACTIVE": 0.4,
        "PROF_DRAM_ACTIVE": 0.3,
        "PROF_PCIE_TX_BYTES": 1e6,
        "PROF_PCIE_RX_BYTES": 2e6,
    }


def test_a_dcgm_counter_as_it_is_written():
    text = Exposition().render(compat.dcgm(node()), openmetrics=False).decode()
    assert "# TYPE DCGM_FI_DEV_PCIE_REPLAY_COUNTER counter\n" in text
    assert (
        'DCGM_FI_DEV_PCIE_REPLAY_COUNTER{DCGM_FI_DRIVER_VERSION="580.1",Hostname="n1",UUID="GPU-a",'
        'device="nvidia1",gpu="1",hostname="n1",modelName="NVIDIA H200",'
        'pci_bus_id="00000000:1A:00.0"} 2.0\n'
    ) in text


def test_an_old_card_gets_no_made_up_values():
    old = {"memory_total_bytes": 9 * MIB, "memory_used_bytes": MIB}
    found = values_of(compat.dcgm(node(old | {"pcie_transmit_bytes_per_second": 5})))
    assert found == {
        "DCGM_FI_DEV_FB_FREE": 8,
        "DCGM_FI_DEV_FB_USED": 1,
        "DCGM_FI_DEV_XID_ERRORS": 0,
    }


def test_a_lost_gpu_keeps_only_its_xid():
    assert not any(family.samples for family in compat.dcgm(node({})))
    families = [one for one in compat.dcgm(node({}, last_xids={"GPU-a": 79})) if one.samples]
    assert len(families) == 1
    assert samples(families, "DCGM_FI_DEV_XID_ERRORS", "err_code", "err_msg") == [
        ("79", "the GPU fell off the bus", 79)
    ]


@pytest.mark.parametrize(
    ("jobs", "labels"),
    [
        ((), [""]),
        ((JOB, JOB._replace(id="4243")), ["4242", "4243"]),
        ((JOB._replace(holds=(Hold("GPU-b"),)),), [""]),
        ((JOB._replace(id="pid-7", source="launcher"),), [""]),
    ],
)
def test_a_sample_for_each_job(jobs, labels):
    found = samples(compat.dcgm(node(jobs=jobs)), "DCGM_FI_DEV_GPU_UTIL", "hpc_job")
    assert found == [(label, 57) for label in labels]


def test_mig_instances_have_their_own_memory_and_the_cards_temperature():
    instances = (
        MigInstance(1, "MIG-x", "3g.71gb", {"memory_used_bytes": 7 * MIB}),
        MigInstance(2, "MIG-y", "1g.18gb"),
    )
    snapshot = node(jobs=(JOB._replace(holds=(Hold("GPU-a", "MIG-x"),)),), instances=instances)
    families = list(compat.dcgm(snapshot))
    assert samples(families, "DCGM_FI_DEV_FB_USED", "GPU_I_PROFILE") == [("3g.71gb", 7)]
    assert samples(families, "DCGM_FI_DEV_GPU_TEMP", "UUID", "GPU_I_ID", "hpc_job") == [
        ("GPU-a", "1", "4242", 61),
        ("GPU-a", "2", "", 61),
    ]
    assert samples(compat.jobstats(snapshot), "nvidia_gpu_jobId", "uuid") == [("MIG-x", 4242)]


def test_jobstats_names_units_and_labels():
    *of_gpus, count = compat.jobstats(node(jobs=(JOB,)))
    assert values_of([*of_gpus, count]) == {
        "nvidia_gpu_memory_total_bytes": 1000 * MIB,
        "nvidia_gpu_memory_used_bytes": 300.5 * MIB,
        "nvidia_gpu_duty_cycle": 57,
        "nvidia_gpu_graphics_util_percent": 0.9,
        "nvidia_gpu_power_usage_milliwatts": 572123,
        "nvidia_gpu_temperature_celsius": 61,
        "nvidia_gpu_jobId": 4242,
        "nvidia_gpu_jobUid": 1000,
        "nvidia_gpu_num_devices": 1,
    }
    for family in of_gpus:
        assert dict(zip(family.labels, family.samples[0][0], strict=True)) == {
            "ordinal": "1",
            "minor_number": "3",
            "uuid": "GPU-a",
            "name": "NVIDIA H200",
            "GPU_I_ID": "",
            "jobid": "4242",
            "userid": "1000",
        }


@pytest.mark.parametrize("name", ["4_0", "²", "9" * 400])
def test_a_job_id_that_is_no_number_stays_a_label(name):
    families = list(compat.jobstats(node(jobs=(JOB._replace(id=name),))))
    assert samples(families, "nvidia_gpu_duty_cycle", "jobid") == [(name, 57)]
    assert "nvidia_gpu_jobId" not in values_of(families)
