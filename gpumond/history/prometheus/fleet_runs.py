"""Follows each job's counters on each node, and counts what they gain inside the window.

increase() is of no use here. Prometheus's misses what a series counted before its first scrape,
which is most of a short job, and extrapolates; VictoriaMetrics's guesses in other ways.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpumond.history.prometheus.counters import unaccounted, unmeasured_under_mig
from gpumond.history.prometheus.fleet_nodes import Node, Place
from gpumond.model.grouping import grouped
from gpumond.model.job import parse_launcher_id
from gpumond.model.split import TimeSplit

# The kind given to a suspect that only the recording rules saw, by comparing nodes.
ACROSS_NODES = "across_nodes"

Owner = tuple[str, str]  # user and account


class Key(NamedTuple):
    """Without the owner, whose labels can come or go while the counters carry on."""

    node: Node
    job_id: str


class Counters(NamedTuple):
    allocated: float
    owner: Owner
    states: Mapping[str, float]  # those that are exported
    energy: float | None = None


class Symptom(NamedTuple):
    """A finding on one node, in one slice of the window."""

    kind: str
    severity: str
    cause: str
    host_cause: str
    suspect: str  # a UUID; empty for the node's GPUs as a whole
    samples: float  # scrapes that saw it last
    time: float


@dataclass
class NodeRun:
    """A job on one node, from one reset of its counters to the next."""

    key: Key
    since: float
    last: Counters
    seen: float = 0
    allocated: float = 0  # inside the window, as is the split
    split: TimeSplit = field(default_factory=TimeSplit)
    energy: float | None = None
    flops: float = 0  # the utilization, summed over the GPU-seconds in which it was measured
    flops_seconds: float = 0
    alias: str = ""
    partition: str = ""
    mig: bool = False  # it holds MIG instances
    gpus: dict[str, Place] = field(default_factory=dict)
    symptoms: list[Symptom] = field(default_factory=list)

    @property
    def unaccounted(self) -> float:
        return unaccounted(self.allocated, self.split)

    def hold(self, uuid: str, place: Place) -> None:
        if uuid:
            self.gpus[uuid] = place

    def goes_on(self, allocated: float, owner: Owner) -> bool:
        return allocated >= self.last.allocated and self.may_be_of(owner)

    def may_be_of(self, owner: Owner) -> bool:
        pairs = zip(owner, self.last.owner, strict=True)
        return all(new == old or not (new and old) for new, old in pairs)


class FleetJob:
    """All runs with one id, owner and cluster. A launcher's pid is a job of one node alone."""

    def __init__(self, runs: Sequence[NodeRun]) -> None:
        self.cluster, self.id = runs[0].key.node.cluster, runs[0].key.job_id
        self.scheduled = parse_launcher_id(self.id) is None  # Prometheus has only the id to tell by
        self.user, self.account = runs[0].last.owner  # empty if hidden
        self.alias = next((run.alias for run in runs if run.alias), "")
        self.partition = next((run.partition for run in runs if run.partition), "")
        metered = [run.energy for run in runs if run.energy is not None]
        self.energy = sum(metered) if metered else None
        self.flops = sum(run.flops for run in runs)
        self.flops_seconds = sum(run.flops_seconds for run in runs)
        self.nodes = sorted({run.key.node.name for run in runs})
        self.gpus = {uuid: place for run in runs for uuid, place in run.gpus.items()}
        self.symptoms = [one for run in runs for one in run.symptoms]
        self.seen = max(run.seen for run in runs)
        self.split = TimeSplit()  # inside the window
        for run in runs:
            self.split = self.split.plus(run.split).plus(TimeSplit(unknown=run.unaccounted))
        self.unmeasured: frozenset[str] = frozenset()  # states that none of its GPUs can show
        if all(run.mig for run in runs):
            self.unmeasured = unmeasured_under_mig({s for run in runs for s in run.last.states})


class Runs(dict[Key, list[NodeRun]]):
    def begin(self, key: Key, time: float, before: Counters) -> None:
        """With what was counted before the window."""
        self[key] = [NodeRun(key, time, before)]

    def count(self, key: Key, since: float, until: float, now: Counters) -> None:
        """The counters were read between these times."""
        runs = self.setdefault(key, [])
        if not (runs and runs[-1].goes_on(now.allocated, now.owner)):
            runs.append(NodeRun(key, since, Counters(0, now.owner, {})))
        run, before = runs[-1], runs[-1].last
        gained = {name: max(n - before.states.get(name, 0), 0) for name, n in now.states.items()}
        run.split, run.seen = run.split.plus(TimeSplit(**gained)), until
        run.allocated += now.allocated - before.allocated
        owner = now.owner[0] or before.owner[0], now.owner[1] or before.owner[1]
        if now.energy is not None:
            run.energy = (run.energy or 0) + max(now.energy - (before.energy or 0), 0)
        energy = before.energy if now.energy is None else now.energy
        run.last = Counters(now.allocated, owner, {**before.states, **now.states}, energy)

    def at(self, key: Key, time: float, owner: Owner = ("", "")) -> NodeRun | None:
        runs = [run for run in self.get(key, ()) if run.may_be_of(owner)]
        begun = [run for run in runs if run.since <= time]
        return begun[-1] if begun else runs[0] if runs else None

    def jobs(self) -> list[FleetJob]:
        by_job = grouped(
            ((node.cluster, job_id, run.last.owner, parse_launcher_id(job_id) and node), run)
            for (node, job_id), runs in self.items()
            for run in runs
            if run.split.total or run.unaccounted  # or it had ended, and only lingered
        )
        return list(map(FleetJob, by_job.values()))
