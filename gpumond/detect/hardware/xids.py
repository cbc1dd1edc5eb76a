"""The `gpu_fault` findings that XIDs raise, and what ends them."""

from collections.abc import Iterator
from typing import NamedTuple

from gpumond.detect.conditions import Condition
from gpumond.detect.node import Node
from gpumond.model.evidence import XidCount
from gpumond.model.gpu import Card, Gpu, Values
from gpumond.model.xids import explain

_CAUSES = {64: "remap_failed", 94: "ecc", 95: "uncontained_ecc", 140: "uncontained_ecc"}
# Not the volatile ECC counts, which `nvidia-smi -p 0` zeroes without a reset.
ENERGY, REMAP, ACTION = "energy_joules_total", "row_remap_pending", "recovery_action"
_RESET_ACTIONS = 1, 2, 4, 6, 7  # 3 and 5 can end without a reset


class SeenXid(NamedTuple):
    card: Card
    code: int
    times: int
    first: float
    last: float
    job_id: str | None = None
    marks: Values = {}  # the latest of the readings that would show a reset
    interrupted: bool = True  # the GPU has gone unread since; NVML, while open, blocks a reset


class XidMemory:
    """An XID that calls for a reset stands until there was one, and any other for `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.seen: dict[tuple[str, int], SeenXid] = {}  # by Card.key and code

    def note(self, gpu: Gpu, job_id: str | None, now: float) -> bool:
        """Returns whether any of the GPU's XIDs is a finding."""
        faults = [xid for xid in gpu.xids if explain(xid.code).is_fault]
        for code, time in faults:
            known = self.seen.get((gpu.card.key, code))
            times, first = (known.times + 1, known.first) if known else (1, time)
            hit = job_id or (known.job_id if known else None)  # it may repeat after its job
            seen = SeenXid(gpu.card, code, times, first, now, hit, interrupted=False)
            self.seen[gpu.card.key, code] = seen
        return bool(faults)

    def forget(self, key: str) -> None:
        self.seen = {name: seen for name, seen in self.seen.items() if name[0] != key}

    def conditions(self, node: Node, now: float) -> Iterator[Condition]:
        for key, seen in list(self.seen.items()):
            state = node.gpus.get(seen.card.key)
            if explain(seen.code).needs_reset:
                standing = _unless_reset(seen, state.gpu if state else Gpu(seen.card))
            else:
                recent = now - seen.last < self.seconds
                standing = seen if recent and explain(seen.code).is_fault else None
            if standing:
                self.seen[key] = standing._replace(card=state.card) if state else standing
                yield _condition(self.seen[key])
            else:
                del self.seen[key]


def _unless_reset(seen: SeenXid, gpu: Gpu) -> SeenXid | None:
    if gpu.read_at is None:
        return seen._replace(interrupted=True)
    old, new = seen.marks, {n: gpu.values[n] for n in (ENERGY, REMAP, ACTION) if n in gpu.values}
    if seen.interrupted and new.get(ACTION) not in _RESET_ACTIONS:
        if (
            (ENERGY in new and new[ENERGY] < old.get(ENERGY, 0))
            or (old.get(REMAP) and new.get(REMAP) == 0)
            or (old.get(ACTION) in _RESET_ACTIONS and new.get(ACTION) == 0)
        ):
            return None
        if not new.keys() >= old.keys():  # the slower readings are yet to come
            return seen
    return seen._replace(marks={**old, **new}, interrupted=False)


def _condition(seen: SeenXid) -> Condition:
    xid = explain(seen.code)
    cause = "xid_reset" if xid.needs_reset else "xid_unknown" if xid.origin == "unknown" else "xid"
    return Condition(
        "gpu_fault",
        (seen.card.key, seen.code, seen.job_id),  # so that the next job it hits is named too
        "critical" if xid.needs_reset else "warning",
        _CAUSES.get(seen.code, cause),
        (seen.card,),
        XidCount(seen.code, seen.times),
        seen.job_id,
        start=seen.first,
        lingers=False,
    )
