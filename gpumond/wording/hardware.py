"""The evidence of faults in cards, links and network ports, as sentences."""

from collections.abc import Iterable, Sequence

from gpumond.model import evidence as e
from gpumond.model.finding import Finding
from gpumond.model.gpu import Card
from gpumond.model.port import GONE, PortFault, PortsMissing
from gpumond.model.text import abridged, count, gpu_names, printable, ranges, size, span
from gpumond.model.xids import explain
from gpumond.wording.catalogue import CAUSES

_SHOWN = 3  # ports
_FAULT_READINGS = {
    "ecc_uncorrected_errors_total": "has had uncorrectable ECC errors since the driver was loaded: "
    "{:.0f}",
    "row_remap_failed": "has failed to remap a bad memory row",
    "row_remap_pending": "has a bad memory row that stays in use until it is reset",
    "page_retirement_pending": "has a bad memory page that stays in use until the driver is "
    "reloaded",
}
_PROOFS = {
    None: "",
    "users": ", under the jobs of different users",
    "driver": ", and the driver asked for a reset",
}
_RECOVERIES: dict[float, str] = {
    1: "a reset",
    2: "a reboot of the node",
    3: "its peer traffic stopped",
    4: "its work drained and then a reset",
    5: "its IMEX domain recovered",
    6: "a reset of its PCIe bus",
    7: "a reboot of the whole system",
}
_FABRIC_FLAWS: dict[e.FabricFlaw, str] = {
    "degraded_bandwidth": "degraded bandwidth",
    "route_recovery": "a route in recovery",
    "route_unhealthy": "an unhealthy route",
    "access_timeout": "recovery from an access timeout",
    "misconfigured": "an incorrect configuration",
    "no_partition": "no partition assigned",
    "manager_disconnected": "no connection to the fabric's manager",
}
_CALLS = {"hung": "hang", "crashed": "crash"}


def names(cards: Iterable[Card]) -> str:
    return gpu_names(card.index for card in cards)


def port_clause(fault: PortFault) -> str:
    """mlx5_3 on n6 went down 4 times. From Prometheus, only the cause and the downs are known."""
    within = f" within {span(fault.seconds)}" if fault.seconds else ""
    fell = f"went down {'once' if fault.downs == 1 else f'{fault.downs} times'}{within}"
    match fault.cause:
        case "port_down" if fault.state == GONE:
            text = "is no longer listed by the kernel"
        case "port_down":
            text = "is down" if fault.node is None else "was down"
            text += f" (state {fault.state})" if fault.state not in (None, "DOWN") else ""
            text = f"{fell} and {text}" if fault.downs > 1 else text
        case "port_flapping" | "port_bounced":
            text = fell
        case "port_slow" if fault.gbps:
            text = f"runs at {fault.gbps:g} Gb/s, where {fault.expected_gbps:g} is expected"
        case "port_slow":
            text = "ran below its speed"
        case "port_errors":
            counts = (fault.errors, "error"), (fault.retrains, "link recovery event")
            text = " and ".join(count(*pair) for pair in counts if pair[0])
            text = f"counted {text or 'errors'}{within}"
        case _:
            text = "does not answer"
    return printable(f"{fault.port}{f' on {fault.node}' if fault.node else ''} {text}")


def port_clauses(faults: Sequence[PortFault]) -> str:
    more = [f"{len(faults) - _SHOWN} more had faults"] * (len(faults) > _SHOWN)
    return ", and ".join([*map(port_clause, faults[:_SHOWN]), *more])


def network_fault(evidence: PortFault | PortsMissing, gpus: Sequence[Card]) -> str:
    if isinstance(evidence, PortFault):
        near = f" It serves {names(gpus)}." if gpus else ""
        return f"Port {port_clause(evidence)}.{near}"
    active, expected, inactive = evidence
    rest = f"; not active: {printable(abridged(inactive))}" if inactive else ""
    return f"Active InfiniBand or RoCE ports: {active} of the {expected} expected{rest}."


def gpu_fault(
    finding: Finding,
    evidence: e.ErrorRate | e.XidCount | e.FaultReading | e.Unreadable | e.BadReadings,
) -> str:
    gpu = names(finding.gpus)
    match evidence:
        case e.ErrorRate(errors, seconds):
            rate = f"about {errors / seconds:,.0f} ECC errors a second"
            return f"{gpu} corrected {rate}: {errors:,.0f} in {span(seconds)}."
        case e.XidCount(code, times, proof):
            often = f" {times} times" if times > 1 else ""
            return f"{gpu} reported XID {code}{often}: {explain(code).meaning}{_PROOFS[proof]}."
        case e.FaultReading("recovery_action", action):
            needs = _RECOVERIES.get(action, "recovery")
            return f"{gpu} needs {needs}, says the driver (action {action:.0f})."
        case e.FaultReading(name, value):
            return f"{gpu} {_FAULT_READINGS[name].format(value)}."
        case e.Unreadable("lost"):
            return f"The driver has lost {gpu}."
        case e.Unreadable("reset_needed"):
            return f"The driver refuses calls for {gpu} until it has been reset."
        case e.Unreadable():
            return f"Calls to the driver for {gpu} {_CALLS.get(evidence.fault, 'fail')}."
        case e.BadReadings() if finding.cause == "stuck_gauge":
            return f"{gpu} reads busy with no process and no memory in use."
        case e.BadReadings():
            return f"{gpu} keeps giving values that cannot be true for {', '.join(evidence.names)}."


