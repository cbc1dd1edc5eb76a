"""One GPU's latest readings of each tier, put together and dropped when stale."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence

from gpumond.daemon.link_counters import LinkTotals, with_rates
from gpumond.model.gpu import Gpu, Link, MigInstance, Values, Xid
from gpumond.model.poll import TierResult
from gpumond.model.readings import (
    CLOCK,
    FLOPS,
    LIMIT,
    MAX_CLOCK,
    MEAN_POWER,
    UTILIZATION,
    Tier,
    most_watts,
)
from gpumond.model.snapshot import RecentXid
from gpumond.model.xids import explain

MIN_STALE_SECONDS = 15.0
WINDOW_SECONDS = 60.0


class LatestReadings:
    def __init__(self) -> None:
        self._results: dict[Tier, tuple[float, TierResult]] = {}
        self._slow_values: Values = {}
        self._links: tuple[Link, ...] = ()
        self._totals = LinkTotals()
        self._link_totals: Values = {}
        self._window: deque[tuple[float, Values]] = deque()
        self._new_xids: list[Xid] = []
        self.read_at: float | None = None
        self.xid_counts: Mapping[int, int] = {}
        self.last_xid: int | None = None
        self.application_xids: dict[int, RecentXid] = {}  # the detector keeps the others

    def take(self, result: TierResult, now: float) -> None:
        if result.links:
            self._totals.add(result.links)
        if result.tier == Tier.ACTIVITY and result.links and Tier.ACTIVITY in self._results:
            then, before = self._results[Tier.ACTIVITY]
            result = with_rates(result, before, now - then)
        if result.tier == Tier.ACTIVITY and Tier.ACTIVITY in self._results:
            result = self._with_flops(result, since=self._results[Tier.ACTIVITY][0])
        if result.tier == Tier.ENERGY and Tier.ENERGY in self._results:
            then, before = self._results[Tier.ENERGY]
            cheap = self._results.get(Tier.CHEAP)
            limit = cheap[1].values.get(LIMIT) if cheap else None
            result = _with_mean_power(result, before, now - then, limit)
        self._results[result.tier] = now, result
        if result.tier == Tier.CHEAP:
            self.read_at = now
            self._window.append((now, result.values))
            while self._window[0][0] <= now - WINDOW_SECONDS:
                self._window.popleft()
        else:
            self._merge_slow_tiers()

    def count(self, xids: Sequence[Xid]) -> None:
        self._new_xids += xids
        self.xid_counts = Counter(self.xid_counts) + Counter(xid.code for xid in xids)
        self.last_xid = xids[-1].code
        for code, time in xids:
            if not explain(code).is_fault:
                known = self.application_xids.get(code)
                self.application_xids[code] = RecentXid(code, known.times + 1 if known else 1, time)

    def expire_xids(self, before: float) -> None:
        self.application_xids = {c: x for c, x in self.application_xids.items() if x.last > before}

    def take_xids(self) -> tuple[Xid, ...]:
        xids, self._new_xids = tuple(self._new_xids), []
        return xids

    def expire(self, intervals: Mapping[Tier, float], now: float) -> None:
        for tier, (time, _) in list(self._results.items()):
            if now - time > max(MIN_STALE_SECONDS, 3 * intervals.get(tier, 0)):
                if tier == Tier.CHEAP:  # the GPU is not answering, so the rest is in doubt too
                    self.clear()
                    return
                del self._results[tier]
                self._merge_slow_tiers()

    def clear(self) -> None:
        self._results, self._slow_values, self._links = {}, {}, ()
        self._window.clear()

    def last_minute(self) -> tuple[Values, ...]:
        return tuple([values for _, values in self._window])

    def gpu(self, identity: Gpu) -> Gpu:
        if Tier.CHEAP not in self._results:
            return identity
        read_at, cheap = self._results[Tier.CHEAP]
        activity = self._results.get(Tier.ACTIVITY)
        return Gpu(
            identity.card,
            {**cheap.values, **self._slow_values},
            read_at,
            rejected=tuple([name for _, one in self._results.values() for name in one.rejected]),
            processes=activity[1].processes if activity else None,
            links=self._links,
            instances=self._instances(),
            link_totals=self._link_totals,
        )

    def _with_flops(self, result: TierResult, since: float) -> TierResult:
        """Tensor activity is a share of cycles, so it counts for less at a lower clock."""
        tensor, highest = result.values.get("tensor_activity_ratio"), result.values.get(MAX_CLOCK)
        read = [values for time, values in self._window if time > since and CLOCK in values]
        clocks = [values[CLOCK] for values in [v for v in read if v.get(UTILIZATION)] or read]
        if tensor is None or not highest or not clocks:
            return result
        flops = round(tensor * min(1, sum(clocks) / len(clocks) / highest), 4)
        return result._replace(values={**result.values, FLOPS: flops})

    def _instances(self) -> tuple[MigInstance, ...]:
        _, newest = max(self._results.values(), key=lambda pair: (pair[0], pair[1].tier))
        if not newest.instances:
            return ()
        values: dict[str, dict[str, float]] = {}
        for _, result in self._results.values():
            for instance in result.instances:
                values.setdefault(instance.uuid, {}).update(instance.values)
        return tuple(one._replace(values=values[one.uuid]) for one in newest.instances)

    def _merge_slow_tiers(self) -> None:
        results = {tier: one for tier, (_, one) in self._results.items() if tier != Tier.CHEAP}
        self._slow_values = {k: v for result in results.values() for k, v in result.values.items()}
        health, activity = results.get(Tier.HEALTH), results.get(Tier.ACTIVITY)
        links = {link.number: link for link in health.links} if health else {}
        for link in activity.links if activity else ():
            links[link.number] = links.get(link.number, link)._replace(traffic=link.traffic)
        self._links = tuple(links.values())
        self._link_totals = self._totals.of(self._links)


def _with_mean_power(
    result: TierResult, before: TierResult, seconds: float, limit: float | None
) -> TierResult:
    new, old = (one.values.get("energy_joules_total") for one in (result, before))
    if new is None or old is None or seconds <= 0:
        return result
    watts = (new - old) / seconds
    if not 0 <= watts <= most_watts(limit):  # the counter was reset, or has jumped
        return result
    return result._replace(values={**result.values, MEAN_POWER: watts})
