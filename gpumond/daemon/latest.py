"""One GPU's latest readings of each tier, put together and dropped when stale."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence

from gpumond.daemon.link_counters import LinkTotals, with_rates
from gpumond.model.gpu import Gpu, Link, MigInstance, Values, Xid
from gpumond.model.poll import TierResult
from gpumond.model.readings import LIMIT, MEAN_POWER, Tier, most_watts

SHORTEST_LIFE = 15.0
WINDOW_SECONDS = 60.0


class Latest:
    def __init__(self) -> None:
        self._parts: dict[Tier, tuple[float, TierResult]] = {}
        self._slow_values: Values = {}
        self._links: tuple[Link, ...] = ()
        self._totals = LinkTotals()
        self._link_totals: Values = {}
        self._window: deque[tuple[float, Values]] = deque()
        self._new_xids: list[Xid] = []
        self.read_at: float | None = None
        self.xid_counts: Mapping[int, int] = {}
        self.last_xid: int | None = None

    def take(self, part: TierResult, now: float) -> None:
        if part.links:
            self._totals.add(part.links)
        if part.tier == Tier.ACTIVITY and part.links and Tier.ACTIVITY in self._parts:
            then, before = self._parts[Tier.ACTIVITY]
            part = with_rates(part, before, now - then)
        if part.tier == Tier.ENERGY and Tier.ENERGY in self._parts:
            then, before = self._parts[Tier.ENERGY]
            cheap = self._parts.get(Tier.CHEAP)
            limit = cheap[1].values.get(LIMIT) if cheap else None
            part = _with_mean_power(part, before, now - then, limit)
        self._parts[part.tier] = now, part
        if part.tier == Tier.CHEAP:
            self.read_at = now
            self._window.append((now, part.values))
            while self._window[0][0] <= now - WINDOW_SECONDS:
                self._window.popleft()
        else:
            self._merge_slow_tiers()

    def count(self, xids: Sequence[Xid]) -> None:
        self._new_xids += xids
        self.xid_counts = Counter(self.xid_counts) + Counter(xid.code for xid in xids)
        self.last_xid = xids[-1].code

    def take_xids(self) -> tuple[Xid, ...]:
        xids, self._new_xids = tuple(self._new_xids), []
        return xids

    def expire(self, intervals: Mapping[Tier, float], now: float) -> None:
        for tier, (time, _) in list(self._parts.items()):
            if now - time > max(SHORTEST_LIFE, 3 * intervals.get(tier, 0)):
                if tier == Tier.CHEAP:  # the GPU is not answering, so the rest is in doubt too
                    self.clear()
                    return
                del self._parts[tier]
                self._merge_slow_tiers()

    def clear(self) -> None:
        self._parts, self._slow_values, self._links = {}, {}, ()
        self._window.clear()

    def last_minute(self) -> tuple[Values, ...]:
        return tuple([values for _, values in self._window])

    def gpu(self, identity: Gpu) -> Gpu:
        if Tier.CHEAP not in self._parts:
            return identity
        read_at, cheap = self._parts[Tier.CHEAP]
        activity = self._parts.get(Tier.ACTIVITY)
        return Gpu(
            identity.card,
            {**cheap.values, **self._slow_values},
            read_at,
            rejected=tuple([name for _, part in self._parts.values() for name in part.rejected]),
            processes=activity[1].processes if activity else None,
            links=self._links,
            instances=self._instances(),
            link_totals=self._link_totals,
        )

    def _instances(self) -> tuple[MigInstance, ...]:
        _, newest = max(self._parts.values(), key=lambda pair: (pair[0], pair[1].tier))
        if not newest.instances:
            return ()
        values: dict[str, dict[str, float]] = {}
        for _, part in self._parts.values():
            for instance in part.instances:
                values.setdefault(instance.uuid, {}).update(instance.values)
        return tuple(one._replace(values=values[one.uuid]) for one in newest.instances)

    def _merge_slow_tiers(self) -> None:
        parts = {tier: part for tier, (_, part) in self._parts.items() if tier != Tier.CHEAP}
        self._slow_values = {k: v for part in parts.values() for k, v in part.values.items()}
        health, activity = parts.get(Tier.HEALTH), parts.get(Tier.ACTIVITY)
        links = {link.number: link for link in health.links} if health else {}
        for link in activity.links if activity else ():
            links[link.number] = links.get(link.number, link)._replace(traffic=link.traffic)
        self._links = tuple(links.values())
        self._link_totals = self._totals.of(self._links)


def _with_mean_power(
    part: TierResult, before: TierResult, seconds: float, limit: float | None
) -> TierResult:
    new, old = (one.values.get("energy_joules_total") for one in (part, before))
    if new is None or old is None or seconds <= 0:
        return part
    watts = (new - old) / seconds
    if not 0 <= watts <= most_watts(limit):  # the counter was reset, or has jumped
        return part
    return part._replace(values={**part.values, MEAN_POWER: watts})
