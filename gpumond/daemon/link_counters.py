"""Rates and totals from the counters of a GPU's links."""

from collections.abc import Sequence

from gpumond.model.gpu import Link, Values
from gpumond.model.poll import TierResult

_RATES = {
    f"{way}_bytes_total": (f"{way}_bytes_per_second", f"nvlink_{way}_bytes_per_second")
    for way in ("transmit", "receive")
}


def with_rates(result: TierResult, before: TierResult, seconds: float) -> TierResult:
    if seconds <= 0:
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
