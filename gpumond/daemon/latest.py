"""What is known of the GPUs between polls: which there are, their latest readings and XIDs."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence

from gpumond.model.gpu import Card, Gpu, Link, MigInstance, Values, Xid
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

MIN_STALE_SECONDS = 15.0
WINDOW_SECONDS = 60.0
_RATES = {
    f"{way}_bytes_total": (f"{way}_bytes_per_second", f"nvlink_{way}_bytes_per_second")
    for way in ("transmit", "receive")
}


class Roster:
    """The GPUs seen since the boot, so that one that vanished while no daemon ran is missed."""

    def __init__(self, cards: Iterable[Card] = ()) -> None:
        self.cards = {card.key: card for card in cards}
        self._missing_since: dict[str, float] = {}

    def complete(self, listed: tuple[Gpu, ...], now: float) -> tuple[Gpu, ...]:
        """Takes all the GPUs that the driver lists, and adds the others as lost."""
        named = {gpu.card.key: gpu.card for gpu in listed if gpu.card.uuid}
        self.cards |= named
        # One that fails before it gives its UUID is known by its index alone.
        unnamed = {gpu.card.index for gpu in listed if not gpu.card.uuid}
        self._missing_since = {
            key: self._missing_since.get(key, now)
            for key, card in self.cards.items()
            if key not in named and card.index not in unnamed
        }
        missing = self._missing_since.items()
        return *listed, *(Gpu(self.cards[k], fault="lost", fault_since=t) for k, t in missing)


class XidLog:
    """The XIDs since the boot, by Card.key."""

    def __init__(self, counts: Mapping[str, Mapping[int, int]], last: Mapping[str, int]) -> None:
        self.counts, self.last = counts, last  # replaced and never changed, as snapshots share them
        self.new: dict[str, tuple[Xid, ...]] = {}  # those that no frame has had yet
        self.recent: dict[str, dict[int, RecentXid]] = defaultdict(dict)

    def add(self, key: str, xids: Sequence[Xid]) -> None:
        counts = Counter(self.counts.get(key)) + Counter(xid.code for xid in xids)
        self.counts, self.last = {**self.counts, key: counts}, {**self.last, key: xids[-1].code}
        self.new[key] = *self.new.get(key, ()), *xids
        for code, time in xids:
            known = self.recent[key].get(code)
            self.recent[key][code] = RecentXid(code, known.times + 1 if known else 1, time)


class LatestReadings:
    """One GPU's readings of each tier, put together and dropped when stale."""

    def __init__(self) -> None:
        self._results: dict[Tier, tuple[float, TierResult]] = {}
        self._slow_values: Values = {}
        self._links: tuple[Link, ...] = ()
        self._totals = LinkTotals()
        self._link_totals: Values = {}
        self._window: deque[tuple[float, Values]] = deque()
        self.read_at: float | None = None

    def take(self, result: TierResult, now: float) -> None:
        if result.links:
            self._totals.add(result.links)
        if result.tier == Tier.ACTIVITY and Tier.ACTIVITY in self._results:
            then, before = self._results[Tier.ACTIVITY]
            result = self._with_flops(with_rates(result, before, now - then), since=then)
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


def with_rates(result: TierResult, before: TierResult, seconds: float) -> TierResult:
    if seconds <= 0 or not result.links:
        return result
    earlier = {link.number: link.traffic for link in before.links}
    links, values = [], dict(result.values)
    for link in result.links:
        traffic = dict(link.traffic)
        for counter, (rate, overall) in _RATES.items():
            old, new = earlier.get(link.number, {}).get(counter), traffic.get(counter)
            if old is not None and new is not None and new >= old:  # else it was reset
                traffic[rate] = (new - old) / seconds
                values[overall] = values.get(overall, 0) + traffic[rate]
        links.append(Link(link.number, traffic=traffic))
    return result._replace(values=values, links=tuple(links))


class LinkTotals:
    """A plain sum would dip when one link drops out or restarts, and Prometheus would take the
    dip for a reset and the rest for new traffic. These fall only when every link is reset."""

    def __init__(self) -> None:
        self._last: dict[str, dict[int, float]] = {}  # by counter and link
        self._carried: dict[str, float] = {}  # what single links had counted when they restarted

    def add(self, links: Sequence[Link]) -> None:
        counters: dict[str, dict[int, float]] = {}
        for link in links:
            for name, count in (link.traffic or link.errors).items():
                counters.setdefault(name, {})[link.number] = count
        for name, counts in counters.items():
            last = self._last.setdefault(name, {})
            lost = [last[number] for number, count in counts.items() if count < last.get(number, 0)]
            if lost and len(lost) == sum(last.get(number, 0) > 0 for number in counts):
                last.clear()
                self._carried[name] = 0
            else:
                self._carried[name] = self._carried.get(name, 0) + sum(lost)
            last.update(counts)

    def of(self, links: Sequence[Link]) -> Values:
        """The totals of the counters that these links have now."""
        names = {name for link in links for name in (*link.traffic, *link.errors)}
        return {n: self._carried[n] + sum(self._last[n].values()) for n in self._last if n in names}
