"""What the present readings say of a finding from before a pause, a reload or a restart.

It takes less to keep a finding than to raise it, so this needs none of the history that was lost.
"""

from collections.abc import Hashable, Iterable, Sequence
from math import inf
from typing import NamedTuple

from gpumond.detect import constants as c
from gpumond.detect.conditions import Condition
from gpumond.detect.gpu_state import GpuState, cards
from gpumond.detect.hardware import at_rest, pcie
from gpumond.detect.hardware.links import is_mig
from gpumond.detect.holding import is_unused
from gpumond.detect.node import Node
from gpumond.detect.waiting.group import Group
from gpumond.detect.waiting.hang import find_standstill
from gpumond.model import evidence as e
from gpumond.model.finding import IMBALANCES, JOB_KINDS, Finding
from gpumond.model.gpu import Card, Gpu
from gpumond.model.readings import CLOCK, CORRECTED_ERRORS, LIMIT


class Outcome(NamedTuple):
    still: Finding | None = None  # the finding, if it is seen to hold
    over_after: float = inf  # or else, how long its GPUs must be read with no sign of it


_UNKNOWN, _OVER, _NO_SIGN = Outcome(), Outcome(over_after=0), Outcome(over_after=c.RECHECK_SECONDS)


def is_same(old: Finding, new: Finding | Condition) -> bool:
    if _subject(old) != _subject(new):
        return False
    if old.kind in IMBALANCES and isinstance(new, Finding):
        return overlap(old.suspects, new.suspects)
    return overlap(old.gpus, new.gpus)


def overlap(some: Iterable[Card], others: Sequence[Card]) -> bool:
    return any(_is_card(one, other) for one in some for other in others)


def is_read(finding: Finding, node: Node) -> bool:
    """A job is judged without those of its GPUs that have failed."""
    gpus = [state.gpu for state in _gpus(finding, node)]
    by_fault = finding.kind in JOB_KINDS or isinstance(finding.evidence, e.Unreadable)
    return bool(gpus) and all(gpu.read_at is not None or (by_fault and gpu.fault) for gpu in gpus)


def look(finding: Finding, node: Node, conditions: Sequence[Condition], age: float) -> Outcome:
    """`age` is the time since it was last known to hold."""
    if finding.kind != "idle_allocation" and any(is_same(finding, one) for one in conditions):
        return Outcome(finding)
    if isinstance(finding.evidence, e.XidCount):  # XidMemory needs no readings
        return _OVER
    if not (gpus := _gpus(finding, node)):  # no longer listed, nor missed
        return _OVER if any(one.gpu.read_at is not None for one in node.gpus.values()) else _UNKNOWN
    if not is_read(finding, node):
        return _UNKNOWN
    if finding.kind not in JOB_KINDS:
        return _specification(finding, gpus[0].gpu, node) or _hardware(finding, gpus, node, age)
    # A reload may have asked for a longer time.
    needed = {"hang": node.thresholds.hang_after, "idle_allocation": node.thresholds.idle_after}
    lasted = getattr(finding.evidence, "seconds", inf) + age + c.BUCKET_SECONDS
    if lasted < needed.get(finding.kind, 0):
        return _OVER
    if finding.kind == "idle_allocation":
        return _idle(finding, gpus, node)
    groups = (group for group in node.groups.values() if group.job_id == finding.job_id)
    if not (group := next((one for one in groups if set(one.gpus) & set(gpus)), None)):
        return Outcome(over_after=c.RECENT_SECONDS)  # the scheduler has yet to list its GPUs
    return _hang(finding, group) if finding.kind == "hang" else _holdup(finding, group)


def _subject(one: Finding | Condition) -> Hashable:
    """Tells apart the findings on one GPU, whatever their cause has become."""
    match one.evidence:
        case e.XidCount(name) | e.FaultReading(name):
            return one.kind, name
        case e.LinkFault():
            return one.kind, one.cause == "link_errors"
        case e.Slowdown():
            return one.kind
        case e.AtRest():
            return one.kind, one.cause
    if one.kind in (*JOB_KINDS, "stray_process"):
        return one.kind in IMBALANCES or one.kind, one.job_id
    return one.kind, one.cause


def _is_card(one: Card, other: Card) -> bool:
    """A GPU that fails before it gives its UUID is known by its index alone."""
    return one.uuid == other.uuid if one.uuid and other.uuid else one.index == other.index


def _gpus(finding: Finding, node: Node) -> list[GpuState]:
    gpus = [gpu for gpu in node.gpus.values() if overlap([gpu.card], finding.gpus)]
    return [gpu for gpu in gpus if gpu.card.uuid] or gpus


