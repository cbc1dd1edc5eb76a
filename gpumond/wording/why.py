"""The sentences of `why`."""

from collections.abc import Iterable, Iterator, Sequence

from gpumond.analysis.why import Answer, Outcome, RankGroup
from gpumond.analysis.why_ranks import RankResult
from gpumond.model.text import abridged, count, ranges
from gpumond.wording.ranks import capital, causes_text, place_text, refusal_hint, remedy, who

NAMED = 4  # ranks in the verdict
_LONGEST_RANGES = 32
_STATES = {
    "sleeping": "asleep",
    "polling": "waiting for another process or thread",
    "reading": "waiting for a file or a socket",
    "gone": "has exited",
}
_OUTCOMES: dict[Outcome, str] = {
    "exited": "The ranks exited while they were being looked at.",
    "stuck_apart": "The ranks stand still in different places, and it is not clear which one is "
    "late.",
    "alone": "There is one process, so it has no peers to stand out from.",
    "incomplete": "No odd rank was found, but the job could not be read in full.",
    "alike": "No odd rank: none stands out from its peers.",
}


def subject(answer: Answer) -> str:
    return f"pid {answer.launcher}" if answer.launcher else f"job {answer.job_id}"


def verdict(answer: Answer) -> str:
    return " ".join(filter(None, _verdict(answer)))


def _verdict(answer: Answer) -> Iterator[str]:
    if (outcome := answer.outcome) == "unseen":
        why = "none of its processes was found" if answer.nodes else "no node answered"
        yield f"Could not look at {subject(answer)}: {why}."
        return
    if answer.lost:
        lost = _numbered("rank", answer.lost)
        yield f"No process is left of {lost}: look in the job's output for why."
    if outcome == "odd":
        odd = [one for one in answer.diagnoses if one.suspect]
        nodes = abridged(one.node or "" for one in odd[:NAMED])
        more = f" and {len(odd) - NAMED} more" * (len(odd) > NAMED)
        verb = "is the odd one" if len(odd) == 1 else "are the odd ones"
        yield f"{capital(who(odd[:NAMED]))} on {nodes}{more} {verb} of {len(answer.ranks)}."
        yield causes_text(odd[:NAMED])
        return
    if not (outcome == "alike" and answer.lost):
        yield _OUTCOMES[outcome]
    if answer.stillness == 1 and len(answer.groups) == 1:
        yield f"Every sample was at one line: {where(answer.groups[0])}."
    yield causes_text([one.diagnosis for one in answer.ranks if one.diagnosis.cause][:NAMED])


def advice(answer: Answer, is_over: bool = False) -> str | None:
    """The next step for the first rank that has a cause."""
    return next((remedy(one, is_over) for one in answer.diagnoses if one.cause), None)


def unchecked(answer: Answer) -> Iterator[str]:
    for reason in dict.fromkeys(answer.unanswered.values()):
        nodes = [node for node, its in answer.unanswered.items() if its == reason]
        yield f"Nothing from node{'s' * (len(nodes) > 1)} {abridged(nodes)}: {reason}."
    if answer.not_seen:
        absent = _numbered("rank", answer.not_seen)
        yield f"Not seen: {absent}, which may be on other nodes or have exited."
    for refusal in filter(None, dict.fromkeys(one.diagnosis.refusal for one in answer.ranks)):
        refused = [one for one in answer.ranks if one.diagnosis.refusal == refusal]
        yield f"No stack of {names(refused)}. {refusal_hint(refusal)}"
    if few := answer.undersampled:
        most = count(max(one.main.stacks for one in few), "stack")
        yield f"Only {most} of {names(few)}: too few to show that a rank is slow."
    for node in answer.nodes:
        yield from node.unchecked


def where(group: RankGroup) -> str:
    if (task := group.tasks[0]).idle:
        return "idle"
    return (task.place and place_text(task.place)) or _STATES.get(task.state, task.state)


def names(ranks: Sequence[RankResult]) -> str:
    """ranks 0-3, 7; short even for a thousand scattered ones"""
    numbers = [one.diagnosis.rank for one in ranks if one.diagnosis.rank is not None]
    if len(numbers) == len(ranks):
        return _numbered("rank", numbers)
    return _numbered("pid", [one.diagnosis.pid for one in ranks])


def _numbered(noun: str, numbers: Iterable[int]) -> str:
    distinct = set(numbers)
    text = ranges(distinct)
    if len(text) > _LONGEST_RANGES:
        text = f"{text[:_LONGEST_RANGES].rpartition(',')[0]}, ... ({len(distinct)} in all)"
    return f"{noun}{'s' * (len(distinct) > 1)} {text}"
