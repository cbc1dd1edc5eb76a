"""Faults that a GPU's own readings show: of the card, its memory, its sensors and its fabric."""

from collections.abc import Iterator
from typing import NamedTuple

from gpumond.detect import constants as c
from gpumond.detect.conditions import Condition, of_card
from gpumond.detect.gpu_state import GpuState
from gpumond.detect.node import Node
from gpumond.model import evidence as e
from gpumond.model.finding import Severity
from gpumond.model.gpu import Gpu, Values
from gpumond.model.grouping import grouped
from gpumond.model.readings import CORRECTED_ERRORS, RECOVER_IMEX, TIER_SECONDS, Tier

# Readings that are a fault whenever they are above zero.
_FAULT_READINGS: dict[str, tuple[Severity, str]] = {
    "ecc_uncorrected_errors_total": ("warning", "ecc"),
    "row_remap_failed": ("critical", "remap_failed"),
    "row_remap_pending": ("warning", "remap_pending"),
    "page_retirement_pending": ("warning", "remap_pending"),
    "recovery_action": ("critical", "reset_needed"),
}
_FABRIC_COMPLETED = 3
# The fields of the fabric's health mask: shift, width in bits, and the values that are bad.
_FIELDS: dict[e.FabricFlaw, tuple[int, int, range]] = {
    "degraded_bandwidth": (0, 2, range(1, 2)),
    "route_recovery": (2, 2, range(1, 2)),
    "route_unhealthy": (4, 2, range(1, 2)),
    "access_timeout": (6, 2, range(1, 2)),
    "misconfigured": (8, 4, range(2, 16)),
    "no_partition": (12, 2, range(2, 3)),
    "manager_disconnected": (14, 2, range(2, 3)),
}
_CRITICAL = {"route_unhealthy", "misconfigured"}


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
            "gpu_fault", (card.key, cause), "critical", cause, (card,), e.Unreadable(gpu.fault),
            job_id, start=gpu.fault_since, lingers=False,
        )  # fmt: skip
    for name in filter(gpu.values.get, _FAULT_READINGS):
        (severity, cause), evidence = _FAULT_READINGS[name], e.FaultReading(name, gpu.values[name])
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
    found = of_card("sensor_fault", cause, gpu.card, e.BadReadings(names))
    return found._replace(must_last=c.SENSOR_SECONDS, read_at=gpu.gpu.read_at)


def fabric_faults(node: Node, now: float) -> Iterator[Condition]:
    """GPUs that say the same of their NVSwitch fabric make one finding."""
    joining = (gpu for gpu in node.gpus.values() if gpu.gpu.values.get("fabric_state"))
    for fault, cards in grouped((_fabric(gpu.gpu.values), gpu.card) for gpu in joining).items():
        if isinstance(fault, e.FabricDown):
            yield Condition(
                "gpu_fault", ("fabric_down", fault.status), "critical", "fabric_down",
                tuple(cards), fault, lingers=False, may_be_training=fault.status is None,
            )  # fmt: skip
        elif fault.flaws:
            severity: Severity = "critical" if _CRITICAL.intersection(fault.flaws) else "warning"
            yield Condition(
                "nvlink_degraded", fault, severity, "fabric_unhealthy", tuple(cards), fault
            )


def _fabric(values: Values) -> e.FabricDown | e.FabricHealth:
    """The status and the mask mean nothing until the state is `completed`."""
    if values["fabric_state"] < _FABRIC_COMPLETED:
        return e.FabricDown(None)
    if status := values.get("fabric_status"):
        return e.FabricDown(int(status))
    mask = int(values.get("fabric_health_mask", 0))
    flaws = [flaw for flaw, (at, bits, bad) in _FIELDS.items() if (mask >> at) % 2**bits in bad]
    return e.FabricHealth(tuple(flaws))


class _Count(NamedTuple):
    errors: float
    changed_at: float
    seen_at: float


class EccRateCheck:
    """Finds memory whose corrected errors come in floods."""

    def __init__(self) -> None:
        self._counts: dict[str, _Count] = {}
        self._floods: dict[str, tuple[float, Condition]] = {}  # with when it was last seen

    def conditions(self, node: Node, now: float) -> Iterator[Condition]:
        for key, gpu in node.gpus.items():
            count = gpu.gpu.values.get(CORRECTED_ERRORS)
            if count is not None and (rate := self._note(key, count, gpu.gpu.read_at or now)):
                flood = of_card("gpu_fault", "ecc_rate", gpu.card, rate, lingers=False)
                self._floods[key] = now, flood
        for key, (time, condition) in list(self._floods.items()):
            if now - time < node.thresholds.error_memory:
                yield condition
            else:
                del self._floods[key]

    def _note(self, key: str, count: float, now: float) -> e.ErrorRate | None:
        before = self._counts.get(key) or _Count(count, now, now)
        rise = count - before.errors
        self._counts[key] = _Count(count, now if rise else before.changed_at, now)
        if rise < 0:  # the GPU has been reset
            self._floods.pop(key, None)
        if rise < c.ECC_ERRORS:
            return None
        # Frames repeat the count between two reads of it, so the rise may be a whole tier old.
        seconds = min(now - before.changed_at, max(now - before.seen_at, TIER_SECONDS[Tier.HEALTH]))
        return e.ErrorRate(rise, seconds) if 0 < seconds <= rise / c.ECC_RATE else None
