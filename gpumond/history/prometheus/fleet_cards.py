"""Follows each card's counters of energy and errors, and counts what they gain inside the window.

increase() would miss most faults: an XID's series is born at 1, and ends with the next reboot.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from gpumond.history.prometheus.client import Sample
from gpumond.history.prometheus.fleet_nodes import Node, Nodes, Place
from gpumond.history.prometheus.fleet_queries import (
    COARSE_SECONDS,
    ENERGY,
    ERRORS,
    FINE_SECONDS,
    LOOKBACK_SECONDS,
    REMAPS,
    XIDS,
    Found,
    Queries,
)
from gpumond.history.prometheus.promql import Labels, number
from gpumond.model.grouping import grouped
from gpumond.model.xids import explain

# A smaller fall is no reset. Two targets of one node may store their scrapes out of order.
_RESET_BELOW = 0.99
_MOST_WATTS = 2000  # more than any card draws


class CounterKey(NamedTuple):
    name: str
    uuid: str
    node: Node | None  # none for remapped rows, whose count travels with the card
    xid: str

    @property
    def card(self) -> tuple[Node | None, str]:
        return self.node, self.uuid


@dataclass
class Gain:
    last: float
    gained: float = 0
    time: float = 0  # of the latest gain


class Cards:
    def __init__(self, queries: Queries, nodes: Nodes, before: Found) -> None:
        """`before` is the slice that ends where the window begins."""
        self._queries, self._nodes = queries, nodes
        # By UUID, kind, cause and XID: when each fault began, and where.
        self.findings: dict[tuple[str, str, str, str], tuple[float, Place]] = {}
        self.slots: dict[Node, set[str]] = defaultdict(set)  # GPU indexes
        self.scrapes: dict[Node, float] = defaultdict(float)
        self.readings: dict[Node, float] = defaultdict(float)  # a card that was up in a scrape
        self.metered: set[tuple[Node, str]] = set()  # the slots that gave their energy
        self.unwatched: set[str] = set()  # the cards whose XIDs may have been missed
        self.places: dict[str, Place] = {}
        self._seen = {self._card(labels) for labels, _ in before["cards"]}
        # By UUID, the XIDs that a node raised a finding for. A site can make any XID a fault.
        self._raised_xids: set[tuple[str, str]] = set()
        self.counters = {
            key: Gain(value)
            for name in (ENERGY, *ERRORS)
            for key, value in self._by_key(max, name, before[name]).items()
        }
        # The cards whose counters of errors are followed at 0 too.
        self._faulty = {key.uuid for key in self.counters if key.name != ENERGY}

    def take(self, found: Found, start: float, end: float) -> None:
        self.add_slots(found["cards"])
        self.metered |= {(self._nodes.of(labels), labels["gpu"]) for labels, _ in found[ENERGY]}
        self.unwatched |= {labels["uuid"] for labels, _ in found["unwatched"]}
        for labels, scrapes in found["nodes"]:
            self.scrapes[self._nodes.of(labels)] += scrapes
        for labels, readings in found["cards"]:
            self.readings[self._nodes.of(labels)] += readings
        for labels, began in found["faults"]:
            uuid, xid, place = labels["uuid"], labels["xid"], self._nodes.place(labels)
            self.findings[uuid, labels["kind"], labels["cause"], xid] = began, place
            self._raised_xids.add((uuid, xid))
            self._faulty.add(uuid)
        self._take_energy(found, start, end)
        self._take_errors(found, start, end)

    def add_slots(self, cards: list[Sample]) -> None:
        for labels, _ in cards:
            self.slots[self._nodes.of(labels)].add(labels["gpu"])
            self.places[labels["uuid"]] = self._nodes.place(labels)

    def _take_energy(self, found: Found, start: float, end: float) -> None:
        def goes_on(key: CounterKey, value: float, seconds: float) -> bool:
            """Whether it has not fallen, and is higher than it could be this long after a reset."""
            before = self.counters[key].last if key in self.counters else 0
            return value >= max(before, _MOST_WATTS * seconds)

        # Each query is only for the cards that the one before leaves in doubt.
        latest = self._by_key(max, ENERGY, found[ENERGY])
        unsure = {key.uuid for key, last in latest.items() if not goes_on(key, last, end - start)}
        unsure |= {key.uuid for key in latest.keys() - self.counters.keys()}
        least = self._lowest("min_over_time", ENERGY, unsure, start, end)
        reset = {key.uuid for key, low in least.items() if not goes_on(key, low, LOOKBACK_SECONDS)}
        for key, last in latest.items():
            if key.uuid not in reset:
                self._count(key, start, least.get(key, last))
                self._count(key, end, last)
        self._look_closely(ENERGY, reset, start, end)

    def _take_errors(self, found: Found, start: float, end: float) -> None:
        scrapes = {self._card(of): n for of, n in found["cards"]}
        self._faulty |= {key.uuid for n in ERRORS for key in self._by_key(max, n, found[n])}
        for name in ERRORS:
            at_zero = self._faulty - {labels["uuid"] for labels, _ in found[name]}
            rest = self._queries.of_cards("max_over_time", name, at_zero, start, end)
            highest = self._by_key(max, name, [*found[name], *rest])
            raised = {key for key, value in highest.items() if value}
            self._recall(name, raised - self.counters.keys(), start)
            uuids = {key.uuid for key in raised}
            least = self._lowest("min_over_time", name, uuids, start, end)
            changed = {
                key
                for key in raised
                if key not in self.counters
                or not self.counters[key].last == least.get(key) == highest[key]
            }
            zero = highest.keys() - raised
            if name == XIDS:  # where the series is missing from a scrape of its card, it is 0
                counts = self._lowest("count_over_time", name, uuids, start, end)
                changed |= {key for key in raised if counts.get(key) != scrapes.get(key.card)}
                zero |= {k for k in self.counters.keys() - raised if k.xid and k.card in scrapes}
            self._look_closely(name, {key.uuid for key in changed}, start, end)
            for key in zero:
                self._count(key, end, 0)
        self._seen |= scrapes.keys()

    def _recall(self, name: str, new: set[CounterKey], time: float) -> None:
        """What these counters last read. A card that showed no series of a fault's XID had none."""
        new = {key for key in new if not (_is_fault(key.xid) and key.card in self._seen)}
        earlier = self._queries.earlier(f"gpumond_gpu_{name}", "uuid", {k.uuid for k in new}, time)
        for key, value in self._by_key(max, name, earlier).items():
            if key in new:
                self.counters[key] = Gain(value)

    def _look_closely(self, name: str, uuids: set[str], start: float, end: float) -> None:
        # Energy needs fewer points, and a whole fleet may reboot at once.
        step = COARSE_SECONDS if name == ENERGY else FINE_SECONDS
        values: dict[CounterKey, dict[float, float]] = defaultdict(dict)
        for labels, points in self._queries.scrapes(name, uuids, start, end, step):
            if key := self._key(name, labels):
                values[key] |= {t: max(n, values[key].get(t, 0)) for t, n in points}
        if name == XIDS:  # a scrape of the card that lacks the series shows a reboot
            of_card = grouped((key.card, key) for key in values)
            for labels, points in self._queries.scrapes("info", uuids, start, end, step):
                for key in of_card[self._card(labels)]:
                    values[key] = {time: 0.0 for time, _ in points} | values[key]
        for key, own in values.items():
            for time in sorted(own):
                self._count(key, time, own[time])

    def _count(self, key: CounterKey, time: float, value: float) -> None:
        # Errors from before a card's first scrape count. Its energy and remapped rows do not.
        own = self.counters.setdefault(key, Gain(value if key.name in (ENERGY, *REMAPS) else 0))
        if key.node and value < _RESET_BELOW * own.last:
            own.last = 0
        if value > own.last:
            own.gained, own.last, own.time = own.gained + value - own.last, value, time

    def _lowest(
        self, function: str, name: str, uuids: set[str], start: float, end: float
    ) -> dict[CounterKey, float]:
        return self._by_key(min, name, self._queries.of_cards(function, name, uuids, start, end))

    def _by_key(
        self, pick: Callable[[list[float]], float], name: str, samples: Iterable[Sample]
    ) -> dict[CounterKey, float]:
        """`pick` chooses among the values of a node's targets."""
        values = grouped((key, value) for of, value in samples if (key := self._key(name, of)))
        return {key: pick(each) for key, each in values.items()}

    def _card(self, labels: Labels) -> tuple[Node | None, str]:
        return self._nodes.of(labels), labels["uuid"]

    def _key(self, name: str, labels: Labels) -> CounterKey | None:
        uuid, xid = labels["uuid"], labels["xid"] if name == XIDS else ""
        is_raised = (uuid, xid) in self._raised_xids and number(xid) is not None
        if name == XIDS and not (_is_fault(xid) or is_raised):
            return None
        return CounterKey(name, uuid, None if name in REMAPS else self._nodes.of(labels), xid)


def _is_fault(xid: str) -> bool:
    """By default: not a program's own mistake, such as XID 13, nor a notice."""
    return (code := number(xid)) is not None and explain(code).action != "ignore"
