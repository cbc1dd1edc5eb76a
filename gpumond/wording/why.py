"""The sentences of `why`."""

from collections.abc import Iterator, Sequence

from gpumond.analysis.why import Answer, Outcome
from gpumond.analysis.why_ranks import Process
from gpumond.model.grouping import grouped
from gpumond.model.job import parse_launcher_id
from gpumond.model.rank import Refusal
from gpumond.model.text import abridged, count, numbered
from gpumond.wording.ranks import (
    REFUSALS,
    capital,
    causes_text,
    noteworthy,
    place_text,
    remedy,
    turns_text,
    who,
)

NAMED = 4  # ranks in the verdict
_STATES = {
    "sleeping": "asleep",
    "polling": "waiting for another process or thread",
    "reading": "waiting for a file or a socket",
    "gone": "has exited",
}
_OUTCOMES: dict[Outcome, str] = {
    "exited": "The ranks exited while they were being looked at.",
    "unmatched": "It cannot be told which rank is late. Some GPUs spin and others lack work, but "
    "NVML gives the host's pids here, so it is not known which GPU is whose.",
    "stuck_apart": "The ranks stand still in different places, and it is not clear which one is "
    "late.",
    "alone": "There is one process, so it has no peers to stand out from.",
    "incomplete": "No odd rank was found, but the job could not be read in full.",
    "alike": "No odd rank: none stands out from its peers.",
}
_DEBUG = (
    "`kubectl debug POD --target=CONTAINER -c gpumond --profile=general --image=python:3.12-slim "
    "-- sleep 600`"
)
_IN_PODS: dict[Refusal, str] = {
    "yama": f"The node forbids it (kernel.yama.ptrace_scope). For each pod, run {_DEBUG}. If a pod "
    "is not root or Pod Security refuses that, start the job under `gpumond profile`.",
    "permission": f"It runs as another user than `kubectl exec` does. For each pod, run {_DEBUG}.",
    "no_py_spy": "This machine's py-spy is missing or does not run there. Set GPUMOND_PY_SPY to a "
    "Linux build for the pod's architecture, or `pip install py-spy` in the image.",
    "failed": "py-spy could not read a stack in time. Try again, with a longer --timeout.",
}


def subject(answer: Answer) -> str:
    launcher = parse_launcher_id(answer.job_id)
    return f"pid {launcher}" if launcher else f"job {answer.job_id}"


def verdict(answer: Answer) -> str:
    return " ".join(filter(None, _verdict(answer)))


def _verdict(answer: Answer) -> Iterator[str]:
    if (outcome := answer.outcome) == "unseen":
        why = (
            "none of its processes was found" if answer.nodes else f"no {answer.node_noun} answered"
        )
        yield f"Could not look at {subject(answer)}: {why}."
        return
    if answer.lost:
        lost = numbered("rank", answer.lost)
        yield f"No process is left of {lost}: look in the job's output for why."
    if odd := answer.suspects:
        nodes = abridged(one.node or "" for one in odd[:NAMED])
        more = f" and {len(odd) - NAMED} more" * (len(odd) > NAMED)
        verb = "is the odd one" if len(odd) == 1 else "are the odd ones"
        yield f"{capital(who(odd[:NAMED]))} on {nodes}{more} {verb} of {len(answer.ranks)}."
        yield causes_text(odd[:NAMED])
        return
    if outcome == "turns":
        yield f"The ranks take turns to be late. {turns_text(answer.diagnoses)}"
        return
    if not (outcome == "alike" and answer.lost):
        yield _OUTCOMES[outcome]
    if answer.stillness == 1 and len(answer.groups) == 1:
        yield f"Every sample was at one line: {where(answer.ranks[0])}."
    yield causes_text(noteworthy([one.diagnosis for one in answer.ranks])[:NAMED])


def advice(answer: Answer, is_over: bool = False) -> str | None:
    """The next step for the first rank that has a cause."""
    return next(
        (remedy(one, is_over) for one in answer.diagnoses if one.cause or one.in_turns), None
    )


def unchecked(answer: Answer) -> Iterator[str]:
    noun = answer.node_noun
    hints = REFUSALS | _IN_PODS if noun == "pod" else REFUSALS
    for reason, nodes in grouped((why, node) for node, why in answer.unanswered.items()).items():
        yield f"Nothing from {noun}{'s' * (len(nodes) > 1)} {abridged(nodes)}: {reason}."
    if answer.not_seen:
        absent = numbered("rank", answer.not_seen)
        yield f"Not seen: {absent}, which may be on other {noun}s or have exited."
    for refusal in filter(None, dict.fromkeys(one.diagnosis.refusal for one in answer.ranks)):
        refused = [one for one in answer.ranks if one.diagnosis.refusal == refusal]
        yield f"No stack of {names(refused)}. {hints[refusal]}"
    if few := answer.undersampled:
        most = count(max(one.stacks for one in few), "stack")
        yield f"Only {most} of {names(few)}: too few to show that a rank is slow."
    for node in answer.nodes:
        yield from node.unchecked


def where(task: Process) -> str:
    if task.idle:
        return "idle"
    return (task.place and place_text(task.place)) or _STATES.get(task.state, task.state)


def names(ranks: Sequence[Process]) -> str:
    """ranks 0-3, 7; short even for a thousand scattered ones"""
    numbers = [one.diagnosis.rank for one in ranks if one.diagnosis.rank is not None]
    if len(numbers) == len(ranks):
        return numbered("rank", numbers)
    return numbered("pid", [one.diagnosis.pid for one in ranks])
