"""dcgm-exporter's default metrics, under its names, units and labels."""

import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from gpumond.export.family import Family
from gpumond.export.holders import HolderRow, by_gpu_instance, rows
from gpumond.model.gpu import Values
from gpumond.model.readings import KIB, MIB, NVLINK_RATES
from gpumond.model.snapshot import Snapshot
from gpumond.model.xids import explain

# Sites' queries say Hostname up to dcgm-exporter 4.8.2, and hostname after it.
_LABELS = (
    *("gpu", "UUID", "pci_bus_id", "device", "modelName", "GPU_I_PROFILE", "GPU_I_ID"),
    *("Hostname", "hostname", "DCGM_FI_DRIVER_VERSION", "hpc_job"),
)
_COMPUTE_SLICES = re.compile(r"^\d+c\.")  # 1c.3g.40gb is a part of the GPU instance 3g.40gb


class Field(NamedTuple):
    name: str  # after DCGM_FI_
    help: str
    readings: tuple[str, ...]
    convert: Callable[..., float] = float
    type: Literal["gauge", "counter"] = "gauge"


def _percent(ratio: float) -> int:
    return round(ratio * 100)


def _megahertz(hertz: float) -> int:
    return round(hertz / 1e6)


def _mebibytes(count: float) -> float:
    return count // MIB


# fmt: off
FIELDS = (
    Field("DEV_SM_CLOCK", "SM clock in MHz.", ("sm_clock_hertz",), _megahertz),
    Field("DEV_MEM_CLOCK", "Memory clock in MHz.", ("memory_clock_hertz",), _megahertz),
    Field("DEV_GPU_TEMP", "GPU temperature in Celsius.", ("temperature_celsius",)),
    Field("DEV_MEMORY_TEMP", "Memory temperature in Celsius.", ("memory_temperature_celsius",)),
    Field("DEV_POWER_USAGE", "Power draw in watts.", ("power_watts",), lambda w: round(w, 3)),
    Field("DEV_TOTAL_ENERGY_CONSUMPTION", "Energy since the driver was loaded, in millijoules.",
          ("energy_joules_total",), lambda joules: round(joules * 1000), "counter"),
    Field("DEV_PCIE_REPLAY_COUNTER", "PCIe retries.", ("pcie_replays_total",), type="counter"),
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
          NVLINK_RATES, lambda sent, received: (sent + received) // (1000 * KIB), "counter"),
    Field("DEV_CORRECTABLE_REMAPPED_ROWS", "Rows remapped after correctable errors.",
          ("remapped_correctable_rows_total",), type="counter"),
    Field("DEV_UNCORRECTABLE_REMAPPED_ROWS", "Rows remapped after uncorrectable errors.",
          ("remapped_uncorrectable_rows_total",), type="counter"),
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


def families(snapshot: Snapshot) -> Iterator[Family]:
    labelled = [(_labels(snapshot, row), row) for row in by_gpu_instance(rows(snapshot.frame))]
    for field in FIELDS:
        samples = [
            (labels, value)
            for labels, row in labelled
            if (value := _value(field, row.values)) is not None
        ]
        if samples:
            yield Family(
                f"DCGM_FI_{field.name}", field.help, _LABELS, samples, field.type == "counter"
            )
    xids = [
        ((*labels, str(code), explain(code).meaning if code else "No Error"), code)
        for labels, row in labelled
        if (code := snapshot.last_xids.get(row.gpu.card.key, 0)) or row.gpu.read_at is not None
    ]
    if xids:
        help = "The last Xid since gpumond started, or 0."
        yield Family("DCGM_FI_DEV_XID_ERRORS", help, (*_LABELS, "err_code", "err_msg"), xids)


def _value(field: Field, values: Values) -> float | None:
    if field.name == "DEV_FB_FREE":  # an old driver counts its reserve as used
        values = {"memory_reserved_bytes": 0, **values}
    try:
        return field.convert(*[values[name] for name in field.readings])
    except KeyError:
        return None


def _labels(snapshot: Snapshot, row: HolderRow) -> tuple[str, ...]:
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
        row.job.id if row.job else "",
    )