def _specification(finding: Finding, gpu: Gpu, node: Node) -> Outcome | None:
    match evidence := finding.evidence:
        case e.PowerLimit():
            return _OVER if LIMIT in gpu.values else _UNKNOWN
        case e.AtRest():
            still = finding.cause in at_rest.signs(gpu, node.sees_processes)
            return Outcome(finding) if still else _NO_SIGN
        case e.SlowLink() if pcie.is_outdated(evidence, node):
            return _OVER
    return None


def _hardware(finding: Finding, states: Sequence[GpuState], node: Node, age: float) -> Outcome:
    """No check shows it now, which counts once the readings that it rests on have come."""
    gpus, memory = [state.gpu for state in states], node.thresholds.error_memory
    # Errors stay a finding for a time, and it takes two reads of a counter to see more of them.
    errors = _UNKNOWN if age < memory else Outcome(over_after=min(memory, c.TWO_HEALTH_READS))
    match evidence := finding.evidence:
        case e.Unreadable():
            return _OVER
        case e.FaultReading(name):
            return _OVER if name in gpus[0].values else _UNKNOWN
        case e.FabricDown() | e.FabricHealth():
            return _OVER if all("fabric_state" in gpu.values for gpu in gpus) else _UNKNOWN
        case e.LinkFault() if finding.cause == "link_errors":
            return errors
        case e.LinkFault():
            known = (is_mig(gpu) or any(link.state for link in gpu.links) for gpu in gpus)
            had_none = not any(end.links for end in evidence.ends)
            return _OVER if had_none or all(known) else _UNKNOWN
        case e.ErrorRate():
            was_reset = gpus[0].values.get(CORRECTED_ERRORS, inf) < evidence.errors
            return _OVER if was_reset else errors
        case e.SlowLink():
            slow = pcie.is_slow(states[0], evidence.expected)
            return errors if slow is None else Outcome(finding) if slow else _OVER
        case e.Strays():
            return _strays(evidence, gpus[0])
    return Outcome(finding) if _is_below_own_past(finding, states[0]) else _NO_SIGN


def _strays(evidence: e.Strays, gpu: Gpu) -> Outcome:
    if gpu.processes is None:
        return _UNKNOWN
    left = {one.pid for one in gpu.processes} & {one.pid for one in evidence.processes}
    return Outcome(over_after=c.RECENT_SECONDS) if left else _OVER


def _is_below_own_past(finding: Finding, gpu: GpuState) -> bool:
    """Only the finding remembers the clock that a GPU with no peers once had."""
    earlier = isinstance(finding.evidence, e.Slowdown) and finding.evidence.earlier_clock_hertz
    return gpu.busy >= c.BUSY and gpu.gpu.values.get(CLOCK, inf) < c.SLOW_CLOCK * (earlier or 0)


def _idle(finding: Finding, gpus: Sequence[GpuState], node: Node) -> Outcome:
    holds = [hold for job in node.allocation.jobs if job.id == finding.job_id for hold in job.holds]
    unused = {gpu: [is_unused(gpu, h) for h in holds if h.gpu == gpu.card.key] for gpu in gpus}
    if not any(True in answers for answers in unused.values()):
        in_use = all(answers and None not in answers for answers in unused.values())
        return _OVER if in_use else Outcome(over_after=c.RECENT_SECONDS)
    idle = cards(gpu for gpu, answers in unused.items() if True in answers or None in answers)
    return Outcome(finding._replace(gpus=idle, suspects=idle))


def _hang(finding: Finding, group: Group) -> Outcome:
    if find_standstill(group.members):
        return Outcome(finding)
    if any(gpu.mode == "active" and gpu.mode_samples > 1 for gpu in group.gpus):
        return _OVER
    # Without the job's earlier work to compare with, spinning can pass for very light work.
    busy = [gpu for gpu in group.gpus if not gpu.is_unused and not gpu.gpu.fault]
    if busy and isinstance(evidence := finding.evidence, e.Standstill):
        most = (1 + c.FLAT) * evidence.load.watts
        if all(gpu.mode in ("spinning", "unclear") and gpu.watts <= most for gpu in busy):
            return Outcome(finding)
    return _NO_SIGN


def _holdup(finding: Finding, group: Group) -> Outcome:
    if finding.kind == "waiting":
        if group.waiting.goes_on(group.members):
            return Outcome(finding)
    elif group.holdup and overlap(finding.suspects, cards(group.holdup.suspects)):
        return Outcome(finding)
    if all(gpu.is_unused for gpu in group.gpus):
        return _NO_SIGN
    if finding.cause == "pauses":
        return Outcome(over_after=c.LONG_SECONDS)
    samples = min((gpu.recent.samples for gpu in group.members if gpu.recent), default=inf)
    return Outcome(over_after=c.RECENT_SECONDS) if samples >= c.MIN_SAMPLES else _UNKNOWN
