"""`network_fault`: a port that is down, flaps, runs slowly or makes errors."""

from collections.abc import Iterable, Mapping, Sequence

from gpumond.model.port import ACTIVE, KnownPort, PciPlace, Port, PortEvent, PortFault, PortReading

# Within detect.error-memory. InfiniBand allows one bad bit in 10^12, and links that correct their
# errors make far fewer. These are reasoned, not measured.
ERRORS, RETRAINS = 100, 3
USED_BYTES = 10**9  # far more than management and a network boot send
MOST_EVENTS = 120


def noted(
    known: KnownPort | None, before: PortReading | None, reading: PortReading, now: float
) -> KnownPort:
    """Takes in a reading that has a state. The first one's counts are only a baseline."""
    up = reading.state == ACTIVE
    if known is None:
        was_used = (reading.sent_bytes or 0) >= USED_BYTES and any(reading.downs.values())
        known = KnownPort(reading.port, was_used)
    events = known.events
    if before and known.in_use:
        was_up, downs = before.state == ACTIVE, _rise(before.downs, reading.downs)
        event = PortEvent(now, downs, seen_down=int(was_up and not up))
        if was_up and up and not downs:  # a link makes errors as it goes down and as it trains
            errors = _rise(before.errors, reading.errors)
            event = PortEvent(now, 0, errors, _rise(before.retrains, reading.retrains))
        events = (*events, event) if any(event[1:]) else events
    if len(events) > MOST_EVENTS:
        events = summed(events[:2]), *events[2:]
    best = max(known.best_gbps, reading.gbps or 0)
    return KnownPort(reading.port, known.in_use or up, best, events, known.faulty_since)


def _rise(before: Mapping[str, int], after: Mapping[str, int]) -> int:
    """The largest, since several counters may see the same event. One that fell was reset."""
    return max([0, *(value - before[name] for name, value in after.items() if name in before)])


def summed(events: Sequence[PortEvent]) -> PortEvent:
    return PortEvent(
        events[0].time if events else 0,
        sum(event.downs for event in events),
        sum(event.errors for event in events),
        sum(event.retrains for event in events),
        sum(event.seen_down for event in events),
    )


def fault(
    known: KnownPort, reading: PortReading, peer_gbps: float, seconds: float
) -> PortFault | None:
    """The gravest that holds. `seconds` is the time that its events lie within."""
    total = summed(known.events)
    downs, errors, retrains = total.times_down, total.errors, total.retrains
    expected = max(known.best_gbps, peer_gbps)
    causes = {
        "port_down": reading.state not in (ACTIVE, None),
        "port_flapping": downs > 1,
        "port_slow": (reading.gbps or expected) < expected,
        "port_errors": errors >= ERRORS or retrains >= RETRAINS,
        "port_unreadable": reading.state is None,
        "port_bounced": downs == 1,
    }
    if not (cause := next((cause for cause, holds in causes.items() if holds), None)):
        return None
    facts = downs, errors, retrains, seconds, reading.state, reading.gbps or 0, expected
    return PortFault(known.port.name, cause, *facts)


def peer_rate(port: Port, ports: Iterable[KnownPort], near: Mapping[str, object]) -> float:
    """What most ports like it have reached. One that serves no GPU may be on another network."""

    def kind(one: Port) -> object:
        return one.layer, one.model, one.name in near

    peers = (one for one in ports if one.port != port and kind(one.port) == kind(port))
    rates = sorted(one.best_gbps for one in peers if one.best_gbps)
    return rates[(len(rates) - 1) // 2] if rates else 0


def nearest(ports: Sequence[KnownPort], gpus: Mapping[str, PciPlace]) -> dict[str, set[str]]:
    """The keys of the GPUs that each port serves: as in NCCL, the nearest of the fastest kind.

    A port stays the nearest while it is slow or down, since that is what its GPUs then suffer.
    """
    rates: dict[tuple[str, str], float] = {}
    for one in ports:
        kind = one.port.layer, one.port.model
        rates[kind] = max(rates.get(kind, 0), one.best_gbps)

    def fitness(port: Port, gpu: PciPlace) -> tuple[object, ...]:
        shared = len(set(port.place.path) & set(gpu.path))  # the bridges above both
        same_numa = gpu.numa is not None and port.place.numa == gpu.numa
        return rates[port.layer, port.model], port.layer == "InfiniBand", shared, same_numa

    near: dict[str, set[str]] = {}
    for key, place in gpus.items():
        fits = {one.port.name: fitness(one.port, place) for one in ports}
        best = max(fits.values(), default=None)
        for name in (name for name, fit in fits.items() if fit == best):
            near.setdefault(name, set()).add(key)
    return near


def is_renamed(old: Port, new: Iterable[Port]) -> bool:
    """udev renames adapters, and a bond replaces those of one card."""

    def card(port: Port) -> str:
        return port.place.path[-1].partition(".")[0] if port.place.path else port.name

    return card(old) in map(card, new)
