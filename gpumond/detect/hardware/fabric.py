"""An NVSwitch fabric that a GPU has not joined, or that calls itself unhealthy."""

from collections.abc import Iterator

from gpumond.detect.conditions import Condition
from gpumond.detect.node import Node
from gpumond.model.evidence import FabricDown, FabricFlaw, FabricHealth
from gpumond.model.finding import Severity
from gpumond.model.gpu import Card, Values

_COMPLETED = 3
# The fields of the health mask: shift, width in bits, and the values that are bad.
_FIELDS: dict[FabricFlaw, tuple[int, int, range]] = {
    "degraded_bandwidth": (0, 2, range(1, 2)),
    "route_recovery": (2, 2, range(1, 2)),
    "route_unhealthy": (4, 2, range(1, 2)),
    "access_timeout": (6, 2, range(1, 2)),
    "misconfigured": (8, 4, range(2, 16)),
    "no_partition": (12, 2, range(2, 3)),
    "manager_disconnected": (14, 2, range(2, 3)),
}
_CRITICAL = {"route_unhealthy", "misconfigured"}


def fabric_faults(node: Node, now: float) -> Iterator[Condition]:
    """GPUs that say the same make one finding."""
    found: dict[FabricDown | FabricHealth, list[Card]] = {}
    for gpu in node.gpus.values():
        if gpu.gpu.values.get("fabric_state") and (evidence := _fault(gpu.gpu.values)):
            found.setdefault(evidence, []).append(gpu.card)
    for evidence, cards in found.items():
        if isinstance(evidence, FabricDown):
            yield Condition(
                "gpu_fault", ("fabric_down", evidence.status), "critical", "fabric_down",
                tuple(cards), evidence, lingers=False, may_be_training=evidence.status is None,
            )  # fmt: skip
        else:
            severity: Severity = "critical" if _CRITICAL.intersection(evidence.flaws) else "warning"
            yield Condition(
                "nvlink_degraded", evidence, severity, "fabric_unhealthy", tuple(cards), evidence
            )


def _fault(values: Values) -> FabricDown | FabricHealth | None:
    """The status and the mask mean nothing until the state is `completed`."""
    if values["fabric_state"] < _COMPLETED:
        return FabricDown(None)
    if status := values.get("fabric_status"):
        return FabricDown(int(status))
    mask = int(values.get("fabric_health_mask", 0))
    flaws = [flaw for flaw, (at, bits, bad) in _FIELDS.items() if (mask >> at) % 2**bits in bad]
    return FabricHealth(tuple(flaws)) if flaws else None
