"""The metrics of dcgm-exporter and Jobstats, under their names, units and labels."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from gpumond.export.exposition import Family, single, text
from gpumond.model.gpu import Gpu, MigInstance, Values
from gpumond.model.job import Hold, Job, PodHold
from gpumond.model.readings import KIB, MIB, NVLINK_RATES
from gpumond.model.snapshot import Frame, Snapshot
from gpumond.model.workload import is_workload
from gpumond.model.xids import explain

# What differs among the instances of a card. Power, clocks and health are the whole card's.
_OF_AN_INSTANCE = ("_ratio", "_bytes", "_bytes_per_second")
# Sites' queries say Hostname up to dcgm-exporter 4.8.2, and hostname after it.
_DCGM_LABELS = (
    *("gpu", "UUID", "pci_bus_id", "device", "modelName", "GPU_I_PROFILE", "GPU_I_ID"),
    *("Hostname", "hostname", "DCGM_FI_DRIVER_VERSION", "hpc_job"),
    *("pod", "namespace", "container"),
)
_COMPUTE_SLICES = re.compile(r"^\d+c\.")  # 1c.3g.40gb is a part of the GPU instance 3g.40gb
# The same on every family, since Jobstats joins them with a bare `and`.
_JOBSTATS_LABELS = ("ordinal", "minor_number", "uuid", "name", "GPU_I_ID", "jobid", "userid")

_JOBSTATS_METRICS = (  # the name after nvidia_gpu_, its help, the reading and the scale
    ("memory_total_bytes", "Memory installed.", "memory_total_bytes", 1),
    ("memory_used_bytes", "Memory in use.", "memory_used_bytes", 1),
    ("duty_cycle", "Percent of time in which any kernel ran.", "utilization_ratio", 100),
    ("graphics_util_percent", "Compute engine activity, 0 to 1.", "graphics_activity_ratio", 1),
    ("power_usage_milliwatts", "Power draw of the card.", "power_watts", 1000),
    ("temperature_celsius", "Temperature of the GPU die.", "temperature_celsius", 1),
    ("jobId", "The id of the job that holds the GPU.", "job_id", 1),
    ("jobUid", "The uid of that job's user.", "uid", 1),
)


class HolderRow(NamedTuple):
    """Both exporters have a row for each GPU or MIG instance, and each job that holds it."""

    gpu: Gpu
    instance: MigInstance | None
    job: Job | None
    values: Values


def rows(frame: Frame) -> Iterator[HolderRow]:
    on_gpu = frame.allocation.holders_by_gpu()
    for gpu in frame.gpus:
        # Those exporters know only a scheduler's jobs; a launcher's pid would split their series.
        jobs = [job for job in on_gpu.get(gpu.card.key, ()) if job.scheduled]
        for instance in gpu.instances or (None,):
            holders = {job.id: job for job in jobs if _holds(job, gpu, instance)}
            values = _values(gpu, instance)
            for job in holders.values() or (None,):
                yield HolderRow(gpu, instance, job, values)


def by_gpu_instance(rows: Iterable[HolderRow]) -> Iterator[HolderRow]:
    """Joins the compute instances of each GPU instance, whose readings are the same."""
    joined: dict[tuple[str, int | None], dict[str, HolderRow]] = {}
    for row in rows:
        place = row.gpu.card.key, row.instance.gpu_instance if row.instance else None
        joined.setdefault(place, {}).setdefault(row.job.id if row.job else "", row)
    for by_job in joined.values():
        yield from [row for row in by_job.values() if row.job] or by_job.values()


def _holds(job: Job, gpu: Gpu, instance: MigInstance | None) -> bool:
    return any(
        hold.gpu == gpu.card.key and (instance is None or hold.mig_uuid in (None, instance.uuid))
        for hold in job.holds
    )


def _values(gpu: Gpu, instance: MigInstance | None) -> Values:
    if instance is None:
        return gpu.values
    shared = {name: v for name, v in gpu.values.items() if not name.endswith(_OF_AN_INSTANCE)}
    return {**shared, **instance.values}


class Field(NamedTuple):
    name: str  # after DCGM_FI_
    help: str
    readings: tuple[str, ...]
    convert: Callable[..., float] = float
    counter: bool = False


def _percent(ratio: float) -> int:
    return round(ratio * 100)


def _megahertz(hertz: float) -> int:
    return round(hertz / 1e6)


def _mebibytes(count: float) -> float:
    return count // MIB


# fmt: off
DCGM_FIELDS = (
    Field("DEV_SM_CLOCK", "SM clock in MHz.", ("sm_clock_hertz",), _megahertz),
    Field("DEV_MEM_CLOCK", "Memory clock in MHz.", ("memory_clock_hertz",), _megahertz),
    Field("DEV_GPU_TEMP", "GPU temperature in Celsius.", ("temperature_celsius",)),
    Field("DEV_MEMORY_TEMP", "Memory temperature in Celsius.", ("memory_temperature_celsius",)),
    Field("DEV_POWER_USAGE", "Power draw in watts.", ("power_watts",), lambda w: round(w, 3)),
    Field("DEV_TOTAL_ENERGY_CONSUMPTION", "Energy since the driver was loaded, in millijoules.",
          ("energy_joules_total",), lambda joules: round(joules * 1000), counter=True),
    Field("DEV_PCIE_REPLAY_COUNTER", "PCIe retries.", ("pcie_replays_total",), counter=True),
    Field("DEV_GPU_UTIL", "GPU utilization in percent.", ("utilization_ratio",), _percent),
    Field("DEV_MEM_COPY_UTIL", "Memory activity in percent.", ("memory_activity_ratio",), _percent),
    Field("DEV_ENC_UTIL", "Encoder use in percent.", ("encoder_utilization_ratio",), _percent),
    Field("DEV_DEC_UTIL", "Decoder use in percent.", ("decoder_utilization_ratio",), _percent),
    Field("DEV_FB_FREE", "Free memory in MiB.",
          ("memory_total_bytes", "memory_used_bytes", "memory_reserved_bytes"),
          lambda total, used, reserved: _mebibytes(max(0, total - used - reserved))),
    Field("DEV_FB_USED", "Used memory in MiB.", ("memory_used_bytes",), _mebibytes),
    Field("DEV_FB_RESERVED", "Reserved memory in MiB.", ("memory_reserved_bytes",), _mebibytes),
    Field("DEV_NVLINK_BANDWIDTH_TOTAL",
          "NVLink traffic both ways in 1000 KiB/s: a rate, though DCGM declares it a counter.",
          NVLINK_RATES, lambda sent, received: (sent + received) // (1000 * KIB), counter=True),
    Field("DEV_CORRECTABLE_REMAPPED_ROWS", "Rows remapped after correctable errors.",
          ("remapped_correctable_rows_total",), counter=True),
    Field("DEV_UNCORRECTABLE_REMAPPED_ROWS", "Rows remapped after uncorrectable errors.",
          ("remapped_uncorrectable_rows_total",), counter=True),
    Field("DEV_ROW_REMAP_FAILURE", "1 if a row remap has failed.", ("row_remap_failed",)),
    Field("PROF_GR_ENGINE_ACTIVE", "Share of time in which the compute engine was active.",
          ("graphics_activity_ratio",)),
    Field("PROF_PIPE_TENSOR_ACTIVE", "Share of time in which tensor cores were active.",
          ("tensor_activity_ratio",)),
    Field("PROF_DRAM_ACTIVE", "Share of the memory bandwidth in use.", ("dram_activity_ratio",)),
    # Without GPM, which the last reading shows, the PCIe rates are a different measurement.
    Field("PROF_PCIE_TX_BYTES", "PCIe traffic from the GPU in bytes per second.",
          ("pcie_transmit_bytes_per_second", "graphics_activity_ratio"), lambda b, _: round(b)),
    Field("PROF_PCIE_RX_BYTES", "PCIe traffic to the GPU in bytes per second.",
          ("pcie_receive_bytes_per_second", "graphics_activity_ratio"), lambda b, _: round(b)),
)
# fmt: on


def dcgm(snapshot: Snapshot) -> Iterator[Family]:
    """dcgm-exporter's default metrics."""
    labelled = {
        (*_dcgm_labels(snapshot, row), *pod): row
        for row in by_gpu_instance(rows(snapshot.frame))
        for pod in _pod_labels(snapshot.frame.allocation.pods, row)
    }.items()
    for field in DCGM_FIELDS:
        values = ((labels, _dcgm_value(field, row.values)) for labels, row in labelled)
        samples = [(labels, value) for labels, value in values if value is not None]
        yield Family(f"DCGM_FI_{field.name}", field.help, _DCGM_LABELS, samples, field.counter)
    xids = [
        ((*labels, str(code), explain(code).meaning if code else "No Error"), code)
        for labels, row in labelled
        if (code := snapshot.last_xids.get(row.gpu.card.key, 0)) or row.gpu.read_at is not None
    ]
    help = "The last Xid since gpumond started, or 0."
    yield Family("DCGM_FI_DEV_XID_ERRORS", help, (*_DCGM_LABELS, "err_code", "err_msg"), xids)


