"""A finding's evidence as sentences."""

from collections.abc import Iterable, Sequence

from gpumond.analysis.run.names import GpuRef, name_gpus
from gpumond.model import evidence as e
from gpumond.model.finding import IMBALANCES, LATENT_CAUSES, Finding
from gpumond.model.gpu import Card
from gpumond.model.port import PortFault, PortsMissing
from gpumond.model.rank import Diagnosis
from gpumond.model.text import agree, printable, size, span
from gpumond.model.xids import explain
from gpumond.wording import hardware
from gpumond.wording.catalogue import CAUSES, FINDINGS
from gpumond.wording.hardware import names
from gpumond.wording.ranks import (
    capital,
    cause_text,
    causes_text,
    places_text,
    rank_names,
    turns_text,
    who,
)

_SHOWN_PROCESSES = 3


def of_the_time(share: float) -> str:
    """A share of waiting, which is known to about five points."""
    return f"about {5 * round(20 * share)}% of the time"


def sentences(*texts: str) -> str:
    return " ".join(map(capital, filter(None, texts)))


def places(processes: Iterable[Diagnosis]) -> str:
    """A sentence on the lines that these ranks are at. Empty if none is known."""
    text = places_text(list(processes))
    return text and f"{text}."


def describe(finding: Finding) -> str:
    if isinstance(evidence := finding.evidence, PortFault | PortsMissing):
        return hardware.network_fault(evidence, finding.gpus)
    ports = f" Port {hardware.port_clauses(finding.ports)}." if finding.ports else ""
    return _of_gpus(finding, evidence) + ports


def _of_gpus(finding: Finding, evidence: e.GpuEvidence) -> str:
    match evidence:
        case e.Recalled():
            return evidence.evidence
        case e.Scraped():
            return _scraped(finding, evidence)
        case e.Imbalance():
            return _imbalance(finding)
        case e.SharedWait() | e.WaitOnNodes():
            return _shared_wait(finding)
        case e.Standstill():
            return _hang(evidence, finding.processes)
        case e.Unused():
            return sentences(_unused(finding, evidence), _loaded_by(finding.processes))
        case e.Strays():
            return _strays(finding, evidence)
        case e.Slowdown() | e.PowerLimit() | e.AtRest():
            return hardware.card_fault(finding, evidence)
        case e.LinkFault() | e.FabricDown() | e.FabricHealth() | e.SlowLink():
            return hardware.link_fault(finding, evidence)
        case _:
            return hardware.gpu_fault(finding, evidence)


def readings(finding: Finding) -> str:
    """What the GPUs read, for the advice that stands for a finding. Empty if that was not kept."""
    match evidence := finding.evidence:
        case e.Unused(memory_bytes=memory) if memory:
            held = f"A program holds {size(memory)} on {names(finding.gpus)}."
            return sentences(held, _loaded_by(finding.processes))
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
        subject = f"{rank_names(others)} {agree({one.rank for one in others}, 'wait')}"
    awaited = who(late) if late else names(finding.suspects)
    return sentences(
        f"{subject} {of_the_time(finding.waiting_ratio or 0)} for {awaited}"
        f"{', in recurring pauses' * (finding.cause == 'pauses')}.",
        causes_text(finding.processes),
        readings(finding),
    )


def _shared_wait(finding: Finding) -> str:
    gpus, share = finding.gpus, of_the_time(finding.waiting_ratio or 0)
    in_turns = finding.cause == "turns"
    if isinstance(wide := finding.evidence, e.WaitOnNodes):
        everyone = name_gpus(map(GpuRef._make, wide.gpus), with_nodes=True)
        text = f"{everyone} read busy but waited {share} for {span(wide.seconds)}."
        return f"{text} A different rank was late from step to step." if in_turns else text
    why = "their ranks take turns to be late" if in_turns else "no GPU here is the cause"
    why = CAUSES["port"].text if finding.cause == "port" else why
    late = [one for one in finding.processes if one.suspect]
    return sentences(
        f"{names(gpus)} {agree(gpus, 'wait')} {share}, and {why}.",
        f"On the host, {who(late)} stands out." if late else "",
        turns_text(finding.processes),
        causes_text(finding.processes),
        readings(finding),
    )


def _hang(evidence: e.Standstill, processes: Sequence[Diagnosis]) -> str:
    late = [one for one in processes if one.suspect]
    return sentences(
        f"No work for {span(evidence.seconds)}: {_standstill(evidence)}",
        f"The job waits for {who(late)}." if late else "",
        causes_text(processes),
        places(one for one in processes if not one.suspect),
    )


def _loaded_by(processes: Sequence[Diagnosis]) -> str:
    program = f"The program is {who(processes)}." if processes else ""
    return sentences(program, causes_text(processes), places(p for p in processes if not p.cause))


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


def _scraped(finding: Finding, evidence: e.Scraped) -> str:
    """A finding from Prometheus, of which only the labels are known."""
    kind, cause = finding.kind, finding.cause
    shown = finding.gpus if kind == "hang" else finding.suspects or finding.gpus
    whom, share = names(shown), finding.waiting_ratio
    waited = f"waited {of_the_time(share)}" if share else "waited"
    why = CAUSES[cause].text if cause in CAUSES else ""
    if kind == "waiting":
        text = f"{whom} {waited}, and {why or 'no GPU of the job is proven to be the cause'}."
    elif kind in IMBALANCES:
        waiters = names(card for card in finding.gpus if card not in finding.suspects)
        if evidence.waiters:
            waiters = name_gpus(map(GpuRef._make, evidence.waiters), with_nodes=True)
            whom = name_gpus(map(GpuRef._make, evidence.suspects), with_nodes=True)
        text = f"{waiters} {waited} for {whom}{why and f', {why}'}."
    elif evidence.xid is not None:
        text = f"{whom} reported XID {evidence.xid}: {explain(evidence.xid).meaning}."
    elif cause in (*LATENT_CAUSES, "held_memory"):
        text = f"{whom} was {why}."
    else:
        detail = f" ({cause.replace('_', ' ')})" if cause else ""
        text = f"{whom} {FINDINGS[kind].text}{detail}."
    hosts = (
        cause_text(one, "its rank" if one.rank is None else f"rank {one.rank}")
        for one in finding.processes
    )
    return " ".join(filter(None, [text, *hosts]))
