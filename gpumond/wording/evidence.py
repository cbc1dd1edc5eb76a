"""A finding's evidence as sentences."""

from collections.abc import Iterable, Iterator, Sequence

from gpumond.analysis.run.names import GpuRef, name_gpus
from gpumond.model import evidence as e
from gpumond.model.finding import Finding
from gpumond.model.gpu import Card
from gpumond.model.rank import Diagnosis
from gpumond.model.text import agree, gpu_names, printable, ranges, size, span
from gpumond.model.xids import explain
from gpumond.wording.catalogue import CAUSES
from gpumond.wording.prometheus import scraped
from gpumond.wording.ranks import capital, causes_text, places_text, rank_names, who

_SHOWN_PROCESSES = 3
_FAULT_READINGS = {
    "ecc_uncorrected_errors_total": "has had uncorrectable ECC errors since the driver was loaded: "
    "{:.0f}",
    "row_remap_failed": "has failed to remap a bad memory row",
    "row_remap_pending": "has a bad memory row that stays in use until it is reset",
    "page_retirement_pending": "has a bad memory page that stays in use until the driver is "
    "reloaded",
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


def of_the_time(share: float) -> str:
    """A share of waiting, which is known to about five points."""
    return f"about {5 * round(20 * share)}% of the time"


def describe(finding: Finding) -> str:
    match evidence := finding.evidence:
        case e.Recalled() | e.Scraped():
            return _stored(finding, evidence)
        case e.Imbalance():
            return _imbalance(finding)
        case e.SharedWait():
            return _shared_wait(finding)
        case e.WaitOnNodes():
            return _wait_on_nodes(finding, evidence)
        case e.Standstill():
            lead = f"No work for {span(evidence.seconds)}:"
            return _sentences(lead, _standstill(evidence), *_hung_ranks(finding.processes))
        case e.Unused():
            return _sentences(_unused(finding, evidence), *_loaded_by(finding.processes))
        case e.Strays():
            return _strays(finding, evidence)
        case e.Slowdown():
            return _slowdown(finding, evidence)
        case e.LinkFault() | e.FabricDown() | e.FabricHealth() | e.SlowLink():
            return _links(finding, evidence)
        case _:
            return _fault(finding, evidence)


def _stored(finding: Finding, evidence: e.Recalled | e.Scraped) -> str:
    """Of a finding whose readings were not kept."""
    if isinstance(evidence, e.Recalled):
        return evidence.evidence
    ratio = finding.waiting_ratio
    return scraped(finding, evidence, of_the_time(ratio) if ratio else "")


def _fault(
    finding: Finding,
    evidence: e.ErrorRate | e.XidCount | e.FaultReading | e.Unreadable | e.BadReadings,
) -> str:
    gpu = names(finding.gpus)
    match evidence:
        case e.ErrorRate(errors, seconds):
            return (
                f"{gpu} corrected about {errors / seconds:,.0f} ECC errors a "
                f"second: {errors:,.0f} in {span(seconds)}."
            )
        case e.XidCount(code, times):
            often = f" {times} times" if times > 1 else ""
            return f"{gpu} reported XID {code}{often}: {explain(code).meaning}."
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


def readings(finding: Finding) -> str:
    """A sentence on what the GPUs read in a stall or a hang. Empty if that was not kept."""
    match evidence := finding.evidence:
        case e.Standstill():
            return _standstill(evidence)
        case e.Imbalance():
            waiters = [card for card in finding.gpus if card not in finding.suspects]
            theirs = _load(waiters, evidence.waiters, finding.cause)
            own = _load(finding.suspects, evidence.suspects, finding.cause)
            return f"Over {span(evidence.seconds)}, {theirs}, and {own}."
        case e.SharedWait(seconds, load, watts):
            return (
                f"Over {span(seconds)}, the readings show {load.utilization:.0%} busy at a mean "
                f"of {load.watts:.0f} W{f', and work at {watts:.0f} W' if watts else ''}."
            )
    return ""


def _load(cards: Iterable[Card], load: e.Load, cause: str | None) -> str:
    text = f"{names(cards)} read {load.utilization:.0%} busy at {load.watts:.0f} W"
    if cause == "slowed" and load.clock_hertz:
        text += f" and {load.clock_hertz / 1e6:.0f} MHz"
    if load.memory_activity is not None:
        text += f" with {load.memory_activity:.0%} memory activity"
    return text


def _imbalance(finding: Finding) -> str:
    waiters = [card for card in finding.gpus if card not in finding.suspects]
    late = [one for one in finding.processes if one.suspect]
    others = [one for one in finding.processes if not one.suspect]
    subject = f"{names(waiters)} {agree(waiters, 'wait')}"
    if others and all(one.rank is not None for one in others):
        subject = f"{capital(rank_names(others))} {agree({one.rank for one in others}, 'wait')}"
    awaited = who(late) if late else names(finding.suspects)
    return _sentences(
        f"{subject} {of_the_time(finding.waiting_ratio or 0)} for {awaited}"
        f"{', in recurring pauses' * (finding.cause == 'pauses')}.",
        causes_text(finding.processes),
        readings(finding),
    )


def _wait_on_nodes(finding: Finding, evidence: e.WaitOnNodes) -> str:
    gpus = name_gpus(map(GpuRef._make, evidence.gpus), with_nodes=True)
    share, length = finding.waiting_ratio or 0, span(evidence.seconds)
    return _sentences(
        f"{gpus} read busy but waited {of_the_time(share)} for {length}.",
        "A different rank was late from step to step." if finding.cause == "turns" else "",
    )


def _shared_wait(finding: Finding) -> str:
    gpus = finding.gpus
    why = "and no GPU here is the cause"
    if finding.cause == "turns":
        why = "and their ranks take turns to be late"
    late = [one for one in finding.processes if one.suspect]
    return _sentences(
        f"{names(gpus)} {agree(gpus, 'wait')} {of_the_time(finding.waiting_ratio or 0)}, {why}.",
        f"On the host, {who(late)} stands out." if late else "",
        causes_text(finding.processes),
        readings(finding),
    )


def _sentences(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _hung_ranks(processes: Sequence[Diagnosis]) -> Iterator[str]:
    late = [one for one in processes if one.suspect]
    if late:
        yield f"The job waits for {who(late)}."
    yield causes_text(processes)
    if places := places_text([one for one in processes if not one.suspect]):
        yield f"{capital(places)}."


def _loaded_by(processes: Sequence[Diagnosis]) -> Iterator[str]:
    if processes:
        yield f"The program is {who(processes)}."
        yield causes_text(processes)
    if places := places_text([one for one in processes if not one.cause]):
        yield f"{capital(places)}."


def _standstill(evidence: e.Standstill) -> str:
    spinning, resting, load = evidence.spinning, evidence.resting, evidence.load
    text = f"{names(spinning)} {agree(spinning, 'read')} {load.utilization:.0%} busy"
    text += f" at {load.watts:.0f} W"
    if load.memory_activity is not None:
        text += " with no memory traffic"
    if evidence.work_watts > load.watts:
        text += f", after working at {evidence.work_watts:.0f} W"
    if resting:
        text += f"; {names(resting)} {agree(resting, 'read')} idle"
    if evidence.unreadable:
        text += f"; {names(evidence.unreadable)} cannot be read"
    if blind := evidence.blind_seconds:
        text += f". Work that fits between readings, {span(blind)} apart, would not show"
    return f"{text}."


def _unused(finding: Finding, evidence: e.Unused) -> str:
    memory = evidence.memory_bytes
    return (
        f"The job has not used {'a MIG instance of ' * evidence.mig}{names(finding.gpus)} for "
        f"{span(evidence.seconds)}, {len(finding.gpus)} of the {evidence.gpus_held} that it holds "
        f"here{f', with {size(memory)} of memory in use' if memory else ''}."
    )


def _strays(finding: Finding, evidence: e.Strays) -> str:
    strays = ", ".join(
        printable(f"{name} (pid {pid}, user {user})") if name or user else f"pid {pid}"
        for pid, name, user in evidence.processes[:_SHOWN_PROCESSES]
    )
    if (more := len(evidence.processes) - _SHOWN_PROCESSES) > 0:
        strays += f" and {more} more"
    job = f"job {printable(finding.job_id or '')}, which does not hold it"
    whose = job if finding.cause == "wrong_gpu" else "no running job"
    return f"{names(finding.gpus)} is used by {strays}, of {whose}."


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


def _links(
    finding: Finding, evidence: e.LinkFault | e.FabricDown | e.FabricHealth | e.SlowLink
) -> str:
    gpus = names(finding.gpus)
    match evidence:
        case e.FabricDown():
            status = evidence.status
            how = f"failed with NVML's error {status}" if status else "has not completed"
            return f"Registration of {gpus} with the NVSwitch fabric {how}, so CUDA cannot start."
        case e.FabricHealth():
            flaws = ", ".join(_FABRIC_FLAWS[flaw] for flaw in evidence.flaws)
            return f"The NVSwitch fabric of {gpus} reports {flaws}."
        case e.SlowLink():
            link, expected = map(_pcie, evidence)
            return (
                f"Under load, the PCIe link of {gpus} runs at {link}, where it can do {expected}."
            )
        case e.LinkFault() if finding.cause == "all_links_down":
            return f"Every NVLink is down on {gpus}, which their board connects."
        case e.LinkFault():
            return " ".join(_link_end(finding.cause, end) for end in evidence.ends)


def _pcie(link: e.PcieLink) -> str:
    return f"{f'Gen{link.generation:.0f} ' if link.generation else ''}x{link.lanes:.0f}"


def _link_end(cause: str | None, end: e.LinkEnd) -> str:
    gpu, links = names([end.card]), f"NVLink{'s' * (len(end.links) > 1)} {ranges(end.links)}"
    if cause == "link_down":
        return f"{gpu} has lost {links}, and has {end.up} up."
    if cause == "link_missing":
        return f"{gpu} has {end.up} NVLinks up, where its peers have {end.expected}."
    return f"{gpu} has counted {end.errors:.0f} errors on {links} within {span(end.seconds)}."