def _dcgm_value(field: Field, values: Values) -> float | None:
    if field.name == "DEV_FB_FREE":  # an old driver counts its reserve as used
        values = {"memory_reserved_bytes": 0, **values}
    try:
        return field.convert(*[values[name] for name in field.readings])
    except KeyError:
        return None


def _dcgm_labels(snapshot: Snapshot, row: HolderRow) -> tuple[str, ...]:
    card, instance = row.gpu.card, row.instance
    return (
        str(card.index),
        card.uuid or "",
        card.pci_bus_id or "",
        f"nvidia{card.index}",  # as dcgm-exporter has it, though /dev goes by the minor
        card.model or "",
        _COMPUTE_SLICES.sub("", (instance and instance.profile) or ""),
        str(instance.gpu_instance) if instance else "",
        snapshot.node,
        snapshot.node,
        snapshot.driver.version or "",
        row.job.id if row.job and not is_workload(row.job.id) else "",
    )


def _pod_labels(pods: Iterable[PodHold], row: HolderRow) -> list[tuple[str, str, str]]:
    """Every container on a shared GPU has a series, and a free GPU has one with no pod."""
    place = row.instance and row.instance.gpu_instance
    parts = [None, *(one.uuid for one in row.gpu.instances if one.gpu_instance == place)]
    holds = {Hold(row.gpu.card.key, mig_uuid) for mig_uuid in parts}
    return [(p.pod, p.namespace, p.container) for p in pods if p.hold in holds] or [("", "", "")]


