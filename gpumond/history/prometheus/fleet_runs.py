"""Follows each job's counters on each node, and counts what they gain inside the window.

increase() is of no use here. Prometheus's misses what a series counted before its first scrape,
which is most of a short job, and extrapolates; VictoriaMetrics's guesses in other ways.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpumond.history.prometheus.counters import unaccounted, unmeasured_under_mig
from gpumond.history.prometheus.fleet_model import FleetJob, Place, Symptom
from gpumond.model.job import parse_launcher_id
from gpumond.model.split import TimeSplit

Owner = tuple[str, str]  # user and account


class Node(NamedTuple):
    cluster: str
    name: str
    number: int = 0  # tells apart machines that have one name


class Key(NamedTuple):
    """Without the owner, whose labels can come or go while the counters carry on."""

    node: Node
    job_id: str


class Counters(NamedTuple):
    allocated: float
    states: Mapping[str, float]  # those that are exported
    owner: Owner


@dataclass
class NodeRun:
    """A job on one node, from one reset of its counters to the next."""

    since: float
    last: Counters
    seen: float = 0
    allocated: float = 0  # inside the window, as is the split
    split: TimeSplit = field(default_factory=TimeSplit)
    alias: str = ""
    mig: bool = False  # it holds MIG instances
    gpus: dict[str, Place] = field(default_factory=dict)
    symptoms: list[Symptom] = field(default_factory=list)

    @property
    def unaccounted(self) -> float:
        return unaccounted(self.allocated, self.split)

    def goes_on(self, allocated: float, owner: Owner) -> bool:
        return allocated >= self.last.allocated and self.may_be_of(owner)

    def may_be_of(self, owner: Owner) -> bool:
        pairs = zip(owner, self.last.owner, strict=True)
        return all(new == old or not (new and old) for new, old in pairs)


class Runs:
    def __init__(self) -> None:
        self.of: dict[Key, list[NodeRun]] = {}

    def begin(self, key: Key, time: float, before: Counters) -> None:
        """With what was counted before the window."""
        self.of[key] = [NodeRun(time, before)]

    def count(self, key: Key, since: float, until: float, now: Counters) -> None:
        """The counters were read between these times."""
        runs = self.of.setdefault(key, [])
        if not (runs and runs[-1].goes_on(now.allocated, now.owner)):
            runs.append(NodeRun(since, Counters(0, {}, now.owner)))
        run, before = runs[-1], runs[-1].last
        gained = {name: max(n - before.states.get(name, 0), 0) for name, n in now.states.items()}
        run.split, run.seen = run.split.plus(TimeSplit(**gained)), until
        run.allocated += now.allocated - before.allocated
        owner = now.owner[0] or before.owner[0], now.owner[1] or before.owner[1]
        run.last = Counters(now.allocated, {**before.states, **now.states}, owner)

    def at(self, key: Key, time: float, owner: Owner = ("", "")) -> NodeRun | None:
        runs = [run for run in self.of.get(key, ()) if run.may_be_of(owner)]
        begun = [run for run in runs if run.since <= time]
        return begun[-1] if begun else runs[0] if runs else None

    def jobs(self) -> list[FleetJob]:
        grouped = defaultdict(list)
        for (node, job_id), runs in self.of.items():
            scope = node if parse_launcher_id(job_id) else None
            for run in runs:
                if run.split.total or run.unaccounted:  # or it had ended, and only lingered
                    grouped[node.cluster, job_id, run.last.owner, scope].append((node, run))
        return [_job(*key[:3], runs) for key, runs in grouped.items()]


def _job(cluster: str, job_id: str, owner: Owner, runs: Sequence[tuple[Node, NodeRun]]) -> FleetJob:
    job = FleetJob(cluster, job_id, *owner, "", [], TimeSplit(), {}, [], 0)
    for node, run in runs:
        job.nodes.append(node.name)
        job.split = job.split.plus(run.split).plus(TimeSplit(unknown=run.unaccounted))
        job.gpus |= run.gpus
        job.symptoms += run.symptoms
        job.alias, job.seen = job.alias or run.alias, max(job.seen, run.seen)
    if all(run.mig for _, run in runs):
        job.unmeasured = unmeasured_under_mig({s for _, run in runs for s in run.last.states})
    job.nodes = sorted(set(job.nodes))
    return job
