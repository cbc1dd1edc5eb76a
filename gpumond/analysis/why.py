"""What the samples of a job add up to: a verdict, the ranks in groups, and what is not known."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

from gpumond.analysis.stack_time.groups import TimeGroup, time_groups
from gpumond.analysis.stack_time.log import StackLog
from gpumond.analysis.why_ranks import Process, sampled_ranks
from gpumond.detect.constants import STILL
from gpumond.model.grouping import grouped
from gpumond.model.rank import NodeSamples

FEWEST_STACKS = 12  # with fewer, no rank's lines differ from its peers' by more than chance

Outcome = Literal[
    "unseen",  # no rank was found
    "odd",  # some ranks stand out
    "turns",  # a different rank is late from step to step
    "exited",
    "unmatched",  # who is late depends on which GPU is whose, and that is not known
    "stuck_apart",  # they stand still in different places
    "alone",
    "incomplete",  # none stands out, but not all could be read
    "alike",
]

Group = list[Process]  # ranks, or loader workers, that are in one place


class Answer:
    def __init__(
        self,
        job_id: str,
        nodes: Sequence[NodeSamples],
        unanswered: Mapping[str, str] = {},  # by node, the reason
        all_nodes: bool = False,  # the job has no nodes but these
        node_noun: str = "node",
    ) -> None:
        self.node_noun = node_noun
        self.job_id, self.nodes, self.unanswered = job_id, nodes, unanswered
        self.seconds = max((node.rounds[-1].time for node in nodes if node.rounds), default=0)
        self.nccl = [line for node in nodes for line in node.nccl]
        self.ranks = ranks = list(sampled_ranks(nodes))
        self.groups = _groups(ranks)
        self.loader_groups = _groups(loader for one in ranks for loader in one.loaders)
        self.diagnoses = [one.diagnosis for group in self.groups for one in group]
        self.suspects = [one for one in self.diagnoses if one.suspect]
        # A rank that was not seen has exited, unless it may be on a node that was not read.
        absent = set(_absent(ranks))
        self.lost = absent if all_nodes and not unanswered else set()
        self.not_seen = absent - self.lost
        # Too few stacks cannot clear a rank, which does not matter once another is a suspect.
        few = [one for one in ranks if 0 < one.stacks < FEWEST_STACKS]
        self.undersampled = [] if self.suspects else few
        # The least share of any rank's samples that were in one place.
        self.stillness = min((one.place.share if one.place else 0 for one in ranks), default=0)

    @property
    def outcome(self) -> Outcome:
        if not self.ranks:
            return "unseen"
        if self.suspects:
            return "odd"
        if any(one.may_wait for one in self.ranks):
            return "unmatched"
        if any(one.in_turns for one in self.diagnoses):
            return "turns"
        if all(one.state == "gone" for one in self.ranks):
            return "exited"
        apart = len({_position(group[0]) for group in self.groups}) > 1
        if apart and self.stillness >= STILL and not any(one.program for one in self.ranks):
            return "stuck_apart"
        if len(self.ranks) == 1:
            return "alone"
        refused = any(one.diagnosis.refusal for one in self.ranks)
        has_gaps = self.unanswered or self.not_seen or refused or self.undersampled
        return "incomplete" if has_gaps else "alike"

    def time_groups(self, loaders: bool = True) -> list[TimeGroup]:
        """Where the time went. The odd ranks have groups of their own, and so has each program."""
        kinds = {(r.diagnosis.node, r.pid): (r.program, r.diagnosis.suspect) for r in self.ranks}
        times = []
        for node in self.nodes:
            log = StackLog(node.node, loaders)
            for time, samples in node.rounds:
                log.add(time, samples)
            times += log.result()
        return time_groups(times, lambda one: kinds.get((one.rank.node, one.rank.pid)))


def count_ranks(processes: Iterable[Process]) -> int:
    return len({(one.diagnosis.node, one.diagnosis.pid) for one in processes})


def _groups(processes: Iterable[Process]) -> list[Group]:
    """The odd ones first, then the smaller before the larger, and idle workers last."""

    def likeness(one: Process) -> object:
        own = one.place and one.place.own
        return _position(one), own, one.program, one.diagnosis.suspect, one.diagnosis.cause

    def order(group: Group) -> tuple[bool, bool, int]:
        return group[0].idle, not group[0].diagnosis.suspect, count_ranks(group)

    groups = grouped((None if one.idle else likeness(one), one) for one in processes)
    return sorted(groups.values(), key=order)


def _position(task: Process) -> object:
    """Its function and line, or else its state. A file's folder may differ between nodes."""
    if not (place := task.place) or not (own := place.own):
        return (place and place.callee) or task.state
    function = own.function if place.in_loader else place.callee or own.function
    return function, own.file.rpartition("/")[2], own.line


def _absent(ranks: Sequence[Process]) -> Iterator[int]:
    """Ranks that the launcher has started by its own account, and that were not seen."""
    for members in grouped((one.program, one) for one in ranks).values():
        numbers, sizes = {one.diagnosis.rank for one in members}, {one.size for one in members}
        if None not in numbers and len(sizes) == 1:
            yield from (rank for rank in range(sizes.pop() or 0) if rank not in numbers)
