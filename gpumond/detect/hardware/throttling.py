"""`throttled`: a GPU that has work, and is held below the speed that it should have.

The hardware's own protection counts on an idle GPU too, since no load explains it there. So does
a power limit that is not what it should be, since the next job will meet it.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence

from gpumond.detect import constants as c
from gpumond.detect.conditions import Condition, of_card
from gpumond.detect.gpu_state import GpuState
from gpumond.detect.history import Window
from gpumond.detect.node import Node
from gpumond.detect.waiting.baseline import family_limit
from gpumond.model.evidence import PowerLimit, Slowdown
from gpumond.model.readings import CLOCK, LIMIT, ClockReason

_THERMAL = int(ClockReason.SOFTWARE_THERMAL | ClockReason.HARDWARE_THERMAL)
_BRAKE = int(ClockReason.POWER_BRAKE)
_SLOWDOWN = int(ClockReason.HARDWARE_SLOWDOWN)
_HARDWARE = _BRAKE | _SLOWDOWN | int(ClockReason.HARDWARE_THERMAL)
_NEVER_NORMAL = _HARDWARE & ~_SLOWDOWN  # that bit alone is also set while clocks change
_CAP = int(ClockReason.POWER_CAP)


class ThrottlingCheck:
    def __init__(self) -> None:
        self._limits: dict[Hashable, float] = {}  # the highest seen, by `_model`

    def conditions(self, node: Node, now: float) -> Iterator[Condition]:
        for gpu in node.gpus.values():
            if gpu.limit and gpu.limit > self._highest_limit(gpu):
                self._limits[_model(gpu)] = gpu.limit
        wrong = dict(_wrong_limits(node))
        for group in node.groups.values():
            slow = dict(_slow_clocks(group.gpus))
            for gpu in group.gpus:
                if gpu.mode in ("active", "moving", "unclear") or _reasons(gpu) & _HARDWARE:
                    peers = slow.get(gpu, 0)
                    if cause := self._cause(gpu, bool(peers) or gpu.has_slowed):
                        found = self._condition(gpu, cause, peers, group.job_id)
                        if cause == "lowered_cap" and gpu in wrong:
                            del wrong[gpu]  # one finding says it all
                            found = found._replace(severity="warning", must_last=0)
                        elif cause == "lowered_cap" and node.expect and node.expect.power_limit:
                            found = found._replace(severity="info")
                        yield found
        for gpu, limit in wrong.items():
            yield of_card("throttled", "power_limit", gpu.card, limit)

    def _highest_limit(self, gpu: GpuState) -> float:
        return self._limits.get(_model(gpu), 0)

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
        clock = gpu.recent.clock if peers and gpu.recent else values.get(CLOCK)
        evidence = Slowdown(
            clock, peers or None, values.get("temperature_celsius"),
            gpu.watts or None, gpu.limit, self._full_limit(gpu),
            gpu.baseline.top_clock if gpu.has_slowed else None,
        )  # fmt: skip
        # A limit that every such card here has always had is the site's policy.
        as_others = not peers and (gpu.limit or 0) >= c.LOWERED_LIMIT * self._highest_limit(gpu)
        must_last = 0 if _reasons(gpu) & _NEVER_NORMAL else c.THROTTLED_SECONDS
        return Condition(
            "throttled", card.key, "info" if cause == "lowered_cap" and as_others else "warning",
            cause, (card,), evidence, job_id, None, must_last, gpu.gpu.read_at,
        )  # fmt: skip


def _wrong_limits(node: Node) -> Iterator[tuple[GpuState, PowerLimit]]:
    """The limits that differ from the site's, or failing that, are well below a like card's."""
    if not node.expect:
        return
    declared = node.expect.power_limit
    limits = {gpu: watts for gpu in node.gpus.values() if (watts := gpu.gpu.values.get(LIMIT))}
    highest = max(limits.values(), default=0)
    for gpu, watts in limits.items():
        if declared:
            if abs(watts - declared) > c.LIMIT_TOLERANCE:
                yield gpu, PowerLimit(watts, declared, True)
        elif watts < c.LOWERED_LIMIT * highest:
            usual = max(limit for peer, limit in limits.items() if _make(peer) == _make(gpu))
            if watts < c.LOWERED_LIMIT * usual:
                yield gpu, PowerLimit(watts, usual, False)


def _make(gpu: GpuState) -> Hashable:
    """Vendors sell one model with different default limits."""
    return _model(gpu), gpu.gpu.values.get("power_default_limit_watts")


def _reasons(gpu: GpuState) -> int:
    return int(gpu.gpu.values.get("clock_reasons", 0))


def _model(gpu: GpuState) -> Hashable:
    """Equal for cards that should have the same power limit."""
    return gpu.card.model or gpu.gpu.values.get("power_default_limit_watts") or gpu.card.key


def _slow_clocks(gpus: Sequence[GpuState]) -> Iterator[tuple[GpuState, float]]:
    """The GPUs whose clock is too low, each with that of its peers.

    A GPU with little to do lowers its own clock, so only busy ones are compared.
    """
    busy = {g: g.recent for g in gpus if g.recent and g.recent.busy >= c.BUSY and g.recent.clock}
    fastest = max([window.clock or 0 for window in busy.values()], default=0)
    for gpu, window in busy.items():
        # The mean shows that it lasts, and the latest reading that it is not over.
        clock = max(window.clock or 0, gpu.gpu.values.get(CLOCK, 0))
        if clock >= c.LOWER_CLOCK * fastest:
            continue
        if peers := {g: w for g, w in busy.items() if g is not gpu and g.make == gpu.make}:
            usual = _median([peer.clock or 0 for peer in peers.values()])
            at_limit = _is_at_limit(gpu, window, peers)
            if clock < (c.SLOW_CLOCK if at_limit else c.LOWER_CLOCK) * usual:
                yield gpu, usual


def _is_at_limit(gpu: GpuState, window: Window, peers: Mapping[GpuState, Window]) -> bool:
    """Whether its power limit may be what holds its clock down, as it does in any heavy work."""
    if _reasons(gpu) & _CAP:
        return True
    near = window.watts >= c.AT_LIMIT * window.busy * (gpu.limit or family_limit(gpu.card.model))
    if gpu.limit or not near:
        return near
    # A card at its limit draws more than faster peers that do the same work. Beside another
    # program, which holds another amount of memory, it draws at least about as much.
    ours, theirs = gpu.memory_used or 0, _median([peer.memory_used or 0 for peer in peers])
    margin = 1 if abs(ours - theirs) <= c.SAME_FOOTPRINT * theirs else c.AT_LIMIT
    return window.watts > margin * _median([peer.watts for peer in peers.values()])


def _median(values: list[float]) -> float:
    from statistics import median  # 0.4 MiB, and seldom needed

    return median(values)
