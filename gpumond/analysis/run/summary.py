"""Folds a node's frames and verdicts into a summary, in memory that does not grow with the run."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from gpumond.analysis.run.findings import FindingLog, Holdup, UncheckedLog
from gpumond.analysis.run.gpu_summary import GpuSummary
from gpumond.analysis.run.names import GpuRef, name_jobs
from gpumond.analysis.run.ranks import RankLog
from gpumond.analysis.stack_time.groups import TimeGroup, time_groups
from gpumond.model.finding import IMBALANCES, Finding, Unchecked, Verdict
from gpumond.model.job import Allocation
from gpumond.model.snapshot import Frame, Origin

MAX_PHASES, OTHER_PHASES = 100, "(other phases)"
MAX_SPANS = 1000  # for the charts; beyond that, the longest are kept
MAX_FINDINGS = 200


class Span(NamedTuple):
    phase: str
    start: float
    end: float


class _Stretch(NamedTuple):
    phase: str | None
    gpu_phases: Mapping[str, str | None]


class Phases:
    """When a run, and each of its GPUs, was in which of the phases that it marked."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self._seen: set[str] = set()
        # The stretches whose readings are still in open buckets, and when each ended.
        self._stretches: list[_Stretch] = []
        self._ends: list[float] = []

    def add(self, frame: Frame) -> None:
        """The time since the frame before belongs to this one's phases."""
        time, phase = frame.time, self._counted(frame.phase)
        own = {key: self._counted(name or None) for key, name in frame.gpu_phases.items()}
        last = self._stretches[-1] if self._stretches else None
        if phase is not None and last and phase == last.phase:
            self.spans[-1] = self.spans[-1]._replace(end=time)
        elif phase is not None:
            if len(self.spans) == MAX_SPANS:
                self.spans.sort(key=lambda span: span.start - span.end)
                del self.spans[MAX_SPANS // 2 :]
            self.spans.append(Span(phase, self._ends[-1] if self._ends else time, time))
        if last == (phase, own):
            self._ends[-1] = time
        else:
            self._stretches.append(_Stretch(phase, own))
            self._ends.append(time)

    @property
    def is_one(self) -> bool:
        """Whether no phase has changed in the time that is not yet forgotten."""
        return len(self._stretches) == 1

    def at(self, key: str, time: float) -> str | None:
        """A GPU with no process of its own is in the run's phase."""
        phase, own = self._stretches[bisect_left(self._ends, time, hi=len(self._ends) - 1)]
        return own.get(key, phase)

    def forget(self, until: float) -> None:
        over = bisect_right(self._ends, until, hi=len(self._ends) - 1)
        del self._stretches[:over], self._ends[:over]

    def _counted(self, phase: str | None) -> str | None:
        if phase is None or phase in self._seen:
            return phase
        if len(self._seen) == MAX_PHASES:
            return OTHER_PHASES
        self._seen.add(phase)
        return phase


class Summary(NamedTuple):
    origins: tuple[Origin, ...] = ()  # one for each node
    start: float | None = None
    end: float | None = None
    gpus: tuple[GpuSummary, ...] = ()
    spans: tuple[Span, ...] = ()
    findings: tuple[tuple[str | None, Finding], ...] = ()  # each with its node
    findings_left_out: int = 0
    holdups: tuple[Holdup, ...] = ()
    hangs: tuple[Holdup, ...] = ()
    unchecked: tuple[tuple[str | None, Unchecked], ...] = ()  # each with its node
    ranks: tuple[RankLog, ...] = ()  # one for each node
    unseen: tuple[str, ...] = ()  # what the source of the history lacks, in sentences
    clock_offsets: tuple[Callable[[float], float], ...] = ()  # each file's Remarks.clock_offset
    waits: tuple[Holdup, ...] = ()  # of the `waiting` findings, which have no suspects
    readings: Mapping[GpuRef, Collection[str]] = {}  # the names of what each GPU gave
    unproven: tuple[Holdup, ...] = ()  # that the detector suspected, and did not prove
    all_nodes: bool = False  # it covers all of the job's nodes, as Prometheus does

    def time_groups(self) -> list[TimeGroup]:
        return time_groups(times for log in self.ranks for times in log.stacks.result())


class Summarizer:
    """Frames give the phases and the jobs. All else comes from the detector's verdicts."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._ref = partial(GpuRef, origin.node)
        self._start: float | None = None
        self._end: float | None = None
        self._gpus: dict[str, GpuSummary] = {}
        self._phases, self._ranks = Phases(), RankLog(origin.node)
        self._findings, self._unchecked = FindingLog(MAX_FINDINGS), UncheckedLog()
        self._allocation = Allocation()
        self._jobs: dict[str, str] = {}  # by Card.key
        self._faulty: set[str] = set()
        self._readings: dict[str, set[str]] = defaultdict(set)  # by Card.key

    def add_frame(self, frame: Frame) -> None:
        self._start = frame.time if self._start is None else self._start
        self._end = frame.time
        self._phases.add(frame)
        self._ranks.add(frame)
        if not self._gpus and not frame.gpus:
            self._phases.forget(frame.time)  # no bucket will need these times
        if frame.allocation != self._allocation:
            self._allocation = frame.allocation
            for name, job in name_jobs(self._origin.node, frame.allocation):
                self._jobs.update((hold.gpu, name) for hold in job.holds)
        if self._origin.command:
            self._faulty.update(g.card.key for g in frame.gpus if g.fault not in (None, "denied"))

    def add_verdict(self, time: float, verdict: Verdict) -> None:
        """May be called any time after the verdict's frame, and last with that of `finish`."""
        if not verdict.buckets:
            return
        self._findings.add(time, verdict)
        self._unchecked.add(verdict)
        for bucket in verdict.buckets:
            key = bucket.card.key
            if key not in self._gpus:
                self._gpus[key] = GpuSummary(self._ref(bucket.card))
            self._gpus[key].add(time, bucket, partial(self._phases.at, key), self._phases.is_one)
            self._readings[key].update(*bucket.readings[-1:])
        self._phases.forget(time)

    def result(self) -> Summary:
        node, keys = self._origin.node, self._reported_gpus()
        gpus = [self._gpus[key].finish(self._jobs.get(key)) for key in keys]
        findings = [f for f in self._findings.findings() if any(c.key in keys for c in f.gpus)]
        return Summary(
            (self._origin,),
            self._start,
            self._end,
            tuple(sorted(gpus, key=lambda gpu: gpu.ref.card.index)),
            tuple(self._phases.spans),
            tuple((node, finding) for finding in findings),
            self._findings.left_out,
            self._findings.holdups(IMBALANCES, self._ref),
            self._findings.holdups(["hang"], self._ref),
            tuple(self._unchecked_of(keys)),
            (self._ranks,),
            unproven=self._findings.unproven(self._ref),
            waits=self._findings.holdups(["waiting"], self._ref),
            readings={self._gpus[key].ref: self._readings[key] for key in keys},
        )

    def _reported_gpus(self) -> Collection[str]:
        """A profile also records the free GPUs, in case the program turns to them.

        They are left out, except for unreadable ones, which may have been used.
        """
        if self._origin.command and self._gpus.keys() & self._jobs:
            return self._gpus.keys() & {*self._jobs, *self._faulty}
        return self._gpus.keys()

    def _unchecked_of(self, keys: Collection[str]) -> Iterator[tuple[str | None, Unchecked]]:
        for unchecked in self._unchecked.result():
            gpus = tuple(card for card in unchecked.gpus if card.key in keys)
            if gpus or not unchecked.gpus:
                yield self._origin.node, unchecked._replace(gpus=gpus)
