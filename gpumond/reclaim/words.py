"""The lines that `reclaim` prints, and its letters."""

import textwrap
import time

from gpumond.model.stop import Sign
from gpumond.model.text import abridged, printable, span
from gpumond.reclaim.decide import Case, Decision, Reason
from gpumond.reclaim.records import Letter

DONE = {"cancel": "cancelled", "requeue": "requeued"}
REASONS: dict[Reason, str] = {
    "not_running": "it is {state}",
    "exempt": "it is exempt",
    "no_data": "Prometheus has no data on it from {nodes}",
    "other_nodes": "the scheduler does not list {nodes} for it, or two targets have that name",
    "simulated": "the readings of {nodes} are simulated",
    "not_stopped": "on {nodes} some of its GPUs work, or cannot be judged",
    "stale": "the data from {nodes} is stale, or the clock there is wrong",
    "other_run": "the data from {nodes} is of another run or job with this id",
    "no_finding": "not all its nodes have found it idle yet",
    "no_rule": "no one rule of the policy covers it",
    "writing_unknown": "on {nodes} gpumond cannot see whether it writes a checkpoint",
    "writing": "it may be writing a checkpoint on {nodes} ({signs})",
    "too_soon": "it is too soon for a warning",
    "warn_only": "its owner has been warned, and its rule ends nothing",
    "not_requeueable": "its owner has been warned, but it cannot be requeued",
    "notice": "its owner has been warned, and still has time",
    "stacks": "gpumond-stacks.service has not saved its stacks on {nodes} yet",
    "too_many": "the policy's most_ended for one hour is reached. Many jobs that stop at once "
    "point to the fabric or the file system, so look there",
    "changed": "it changed before the last look",
    "no_newer_data": "no newer data came from {nodes} for the last look",
}
_SIGNS: dict[Sign | None, str] = {
    "disk_sleep": "a thread waited for storage",
    "dirty_pages": "pages waited to be written",
    "disk_writes": "it wrote to a disk",
    "memory_growth": "its memory grew",
    "network": "the node sent data",
}


def line(decision: Decision, outcome: str) -> str:
    job, case = decision.job, decision.case
    state = f", {_trouble(case)} for {span(case.seconds)}" if case else ""
    return f"job {job.name} of {job.user}{state}: {outcome}"


def left_alone(decision: Decision, reason: Reason) -> str:
    stops = decision.case.stops if decision.case else {}
    signs = (_SIGNS.get(stops[node].sign, "") for node in decision.nodes if node in stops)
    facts = {"state": decision.job.state, "nodes": abridged(decision.nodes)}
    return "left alone, as " + REASONS[reason].format(**facts, signs=abridged(signs))


def warning(decision: Decision, case: Case, deadline: float, now: float) -> Letter:
    name = decision.job.name
    subject = f"Job {name} is {_trouble(case)}"
    plan = "Others could use its GPUs. If it will not go on, please cancel it."
    if case.ending:
        subject += f", and will be {DONE[case.ending]}"
        plan = (
            f"Unless its GPUs work again, it will be {DONE[case.ending]} at {_clock(deadline)} or "
            "soon after, and what it has not saved will be lost. If it is meant to be like this, "
            "ask the cluster's operators to exempt it."
        )
    look = f"To see where its processes are, run: gpumond why {name}"
    return _letter(decision, subject, now, _evidence(name, case), plan, look)


def ended(decision: Decision, case: Case, warned_at: float, now: float) -> Letter:
    name, done = decision.job.name, DONE[case.ending or ""]
    then = " It will start again from the top of its script." * (case.ending == "requeue")
    parts = [
        _evidence(name, case),
        f"You were warned at {_clock(warned_at)}, and it has now been {done}.{then}",
    ]
    if nodes := [node for node, stop in case.stops.items() if stop.stacks == "saved"]:
        parts.append(
            f"Its stacks were saved on {abridged(nodes)}. Look for them at the end of its output, "
            "or in a file gpumond-stacks-*.txt beside that."
        )
    parts.append(f"For its history, run: gpumond job {name}")
    return _letter(decision, f"Job {name} was {done}, as it was {_trouble(case)}", now, *parts)


def _trouble(case: Case) -> str:
    return "hung" if case.trouble == "hang" else "idle"


def _evidence(name: str, case: Case) -> str:
    how = "did no work, though some read busy," if case.trouble == "hang" else "were unused"
    return (
        f"The GPUs of your job {name} on {abridged(case.stops)} {how} for at least the last "
        f"{span(case.seconds)}. It shows no sign of writing a checkpoint."
    )


def _letter(decision: Decision, subject: str, now: float, *parts: str) -> Letter:
    text = "\n\n".join(textwrap.fill(printable(part), 76, break_on_hyphens=False) for part in parts)
    return Letter(decision.job.user, printable(subject), text, now)


def _clock(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(at))