def jobstats(snapshot: Snapshot) -> Iterator[Family]:
    """The nvidia_gpu_* series that Princeton's Jobstats queries."""
    labelled = [(_jobstats_labels(row), _with_job(row)) for row in rows(snapshot.frame)]
    for name, help, reading, scale in _JOBSTATS_METRICS:
        samples = [(labels, round(v[reading] * scale, 6)) for labels, v in labelled if reading in v]
        yield Family(f"nvidia_gpu_{name}", help, _JOBSTATS_LABELS, samples)
    if snapshot.driver.up:
        yield single("nvidia_gpu_num_devices", "GPUs on this node.", len(snapshot.frame.gpus))


def _with_job(row: HolderRow) -> dict[str, float]:
    values = dict(row.values)
    if row.job and re.fullmatch("[0-9]{1,15}", row.job.id):
        values["job_id"] = float(row.job.id)
    if row.job and row.job.uid is not None:
        values["uid"] = row.job.uid
    return values


def _jobstats_labels(row: HolderRow) -> tuple[str, ...]:
    card, instance, job = row.gpu.card, row.instance, row.job
    return (
        str(card.index),
        text(card.minor),
        instance.uuid if instance else card.uuid or "",
        card.model or "",
        str(instance.gpu_instance) if instance else "",
        job.id if job else "",
        text(job and job.uid),
    )
