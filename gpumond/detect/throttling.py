"""`throttled`: a GPU that has work, and is held below the speed that it should have.

The hardware's own protection counts on an idle GPU too, since no load explains it there.
"""

from collections.abc import Iterator, Sequence

from gpumond.detect import constants as c
from gpumond.detect.conditions import Condition
from gpumond.detect.gpu_state import GpuState
from gpumond.detect.node import Node
from gpumond.model.evidence import Slowdown
from gpumond.model.readings import CLOCK, ClockReason

_THERMAL = int(ClockReason.SOFTWARE_THERMAL | ClockReason.HARDWARE_THERMAL)
_BRAKE = int(ClockReason.POWER_BRAKE)
_SLOWDOWN = int(ClockReason.HARDWARE_SLOWDOWN)
_HARDWARE = _BRAKE | _SLOWDOWN | int(ClockReason.HARDWARE_THERMAL)
_NEVER_NORMAL = _HARDWARE & ~_SLOWDOWN  # that bit alone is also set while clocks change
_CAP = int(ClockReason.POWER_CAP)


class ThrottlingCheck:
    def __init__(self) -> None:
        self._limits: dict[str, float] = {}  # the highest seen, by model

    def conditions(self, node: Node, now: float) -> Iterator[Condition]:
        for gpu in node.gpus.values():
            if gpu.limit and gpu.limit > self._highest_limit(gpu):
                self._limits[gpu.card.model or gpu.card.key] = gpu.limit
        for group in node.groups.values():
            for gpu in group.gpus:
                if gpu.mode in ("active", "moving", "unclear") or _reasons(gpu) & _HARDWARE:
                    clock = gpu.gpu.values.get(CLOCK, 0)
                    peers = _peer_clock(gpu, group.gpus) if clock and group.slowed else 0
                    peers = peers if clock < c.SLOW_CLOCK * peers else 0
                    if cause := self._cause(gpu, bool(peers)):
                        yield self._condition(gpu, cause, peers, group.job_id)

    def _highest_limit(self, gpu: GpuState) -> float:
        return self._limits.get(gpu.card.model or gpu.card.key, 0)

    def _full_limit(self, gpu: GpuState) -> float:
        return max(self._highest_limit(gpu), gpu.gpu.values.get("power_default_limit_watts", 0))

    def _cause(self, gpu: GpuState, slow: bool) -> str | None:
        values, limit = gpu.gpu.values, gpu.limit
        reasons = _reasons(gpu)
        if reasons & _BRAKE:
            return "power_brake"
        if reasons & (_THERMAL | _SLOWDOWN):
            return "thermal" if reasons & _THERMAL else "hardware_slowdown"
        capped = limit and (reasons & _CAP or gpu.watts >= c.AT_LIMIT * limit)
        if limit and capped and limit < c.LOWERED_LIMIT * self._full_limit(gpu):
            return "lowered_cap"
        if not slow:
            return None
        hot = values.get("temperature_celsius", 0) >= c.HOT_CELSIUS
        return "thermal" if hot and "clock_reasons" not in values else "low_clock"

    def _condition(self, gpu: GpuState, cause: str, peers: float, job_id: str | None) -> Condition:
        values, card = gpu.gpu.values, gpu.card
        evidence = Slowdown(
            values.get(CLOCK), peers or None, values.get("temperature_celsius"),
            gpu.watts or None, gpu.limit, self._full_limit(gpu),
        )  # fmt: skip
        # A limit that every such card here has always had is the site's policy.
        as_others = not peers and (gpu.limit or 0) >= c.LOWERED_LIMIT * self._highest_limit(gpu)
        must_last = 0 if _reasons(gpu) & _NEVER_NORMAL else c.THROTTLED_SECONDS
        return Condition(
            "throttled", card.key, "info" if cause == "lowered_cap" and as_others else "warning",
            cause, (card,), evidence, job_id, None, must_last, gpu.gpu.read_at,
        )  # fmt: skip


def _reasons(gpu: GpuState) -> int:
    return int(gpu.gpu.values.get("clock_reasons", 0))


def _peer_clock(gpu: GpuState, gpus: Sequence[GpuState]) -> float:
    """A GPU with little to do lowers its own clock, so only busy ones are compared."""
    from statistics import median  # 0.4 MiB, and seldom needed

    busy = {g: g.recent.clock for g in gpus if g.recent and g.recent.busy >= c.BUSY}
    clocks = [hz for g, hz in busy.items() if hz and g is not gpu and g.make == gpu.make]
    return median(clocks) if clocks and gpu in busy else 0
