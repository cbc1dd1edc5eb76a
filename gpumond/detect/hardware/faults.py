"""`gpu_fault` and `sensor_fault`."""

from collections.abc import Iterator

from gpumond.detect.conditions import Condition
from gpumond.detect.constants import SENSOR_SECONDS
from gpumond.detect.gpu_state import GpuState
from gpumond.detect.node import Node
from gpumond.model.evidence import BadReadings, FaultReading, Unreadable
from gpumond.model.finding import Severity
from gpumond.model.gpu import Gpu
from gpumond.model.readings import RECOVER_IMEX

# Readings that are a fault whenever they are above zero.
_FAULT_READINGS: dict[str, tuple[Severity, str]] = {
    "ecc_uncorrected_errors_total": ("warning", "ecc"),
    "row_remap_failed": ("critical", "remap_failed"),
    "row_remap_pending": ("warning", "remap_pending"),
    "page_retirement_pending": ("warning", "remap_pending"),
    "recovery_action": ("critical", "reset_needed"),
}


def gpu_faults(node: Node, now: float) -> Iterator[Condition]:
    for group in node.groups.values():
        for gpu in group.gpus:
            if gpu.gpu.fault or any(map(gpu.gpu.values.get, _FAULT_READINGS)):
                yield from _faults(gpu.gpu, group.job_id)


def _faults(gpu: Gpu, job_id: str | None) -> Iterator[Condition]:
    card = gpu.card
    if gpu.fault and gpu.fault != "denied":
        cause: str = gpu.fault if gpu.fault in ("lost", "reset_needed") else "unanswering"
        yield Condition(
            "gpu_fault", (card.key, cause), "critical", cause, (card,), Unreadable(gpu.fault),
            job_id, start=gpu.fault_since, lingers=False,
        )  # fmt: skip
    for name in filter(gpu.values.get, _FAULT_READINGS):
        (severity, cause), evidence = _FAULT_READINGS[name], FaultReading(name, gpu.values[name])
        if evidence == ("recovery_action", RECOVER_IMEX):
            severity, cause = "warning", "imex_recovery"
        yield Condition("gpu_fault", (card.key, name), severity, cause, (card,), evidence, job_id)


def sensor_faults(node: Node, now: float) -> Iterator[Condition]:
    for gpu in node.gpus.values():
        if gpu.mode == "stuck":
            yield _sensor(gpu, "stuck_gauge", ("utilization_ratio",))
        if (rejected := gpu.bucket.rejected) or gpu.gpu.rejected:
            lasting = {n for n in set(rejected) if 2 * rejected.count(n) > len(gpu.bucket.times)}
            if names := lasting.union(gpu.gpu.rejected):  # in most readings, or in the latest
                yield _sensor(gpu, "impossible_value", tuple(sorted(names)))


def _sensor(gpu: GpuState, cause: str, names: tuple[str, ...]) -> Condition:
    return Condition(
        "sensor_fault", (gpu.card.key, cause), "warning", cause, (gpu.card,), BadReadings(names),
        must_last=SENSOR_SECONDS, read_at=gpu.gpu.read_at,
    )  # fmt: skip
