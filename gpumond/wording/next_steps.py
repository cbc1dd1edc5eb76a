"""Picks the catalogue's step for a finding, and adds the way to the line of code."""

from collections.abc import Sequence
from typing import NamedTuple

from gpumond.model import evidence as e
from gpumond.model.finding import HELD_UP, Finding
from gpumond.model.gpu import Card
from gpumond.model.port import PortFault
from gpumond.model.rank import Diagnosis, Refusal
from gpumond.model.text import printable
from gpumond.model.workload import HIDDEN, is_workload
from gpumond.model.xids import cause_of, explain
from gpumond.wording.catalogue import CAUSES, RESUBMIT, XID_STEPS, about, step
from gpumond.wording.hardware import names
from gpumond.wording.ranks import noteworthy, refused, remedy, who

_BY_RECOVERY: dict[float, str] = {
    2: "reboot_needed",
    5: "imex_recovery",
    6: "bus_reset_needed",
    7: "host_reboot_needed",
}
_CHECKPOINT = "A checkpoint that takes this long looks the same, so see whether files are growing."
_SHOWN = 3  # remedies


class Situation(NamedTuple):
    """What the step for a stall or a hang depends on, whether it is a finding or advice."""

    suspects: str  # their names; empty if there are none
    processes: Sequence[Diagnosis] = ()
    is_over: bool = True
    job_id: str | None = None
    launcher: int | None = None
    all_nodes: bool = False  # whether all of the job's nodes have been compared


def next_step(finding: Finding, owner: bool = False, over: bool = False) -> str:
    """The job's `owner` can neither drain a node nor reset a GPU.

    If the run is `over`, the next step cannot be to look at its processes.
    """
    kind, cause, suspects = finding.kind, finding.cause, finding.suspects or finding.gpus
    cause = "wrong_pod" if cause == "wrong_gpu" and is_workload(finding.job_id) else cause
    if owner and kind in ("gpu_fault", "nvlink_degraded", "sensor_fault", "network_fault"):
        fatal = (kind == "gpu_fault" and finding.severity == "critical") or cause == "ecc"
        return about(RESUBMIT, suspects) if fatal else step(kind, cause, suspects, owner)
    if finding.ports and kind == "hang":
        return step(kind, "port", suspects, owner)
    match evidence := finding.evidence:
        case e.Recalled():
            return evidence.advice
        case e.Scraped(xid) | e.XidCount(xid) if xid is not None:
            return xid_step(xid, suspects, cause)
        case PortFault(port, why) if why in CAUSES:
            return about(CAUSES[why].step, suspects, port=port)
        case e.FaultReading("recovery_action", action):
            cause = _BY_RECOVERY.get(action, "reset_needed")
        case e.FaultReading("page_retirement_pending"):
            cause = "retirement_pending"
        case e.Unused() if evidence.memory_bytes:
            return _with_ranks(CAUSES["loaded"].step, _situation(finding, over))
        case _ if kind in HELD_UP:
            return held_up_step(kind, cause, _situation(finding, over), suspects, owner)
    return step(kind, cause, suspects)


def xid_step(code: int, gpus: Sequence[Card], cause: str | None = None) -> str:
    """A code's own step holds only while its finding has the usual `cause`."""
    usual = cause_of(code, explain(code).action)
    if cause != usual and cause in CAUSES:
        return about(CAUSES[cause].step, gpus)
    return about(XID_STEPS.get(code) or CAUSES[usual].step, gpus)


def held_up_step(
    kind: str, cause: str | None, case: Situation, gpus: Sequence[Card] = (), owner: bool = True
) -> str:
    """The one step for a stall or a hang. An operator's step needs the suspect `gpus`."""
    general = step(kind, cause, gpus, owner, case.suspects)
    if kind == "hang":
        general = _hang(general, case)
    elif not (cause or case.suspects or case.all_nodes):
        general = f"{_other_nodes(case)} {general}"
    elif cause not in (None, "host_stall", "turns"):
        return with_refusal(general, case.processes)  # the cause is not on the host
    return _with_ranks(general, case)


def remedies(processes: Sequence[Diagnosis], is_over: bool) -> str:
    """Empty where the ranks show no cause."""
    steps = dict.fromkeys(remedy(one, is_over) for one in noteworthy(processes) if one.cause)
    return " ".join(list(steps)[:_SHOWN])


def refusal_among(processes: Sequence[Diagnosis]) -> Refusal | None:
    """Why the ranks that matter have no stacks, if these were asked for."""
    told = noteworthy(processes) or processes
    return next((one.refusal for one in told if one.refusal and _lacks_line(one)), None)


def _lacks_line(process: Diagnosis) -> bool:
    return not process.place and process.cause not in ("gone", "stopped")


def with_refusal(advice: str, processes: Sequence[Diagnosis]) -> str:
    return f"{advice} {refused(refusal)}" if (refusal := refusal_among(processes)) else advice


def _situation(finding: Finding, over: bool) -> Situation:
    processes, scraped = finding.processes, isinstance(finding.evidence, e.Scraped)
    exited = bool(processes) and all(one.exited for one in processes)
    is_over = over or scraped or exited or finding.end is not None
    suspects = names(finding.suspects) if finding.suspects else ""
    return Situation(suspects, processes, is_over, finding.job_id, finding.launcher, scraped)


def _with_ranks(general: str, case: Situation) -> str:
    """A cause on the host replaces the general step. Where no line is known, says how to get it."""
    advice = remedies(case.processes, case.is_over) or general
    told = noteworthy(case.processes) or case.processes
    if refusal_among(case.processes) or (told and not any(map(_lacks_line, told))):
        return with_refusal(advice, case.processes)
    if case.is_over:
        return f"{advice} Under `gpumond profile`, the next run records each rank's line of code."
    job = f"--pid {case.launcher}" if case.launcher else printable(case.job_id or "")
    job = "NAMESPACE/NAME" if job.startswith(HIDDEN) else job
    command = f"gpumond why {job}".strip()
    if any(one.restricted for one in told):
        lacking = "the cause and " * any(one.cause is None for one in told)
        return (
            f"{advice} This is all that another user may read: run by the job's owner, "
            f"`{command}` adds {lacking}the line of code."
        )
    return f"{advice} Run by the job's owner, `{command}` shows each rank's line of code."


def _other_nodes(case: Situation) -> str:
    if case.launcher:  # without a scheduler, nothing ties the job to other nodes
        return "If the job has other nodes, a rank there may be late."
    return (
        f"`gpumond job {printable(case.job_id or 'JOB')}` shows whether a GPU on another node is "
        "late, and so does one `gpumond report` of all the nodes' files."
    )


def _hang(general: str, case: Situation) -> str:
    late = [one for one in case.processes if one.suspect]
    calls = {one.place.callee for one in case.processes if one.place and one.place.collective}
    if not late and len(calls) > 1:
        return CAUSES["split_collectives"].step
    lead = "No GPU here stands out: it may be another node's."
    if case.all_nodes:
        lead = "No GPU stands out on any of the job's nodes."
    if late or case.suspects:
        lead = f"Look at {who(late) if late else f'the rank on {case.suspects}'} first."
    return f"{lead} {general}" if case.is_over else f"{lead} {_CHECKPOINT} {general}"
