"""The daemon's clock, and when each tier of each GPU is read next."""

import math
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from gpumond.model.gpu import Gpu
from gpumond.model.job import Allocation
from gpumond.model.poll import SLOW_SECONDS, Due, TierResult
from gpumond.model.readings import Tier

DISCOVERY_SECONDS = 2.0
NVML_SHARE = 0.018  # of wall time spent in NVML; just under the documented 2%
LONGEST_STRETCH = 300.0  # so that a driver that has sped up again is noticed


class Clock:
    """Unix seconds that never step, whatever is done to the wall clock."""

    def __init__(self) -> None:
        self.epoch = time.time() - time.monotonic()
        self.skew = 0.0  # simulations move this, to fast-forward

    def __call__(self) -> float:
        return time.monotonic() + self.epoch + self.skew

    def offset(self) -> float:
        """How far the wall clock has stepped since the start, in whole seconds."""
        return round(time.time() - time.monotonic() - self.epoch)


def tick_seconds(interval: float) -> float:
    """The longest tick that divides the interval and still discovers jobs in time."""
    return interval / math.ceil(interval / DISCOVERY_SECONDS)


class Pacer:
    def __init__(
        self, interval: float, idle_interval: float, tier_seconds: Mapping[Tier, float]
    ) -> None:
        self._tier_seconds = tier_seconds
        self._read_at: dict[str, dict[Tier, float]] = {}
        self._costs: dict[tuple[str, Tier], deque[float]] = {}
        self._free: dict[str, bool] = {}
        self._holders: dict[str, list[tuple[str, str]]] = {}
        self.intervals: dict[str, dict[Tier, float]] = {}  # of the GPUs that may be read
        self.set_pace(interval, idle_interval)

    def set_pace(self, interval: float, idle_interval: float) -> None:
        self._busy_interval, self._idle_interval = interval, max(interval, idle_interval)
        self._slack = tick_seconds(interval) / 2
        self._plan()

    def follow(self, gpus: Sequence[Gpu], allocation: Allocation) -> None:
        scope = allocation.scope
        readable = {g.card.key: g for g in gpus if scope is None or g.card.key in scope}
        jobs = allocation.holders_by_gpu()
        holders = {key: [(job.id, job.run) for job in jobs.get(key, ())] for key in readable}
        for key in readable:
            read_at = self._read_at.get(key, {})
            changed = holders[key] != self._holders.get(key, holders[key])
            if changed and key not in self._stretched and Tier.ACTIVITY in read_at:
                read_at[Tier.ACTIVITY] = -math.inf  # its processes have changed too
        self._holders = holders
        free = {
            key: scope is None and key not in jobs and allocation.is_free(gpu)
            for key, gpu in readable.items()
        }
        if free != self._free:
            self._free = free
            self._plan()

    def due(self, now: float) -> Due:
        horizon = now + self._slack
        return {
            key: [
                tier
                for tier, interval in intervals.items()
                if horizon - self._read_at.get(key, {}).get(tier, -math.inf) >= interval
            ]
            for key, intervals in self.intervals.items()
        }

    def note(self, results: Iterable[TierResult], now: float) -> None:
        replan = False
        for result in results:
            times = self._read_at.setdefault(result.key, {})
            first = result.tier not in times
            times[result.tier] = now
            if first and result.tier == Tier.ACTIVITY and result.key in self.intervals:
                # GPM and rates take a second sample, which comes with the next poll.
                intervals = self.intervals[result.key]
                times[result.tier] -= intervals[result.tier] - max(1, intervals[Tier.CHEAP])
            settled = self._note_cost(result)
            replan = replan or result.tier != Tier.CHEAP or bool(self._stretched) or not settled
        if replan:
            self._plan()

    def forget(self, key: str) -> None:
        """Everything is due again once the GPU answers."""
        self._read_at.pop(key, None)

    def _note_cost(self, result: TierResult) -> bool:
        """Says whether this is one more of several quick reads."""
        last = self._costs.get((result.key, Tier.CHEAP), [0.0])[-1]
        if result.tier == Tier.CHEAP and result.seconds < SLOW_SECONDS <= last:  # it has recovered
            for tier in Tier:
                self._costs.pop((result.key, tier), None)
        costs = self._costs.setdefault((result.key, result.tier), deque(maxlen=5))
        costs.append(result.seconds)
        return len(costs) == 5 and result.seconds < SLOW_SECONDS

    def _plan(self) -> None:
        wanted = {
            key: {
                tier: max(seconds, self._idle_interval if free else self._busy_interval)
                for tier, seconds in self._tier_seconds.items()
                if seconds < math.inf
            }
            for key, free in self._free.items()
        }
        loads = {key: self._loads(key, intervals) for key, intervals in wanted.items()}
        # Each GPU has an equal share of the budget, and what it leaves goes to the slower ones.
        budget, factors = NVML_SHARE, {}
        for done, key in enumerate(sorted(loads, key=lambda key: sum(loads[key]))):
            share = budget / (len(loads) - done)
            factors[key] = _stretches(*loads[key], share)
            budget -= min(share, sum(loads[key]))
        self._stretched = {key for key, pair in factors.items() if max(pair) > 1}
        self.intervals = {key: _stretch(tiers, *factors[key]) for key, tiers in wanted.items()}

    def _loads(self, key: str, intervals: Mapping[Tier, float]) -> tuple[float, float]:
        """The shares of wall time that the cheap tier and the others would take."""
        loads = {}
        for tier, interval in intervals.items():
            # The median, so that one stall or a cold first read stretches nothing for long.
            costs = sorted(self._costs.get((key, tier), [0]))
            loads[tier] = costs[(len(costs) - 1) // 2] / interval
        return loads.pop(Tier.CHEAP), sum(loads.values())


def _stretches(cheap_load: float, slow_load: float, budget: float) -> tuple[float, float]:
    """Factors to lengthen intervals by. Slow tiers shrink first, to a quarter of the budget."""
    slow_share = max(budget - cheap_load, budget / 4)
    cheap_share = budget - min(slow_load, slow_share)
    return max(1, cheap_load / cheap_share), max(1, slow_load / slow_share)


def _stretch(intervals: Mapping[Tier, float], cheap: float, slow: float) -> dict[Tier, float]:
    def stretched(interval: float, factor: float) -> float:
        return max(interval, min(interval * factor, LONGEST_STRETCH))

    own = stretched(intervals[Tier.CHEAP], cheap)
    return {
        tier: own if tier == Tier.CHEAP else max(own, stretched(interval, slow))
        for tier, interval in intervals.items()
    }
