"""Each rank of a job as the nodes saw it, with its diagnosis."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpumond.detect.ranks import RankHistory
from gpumond.detect.ranks.places import spot_of
from gpumond.model.node_samples import NodeSamples
from gpumond.model.rank import Diagnosis, Place, RankSample, Stack, TaskSample


class ProcessState(NamedTuple):
    """What a process was mostly doing."""

    pid: int
    state: str
    cpu_ratio: float | None  # of one CPU
    stacks: int
    stack: Stack | None = None
    place: Place | None = None
    idle: bool = False  # a loader worker with no batch to make


class RankResult(NamedTuple):
    diagnosis: Diagnosis
    main: ProcessState
    loaders: tuple[ProcessState, ...]
    program: str  # which one, if the job runs several that each number their ranks
    size: int | None  # how many ranks it was started with


class _Series(NamedTuple):
    look: NodeSamples
    times: list[float]
    samples: list[RankSample]

    @property
    def first(self) -> RankSample:
        return self.samples[0]

    @property
    def step(self) -> str:
        return f"step {self.look.steps.get(self.first.main.pid) or 'batch'}"


def rank_results(looks: Sequence[NodeSamples]) -> list[RankResult]:
    series: dict[tuple[str, int], _Series] = {}
    for look in looks:
        for time, samples in look.rounds:
            for sample in samples:
                its = series.setdefault((look.node, sample.main.pid), _Series(look, [], []))
                its.times.append(time)
                its.samples.append(sample._replace(node=look.node))
    seen = []
    for program, members in _programs(list(series.values())).items():
        history = RankHistory()
        timed = (pair for one in members for pair in zip(one.times, one.samples, strict=True))
        for time, sample in sorted(timed, key=lambda pair: pair[0]):
            history.add(time, [sample])
        for diagnosis in history.diagnose():
            seen.append(_seen(diagnosis, series[diagnosis.node or "", diagnosis.pid], program))
    return seen


def _programs(series: list[_Series]) -> dict[str, list[_Series]]:
    """Only ranks of one program are compared. A rank number that occurs twice shows a second."""
    names: tuple[Callable[[_Series], str], ...] = (
        lambda one: "" if one.first.rank is not None else one.step,
        lambda one: one.step,
        lambda one: f"launcher {one.first.parent} on {one.look.node}",
    )
    for name in names:
        programs = defaultdict(list)
        for one in series:
            programs[name(one)].append(one)
        numbered = [(name(one), one.first.rank) for one in series if one.first.rank is not None]
        if len(numbered) == len(set(numbered)):
            break
    return programs if len(programs) > 1 else {"": series}


def _seen(diagnosis: Diagnosis, series: _Series, program: str) -> RankResult:
    tasks = defaultdict(list)
    for time, sample in zip(series.times, series.samples, strict=True):
        for task in sample.main, *sample.loaders:
            tasks[task.pid].append((time, task))
    place = diagnosis.place
    main = _task(tasks.pop(diagnosis.pid), place if place and not place.in_loader else None, False)
    loaders = tuple(_task(its, None, True) for its in tasks.values())
    refusal = None if diagnosis.exited else diagnosis.refusal
    diagnosis = diagnosis._replace(gpu=series.look.cards.get(diagnosis.pid), refusal=refusal)
    return RankResult(diagnosis, main, loaders, program, series.look.sizes.get(diagnosis.pid))


def _task(
    timed: list[tuple[float, TaskSample]], place: Place | None, in_loader: bool
) -> ProcessState:
    """With its latest stack at `place`, or else at the place where it was most."""
    last = timed[-1][1]
    states = Counter(_state(task) for _, task in timed)
    state = "gone" if last.state == "gone" else states.most_common(1)[0][0]
    used = [(time, task.cpu_seconds) for time, task in timed if task.cpu_seconds is not None]
    cpu = (used[-1][1] - used[0][1]) / (used[-1][0] - used[0][0]) if len(used) > 1 else None
    stacks = [(spot_of(task.stack), task.stack) for _, task in timed if task.stack]
    if not stacks or state == "gone":
        return ProcessState(last.pid, state, None if state == "gone" else cpu, 0)
    spots = Counter(spot for spot, _ in stacks).most_common()
    there = (pair for pair in spots if place and pair[0][:2] == (place.own, place.callee))
    spot, times = next(there, spots[0])
    place = place or spot.place(times / len(stacks), in_loader)
    return ProcessState(
        last.pid,
        state,
        cpu,
        len(stacks),
        dict(stacks)[spot],
        place,
        in_loader and spot.activity == "idle",
    )


def _state(task: TaskSample) -> str:
    if task.state == "disk" or task.reading:
        return "reading"
    return "polling" if task.polling else task.state
