"""What the looks at a job add up to: a verdict, the ranks in groups, and what is not known."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpumond.detect.constants import STILL
from gpumond.model.text import count, ranges
from gpumond.stacks.look import Look
from gpumond.stacks.queue import listed
from gpumond.stacks.seen import Seen, Task, ranks_seen
from gpumond.wording.ranks import capital, causes_text, place_text, refusal_hint, remedy, who

NAMED = 4  # odd ranks in the verdict
FEWEST_STACKS = 12  # with fewer, no rank's lines differ from its peers' by more than chance
_LONGEST_RANGES = 32
_STATES = {
    "sleeping": "asleep",
    "polling": "waiting for another process or thread",
    "reading": "waiting for a file or a socket",
    "gone": "has exited",
}


class Group(NamedTuple):
    """Ranks that are in one place, or whose loader workers are."""

    where: str
    members: Sequence[Seen]
    tasks: Sequence[Task]

    @property
    def odd(self) -> bool:
        return self.members[0].diagnosis.suspect


class Answer(NamedTuple):
    subject: str  # such as "job 42"
    verdict: str
    advice: str
    ranks: Sequence[Seen]
    groups: Sequence[Group]
    loader_groups: Sequence[Group]
    looks: Sequence[Look]
    unanswered: Mapping[str, str]  # by node, the reason
    unchecked: Sequence[str]

    @property
    def seconds(self) -> float:
        return max((look.rounds[-1].time for look in self.looks if look.rounds), default=0)


def answer(
    subject: str, looks: Sequence[Look], unanswered: Mapping[str, str] = {}, all_nodes: bool = False
) -> Answer:
    """`all_nodes` says that the job has no nodes but those of `looks` and `unanswered`."""
    ranks = ranks_seen(looks)
    groups = _grouped(ranks, lambda one: [one.main])
    absent = _absent(ranks)
    lost = absent if all_nodes and not unanswered else set()
    gaps = list(_gaps(ranks, unanswered, absent - lost))
    told = [one.diagnosis for group in groups for one in group.members if one.diagnosis.cause]
    if ranks:
        verdict = " ".join(filter(None, _verdict(ranks, groups, lost, bool(gaps))))
    else:
        why = "none of its processes was found" if looks else "no node answered"
        verdict = f"Could not look at {subject}: {why}."
    return Answer(
        subject,
        verdict,
        remedy(told[0]) if told else "",
        ranks,
        groups,
        _grouped(ranks, lambda one: one.loaders),
        looks,
        unanswered,
        [*gaps, *(text for look in looks for text in look.unchecked)],
    )


def names(ranks: Sequence[Seen]) -> str:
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


def _grouped(ranks: Sequence[Seen], tasks_of: Callable[[Seen], Sequence[Task]]) -> list[Group]:
    """The odd ones first, then the smaller before the larger, and idle workers last."""
    found: defaultdict[tuple[str, object], list[tuple[Seen, Task]]] = defaultdict(list)
    for one in ranks:
        for task in tasks_of(one):
            alike = one.program, one.diagnosis.suspect, one.diagnosis.cause
            own = task.place.own if task.place else None
            found[_where(task), () if task.idle else (alike, own)].append((one, task))
    groups = [
        Group(where, list({id(one): one for one, _ in pairs}.values()), [t for _, t in pairs])
        for (where, _), pairs in found.items()
    ]
    return sorted(groups, key=lambda one: (one.tasks[0].idle, not one.odd, len(one.members)))


def _where(task: Task) -> str:
    if task.idle:
        return "idle"
    return (task.place and place_text(task.place)) or _STATES.get(task.state, task.state)


def _absent(ranks: Sequence[Seen]) -> set[int]:
    """Ranks that the launcher has started by its own account, and that were not seen."""
    programs = defaultdict(list)
    for one in ranks:
        programs[one.program].append(one)
    absent: set[int] = set()
    for members in programs.values():
        numbers, sizes = {one.diagnosis.rank for one in members}, {one.size for one in members}
        if None not in numbers and len(sizes) == 1:
            absent.update(rank for rank in range(sizes.pop() or 0) if rank not in numbers)
    return absent


def _verdict(
    ranks: Sequence[Seen], groups: Sequence[Group], lost: set[int], has_gaps: bool
) -> Iterator[str]:
    odd = [one.diagnosis for group in groups if group.odd for one in group.members]
    if lost:
        yield f"No process is left of {_numbered('rank', lost)}: look in the job's output for why."
    if odd:
        nodes = listed(list(dict.fromkeys(one.node or "" for one in odd[:NAMED])))
        more = f" and {len(odd) - NAMED} more" * (len(odd) > NAMED)
        verb = "is the odd one" if len(odd) == 1 else "are the odd ones"
        yield f"{capital(who(odd[:NAMED]))} on {nodes}{more} {verb} of {len(ranks)}."
        yield causes_text(odd[:NAMED])
        return
    least = min(one.main.place.share if one.main.place else 0 for one in ranks)
    apart = len({group.where for group in groups}) > 1 and not any(one.program for one in ranks)
    if all(one.main.state == "gone" for one in ranks):
        yield "The ranks exited while they were being looked at."
    elif least >= STILL and apart:
        yield "The ranks stand still in different places, and it is not clear which one is late."
    elif len(ranks) == 1:
        yield "There is one process, so it has no peers to stand out from."
    elif has_gaps:
        yield "No odd rank shows in what could be read, but that was not all."
    elif not lost:
        yield "No odd rank: none stands out from its peers."
    if least == 1 and len(groups) == 1:
        yield f"Every sample was at one line: {groups[0].where}."
    yield causes_text([one.diagnosis for one in ranks if one.diagnosis.cause][:NAMED])


def _gaps(ranks: Sequence[Seen], unanswered: Mapping[str, str], absent: set[int]) -> Iterator[str]:
    for reason in dict.fromkeys(unanswered.values()):
        nodes = [node for node, its in unanswered.items() if its == reason]
        yield f"Nothing from node{'s' * (len(nodes) > 1)} {listed(nodes)}: {reason}."
    if absent:
        yield f"Not seen: {_numbered('rank', absent)}, which may be on other nodes or have exited."
    for refusal in filter(None, dict.fromkeys(one.diagnosis.refusal for one in ranks)):
        refused = [one for one in ranks if one.diagnosis.refusal == refusal]
        yield f"No stack of {names(refused)}. {refusal_hint(refusal)}"
    few = [one for one in ranks if 0 < one.main.stacks < FEWEST_STACKS]
    if few and not any(one.diagnosis.suspect for one in ranks):
        most = count(max(one.main.stacks for one in few), "stack")
        yield f"Only {most} of {names(few)}: too few to show that a rank is slow."
