"""`gpu_fault` for memory whose corrected errors come in floods."""

from collections.abc import Iterator
from typing import NamedTuple

from gpumond.detect import constants as c
from gpumond.detect.conditions import Condition
from gpumond.detect.node import Node
from gpumond.model.evidence import ErrorRate
from gpumond.model.readings import CORRECTED_ERRORS, TIER_SECONDS, Tier


class _Count(NamedTuple):
    errors: float
    changed_at: float
    seen_at: float


class EccRateCheck:
    def __init__(self, error_memory: float) -> None:
        self.error_memory = error_memory
        self._counts: dict[str, _Count] = {}
        self._floods: dict[str, tuple[float, Condition]] = {}  # with when it was last seen

    def conditions(self, node: Node, now: float) -> Iterator[Condition]:
        for key, gpu in node.gpus.items():
            if CORRECTED_ERRORS in gpu.gpu.values:
                count = gpu.gpu.values[CORRECTED_ERRORS]
                if rate := self._note(key, count, gpu.gpu.read_at or now):
                    self._floods[key] = now, Condition(
                        "gpu_fault", (key, "ecc_rate"), "warning", "ecc_rate", (gpu.card,), rate,
                        lingers=False,
                    )  # fmt: skip
        for key, (time, condition) in list(self._floods.items()):
            if now - time < self.error_memory:
                yield condition
            else:
                del self._floods[key]

    def _note(self, key: str, count: float, now: float) -> ErrorRate | None:
        before = self._counts.get(key) or _Count(count, now, now)
        rise = count - before.errors
        self._counts[key] = _Count(count, now if rise else before.changed_at, now)
        if rise < 0:  # the GPU has been reset
            self._floods.pop(key, None)
        if rise < c.ECC_ERRORS:
            return None
        # Frames repeat the count between two reads of it, so the rise may be a whole tier old.
        seconds = min(now - before.changed_at, max(now - before.seen_at, TIER_SECONDS[Tier.HEALTH]))
        return ErrorRate(rise, seconds) if 0 < seconds <= rise / c.ECC_RATE else None