def card_fault(finding: Finding, evidence: e.Slowdown | e.PowerLimit | e.AtRest) -> str:
    gpu = names(finding.gpus)
    match evidence:
        case e.Slowdown():
            return _slowdown(finding, evidence)
        case e.PowerLimit(watts, expected, declared):
            whose = "expect.power-limit is" if declared else "like cards here have"
            return f"{gpu} has a power limit of {watts:.0f} W, where {whose} {expected:.0f} W."
        case e.AtRest() if finding.cause == "hot_idle":
            return f"{gpu} is idle, and yet stays at {evidence.value:.0f} C."
        case e.AtRest():
            return f"{gpu} holds {size(evidence.value)} of memory, with no process."


def _slowdown(finding: Finding, evidence: e.Slowdown) -> str:
    clock, peers, celsius, watts, limit, full_limit, earlier = evidence
    facts = []
    if clock:
        beside = f" beside its peers' {peers / 1e6:.0f}" if peers else ""
        beside = beside or (f" after {earlier / 1e6:.0f} before" if earlier else "")
        facts.append(f"{clock / 1e6:.0f} MHz{beside}")
    if celsius is not None:
        facts.append(f"{celsius:.0f} C")
    if watts:
        facts.append(f"{watts:.0f} W" + (f" of {limit:.0f}" if limit else ""))
    if finding.cause == "lowered_cap":
        facts.append(f"where such a card has {full_limit:.0f} W")
    what = CAUSES[finding.cause or ""].text
    return f"{names(finding.gpus)} is {what}{': ' if facts else ''}{', '.join(facts)}."


def link_fault(
    finding: Finding, evidence: e.LinkFault | e.FabricDown | e.FabricHealth | e.SlowLink
) -> str:
    gpus = names(finding.gpus)
    match evidence:
        case e.FabricDown(status):
            how = f"failed with NVML's error {status}" if status else "has not completed"
            return f"Registration of {gpus} with the NVSwitch fabric {how}, so CUDA cannot start."
        case e.FabricHealth():
            flaws = ", ".join(_FABRIC_FLAWS[flaw] for flaw in evidence.flaws)
            return f"The NVSwitch fabric of {gpus} reports {flaws}."
        case e.SlowLink(link, expected, declared):
            runs = f"PCIe link of {gpus} runs at {_pcie(link)}"
            if declared:
                return f"The {runs}, where expect.pcie-width is {expected.lanes:.0f}."
            return f"Under load, the {runs}, where it can do {_pcie(expected)}."
        case e.LinkFault() if finding.cause == "all_links_down":
            dark = (end.card for end in evidence.ends if not end.up)
            return f"Every NVLink is down on {names(dark)}."
        case e.LinkFault(ends) if finding.cause == "link_missing":
            return _missing_links(ends)
        case e.LinkFault():
            return " ".join(_link_end(finding.cause, end) for end in evidence.ends)


def _pcie(link: e.PcieLink) -> str:
    return f"{f'Gen{link.generation:.0f} ' if link.generation else ''}x{link.lanes:.0f}"


def _link_end(cause: str | None, end: e.LinkEnd) -> str:
    gpu, links = names([end.card]), f"NVLink{'s' * (len(end.links) > 1)} {ranges(end.links)}"
    if cause == "link_down":
        return f"{gpu} has lost {links}, and has {end.up} up."
    facts = []
    if end.errors:
        facts.append(f"{count(round(end.errors), 'error')} within {span(end.seconds)}")
    if end.recoveries:
        facts.append(f"{count(round(end.recoveries), 'attempt')} at recovery since its last reset")
    if end.bit_error_rate:
        facts.append(f"a bit error rate of {end.bit_error_rate:.2g}")
    return f"{gpu} has counted {' and '.join(facts)} on {links}."


def _missing_links(ends: Sequence[e.LinkEnd]) -> str:
    """For GPUs that have as many links up as each other."""
    cards, first = [end.card for end in ends], ends[0]
    whose = "expect.nvlinks is" if first.declared else "there should be"
    text = f"{names(cards)} {'has' if len(cards) == 1 else 'each have'} {count(first.up, 'NVLink')}"
    alike = first.links and all(end.links == first.links for end in ends)
    down = f" (down: {ranges(first.links)})" if alike else ""
    return f"{text} up, where {whose} {first.expected}{down}."
