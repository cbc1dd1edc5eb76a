"""Each card's faults in a period, wherever it sat."""

from collections import Counter
from typing import TypedDict

from gpumond.analysis.fleet.waste import PlaceJson
from gpumond.history.prometheus.fleet import Fleet
from gpumond.history.prometheus.fleet_cards import CounterKey, Gain
from gpumond.history.prometheus.fleet_nodes import Place
from gpumond.history.prometheus.fleet_queries import CORRECTED, ENERGY, REMAPS, UNCORRECTED
from gpumond.history.prometheus.promql import number
from gpumond.model.grouping import grouped


class XidCountJson(TypedDict):
    xid: int
    count: int


class FaultyCardJson(PlaceJson):
    """Where the card was last seen. A count is null if the card does not report it."""

    uuid: str
    serial: str | None
    model: str | None
    cluster: str | None
    present: bool  # whether a node still listed it at the end of the period
    fault_nodes: list[str]  # where it had the faults
    last_fault: float | None  # when the latest was counted or began
    xids: list[XidCountJson]  # without those of applications, unless they were findings
    ecc_uncorrected_errors: int | None
    ecc_corrected_errors: int | None
    remapped_rows: int | None
    lifetime_remapped_rows: int | None
    findings: list[str]  # the causes of faults other than XIDs


def faulty_cards(fleet: Fleet) -> list[FaultyCardJson]:
    """The gravest first."""
    cards = fleet.cards
    counters = grouped((k.uuid, (k, n)) for k, n in cards.counters.items() if k.name != ENERGY)
    findings = grouped(
        (uuid, (cause or kind, xid, began, place))
        for (uuid, kind, cause, xid), (began, place) in cards.findings.items()
        if not xid or (began > fleet.start and number(xid) is not None)
    )
    gained = {uuid for uuid, own in counters.items() if any(gain.gained for _, gain in own)}
    uuids = sorted((gained | findings.keys()) - {""})
    places = {uuid: own[-1][-1] for uuid, own in findings.items()} | cards.places
    places |= fleet.places(uuids)
    present = fleet.present(uuids)
    found = [
        _card(uuid, places[uuid], uuid in present, counters[uuid], findings[uuid])
        for uuid in uuids
        if uuid in places
    ]
    return sorted(found, key=_gravity, reverse=True)


def is_grave(card: FaultyCardJson) -> bool:
    """Healthy cards also correct an error or remap a row now and then."""
    return bool(card["xids"] or card["ecc_uncorrected_errors"] or card["findings"])


def _gravity(card: FaultyCardJson) -> tuple[int, ...]:
    events = sum(one["count"] for one in card["xids"]) + (card["ecc_uncorrected_errors"] or 0)
    return is_grave(card), events, card["remapped_rows"] or 0, card["ecc_corrected_errors"] or 0


def _card(
    uuid: str,
    place: Place,
    present: bool,
    counters: list[tuple[CounterKey, Gain]],
    findings: list[tuple[str, str, float, Place]],
) -> FaultyCardJson:
    def gained(*names: str) -> int | None:
        own = [gain.gained for key, gain in counters if key.name in names]
        return round(sum(own)) if own else None

    xids: Counter[int] = Counter()
    for key, gain in counters:
        if key.xid:
            xids[int(key.xid)] += round(gain.gained)
    # A finding also shows an XID that left its counter as it was before a reboot.
    xids |= Counter({int(xid) for _, xid, _, _ in findings if xid})
    nodes = {key.node.name for key, gain in counters if key.node and gain.gained}
    times = [gain.time for _, gain in counters] + [began for _, _, began, _ in findings]
    rows = [gain.last for key, gain in counters if key.name in REMAPS]
    return {
        "uuid": uuid,
        "serial": place.serial or None,
        "model": place.model or None,
        "cluster": place.cluster or None,
        "node": place.node,
        "index": number(place.gpu),
        "present": present,
        "fault_nodes": sorted(nodes | {where.node for *_, where in findings}),
        "last_fault": max(times) or None,
        "xids": [{"xid": xid, "count": n} for xid, n in sorted(xids.items())],
        "ecc_uncorrected_errors": gained(UNCORRECTED),
        "ecc_corrected_errors": gained(CORRECTED),
        "remapped_rows": gained(*REMAPS),
        "lifetime_remapped_rows": round(sum(rows)) if rows else None,
        "findings": sorted({cause for cause, xid, _, _ in findings if not xid}),
    }
