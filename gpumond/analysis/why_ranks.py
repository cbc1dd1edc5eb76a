"""Each rank of a job as the nodes saw it, with its diagnosis."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gpumond.detect.constants import RANK_GAP, SPINNING
from gpumond.detect.ranks.history import RankHistory
from gpumond.detect.ranks.places import Spot, spot_with_path
from gpumond.model.grouping import grouped
from gpumond.model.rank import Diagnosis, NodeSamples, Place, RankSample, Stack, TaskSample

Busy = dict[tuple[str | None, int], float]  # by node and pid, the utilization of a rank's GPU


class Process(NamedTuple):
    """What a rank, or one of its loader workers, was mostly doing."""

    diagnosis: Diagnosis  # of the rank
    program: str  # which one, if the job runs several that each number their ranks
    pid: int
    state: str
    cpu_ratio: float | None = None  # of one CPU
    stacks: int = 0
    stack: Stack | None = None
    place: Place | None = None
    idle: bool = False  # a loader worker with no batch to make
    loaders: Sequence["Process"] = ()
    size: int | None = None  # how many ranks it was started with
    may_wait: bool = False  # it stands out, but its GPU is not known and may show that it waits


def sampled_ranks(nodes: Sequence[NodeSamples]) -> Iterator[Process]:
    by_name = {node.node: node for node in nodes}
    series = grouped(
        ((node.node, sample.main.pid), (time, sample._replace(node=node.node)))
        for node in nodes
        for time, samples in node.rounds
        for sample in samples
    )
    busy: Busy = {(n.node, pid): ratio for n in nodes for pid, ratio in n.gpu_busy.items()}
    for program, members in _programs([its[0][1] for its in series.values()], by_name).items():
        history = RankHistory()
        timed = (pair for one in members for pair in series[one.node or "", one.main.pid])
        sweeps = grouped(((time, sample.node or ""), sample) for time, sample in timed)
        for time, name in sorted(sweeps):
            history.add(time, sweeps[time, name])
        diagnoses = history.diagnose(gpu_busy=busy)
        doubted = _may_be_waiting(history, diagnoses, busy, by_name)
        for found in diagnoses:
            if may_wait := found in doubted:
                found = found._replace(suspect=False, cause=None, shortage=None, waited=0)
            node, pid = by_name[found.node or ""], found.pid
            refusal = None if found.exited else found.refusal
            diagnosis = found._replace(gpu=node.cards.get(pid), refusal=refusal)
            tasks = grouped(
                (task.pid, (time, task))
                for time, sample in series[node.node, pid]
                for task in (sample.main, *sample.loaders)
            )
            main, *loaders = (_process(diagnosis, program, its) for its in tasks.values())
            yield main._replace(loaders=loaders, size=node.sizes.get(pid), may_wait=may_wait)


def _may_be_waiting(
    history: RankHistory, ranks: Sequence[Diagnosis], busy: Busy, nodes: dict[str, NodeSamples]
) -> list[Diagnosis]:
    """The suspects that would be cleared if theirs were the busiest of the unmatched GPUs."""
    suspects = [one for one in ranks if one.suspect]
    unmatched = [ratio for node in nodes.values() for ratio in node.unmatched_busy]
    quiet = sum(ratio <= SPINNING - RANK_GAP for ratio in (*busy.values(), *unmatched))
    # A late rank's GPU is quiet, so only more quiet GPUs than suspects call for other suspects.
    if not suspects or not unmatched or quiet <= len(suspects):
        return []
    assumed: Busy = {
        (one.node, one.pid): max(ratios) if one.suspect else min(ratios)
        for one in ranks
        if (ratios := nodes[one.node or ""].unmatched_busy)
    }
    still = {(r.node, r.pid) for r in history.diagnose(gpu_busy=assumed | busy) if r.suspect}
    return [one for one in suspects if (one.node, one.pid) not in still]


def _programs(
    ranks: list[RankSample], nodes: dict[str, NodeSamples]
) -> dict[str, list[RankSample]]:
    """Only ranks of one program are compared. A rank number that occurs twice shows a second."""

    def step(one: RankSample) -> str:
        return f"step {nodes[one.node or ''].steps.get(one.main.pid) or 'batch'}"

    names: tuple[Callable[[RankSample], str], ...] = (
        lambda one: step(one) if one.rank is None else "",
        step,
        lambda one: f"launcher {one.parent} on {one.node}",
    )
    for name in names:
        numbered = [(name(one), one.rank) for one in ranks if one.rank is not None]
        if len(numbered) == len(set(numbered)):
            break
    programs = grouped((name(one), one) for one in ranks)
    return programs if len(programs) > 1 else {"": ranks}


def _process(rank: Diagnosis, program: str, timed: list[tuple[float, TaskSample]]) -> Process:
    """With its latest stack at the place in the diagnosis, or else where it was most."""
    _, last = timed[-1]
    if last.state == "gone":
        return Process(rank, program, last.pid, "gone")
    [(state, _)] = Counter(_state(task) for _, task in timed).most_common(1)
    used = [(time, task.cpu_seconds) for time, task in timed if task.cpu_seconds is not None]
    cpu = (used[-1][1] - used[0][1]) / (used[-1][0] - used[0][0]) if len(used) > 1 else None
    stacks = [(spot_with_path(task.stack), task.stack) for _, task in timed if task.stack]
    if not stacks:
        return Process(rank, program, last.pid, state, cpu)
    in_loader = last.pid != rank.pid
    is_own = rank.place and not (in_loader or rank.place.in_loader or rank.place.in_thread)
    place = rank.place if is_own else None
    spots, latest = Counter(spot for spot, _ in stacks).most_common(), dict(stacks)
    there = (spot for spot, _ in spots if place and _is_at(place, spot, latest[spot]))
    spot = next(there, spots[0][0])
    times = sum(n for other, n in spots if other[:2] == spot[:2])
    place = place or spot.place(times / len(stacks), in_loader)
    stack, idle = latest[spot], in_loader and spot.activity == "idle"
    return Process(rank, program, last.pid, state, cpu, len(stacks), stack, place, idle)


def _is_at(place: Place, spot: Spot, stack: Stack) -> bool:
    return place.own in (spot.own, *stack) and place.callee in (None, *spot.path)


def _state(task: TaskSample) -> str:
    if task.state == "disk" or task.reading:
        return "reading"
    return "polling" if task.polling else task.state
