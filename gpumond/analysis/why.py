"""What the samples of a job add up to: a verdict, the ranks in groups, and what is not known."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from gpumond.analysis.why_ranks import ProcessState, RankResult, rank_results
from gpumond.detect.constants import STILL
from gpumond.model.node_samples import NodeSamples
from gpumond.model.rank import Diagnosis

FEWEST_STACKS = 12  # with fewer, no rank's lines differ from its peers' by more than chance

Outcome = Literal[
    "unseen",  # no rank was found
    "odd",  # some ranks stand out
    "exited",
    "stuck_apart",  # they stand still in different places
    "alone",
    "incomplete",  # none stands out, but not all could be read
    "alike",
]


class RankGroup(NamedTuple):
    """Ranks that are in one place, or whose loader workers are."""

    members: Sequence[RankResult]
    tasks: Sequence[ProcessState]

    @property
    def odd(self) -> bool:
        return self.members[0].diagnosis.suspect


class Answer(NamedTuple):
    job_id: str
    launcher: int | None  # as Job.launcher
    ranks: Sequence[RankResult]
    groups: Sequence[RankGroup]
    loader_groups: Sequence[RankGroup]
    nodes: Sequence[NodeSamples]
    unanswered: Mapping[str, str]  # by node, the reason
    lost: set[int]  # ranks that were started, and are on none of the job's nodes
    not_seen: set[int]  # ranks that were started, and may be on nodes that were not read

    @property
    def seconds(self) -> float:
        return max((node.rounds[-1].time for node in self.nodes if node.rounds), default=0)

    @property
    def diagnoses(self) -> list[Diagnosis]:
        """In the order of the groups."""
        return [one.diagnosis for group in self.groups for one in group.members]

    @property
    def undersampled(self) -> list[RankResult]:
        """Ranks with too few stacks to be cleared. They do not matter once one is a suspect."""
        if any(group.odd for group in self.groups):
            return []
        return [one for one in self.ranks if 0 < one.main.stacks < FEWEST_STACKS]

    @property
    def stillness(self) -> float:
        """The least share of any rank's samples that were in one place."""
        return min(one.main.place.share if one.main.place else 0 for one in self.ranks)

    @property
    def outcome(self) -> Outcome:
        if not self.ranks:
            return "unseen"
        if any(group.odd for group in self.groups):
            return "odd"
        if all(one.main.state == "gone" for one in self.ranks):
            return "exited"
        apart = len({_position(group.tasks[0]) for group in self.groups}) > 1
        if apart and self.stillness >= STILL and not any(one.program for one in self.ranks):
            return "stuck_apart"
        if len(self.ranks) == 1:
            return "alone"
        refused = any(one.diagnosis.refusal for one in self.ranks)
        has_gaps = self.unanswered or self.not_seen or refused or self.undersampled
        return "incomplete" if has_gaps else "alike"


def answer(
    job_id: str,
    nodes: Sequence[NodeSamples],
    unanswered: Mapping[str, str] = {},
    all_nodes: bool = False,
    launcher: int | None = None,
) -> Answer:
    """`all_nodes` says that the job has no nodes but those of `nodes` and `unanswered`."""
    ranks = rank_results(nodes)
    groups, loaders = _grouped(ranks, lambda r: [r.main]), _grouped(ranks, lambda r: r.loaders)
    absent = _absent(ranks)
    lost = absent if all_nodes and not unanswered else set()
    return Answer(job_id, launcher, ranks, groups, loaders, nodes, unanswered, lost, absent - lost)


def _grouped(
    ranks: Sequence[RankResult], tasks_of: Callable[[RankResult], Sequence[ProcessState]]
) -> list[RankGroup]:
    """The odd ones first, then the smaller before the larger, and idle workers last."""
    found: defaultdict[object, list[tuple[RankResult, ProcessState]]] = defaultdict(list)
    for one in ranks:
        for task in tasks_of(one):
            alike = one.program, one.diagnosis.suspect, one.diagnosis.cause
            own = task.place.own if task.place else None
            found[None if task.idle else (_position(task), alike, own)].append((one, task))
    groups = [
        RankGroup(list({id(one): one for one, _ in pairs}.values()), [task for _, task in pairs])
        for pairs in found.values()
    ]
    return sorted(groups, key=lambda one: (one.tasks[0].idle, not one.odd, len(one.members)))


def _position(task: ProcessState) -> object:
    """Its function and line, or else its state. A file's folder may differ between nodes."""
    if not (place := task.place) or not (own := place.own):
        return (place and place.callee) or task.state
    function = own.function if place.in_loader else place.callee or own.function
    return function, own.file.rpartition("/")[2], own.line


def _absent(ranks: Sequence[RankResult]) -> set[int]:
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
