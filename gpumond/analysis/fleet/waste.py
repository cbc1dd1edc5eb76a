"""The GPU time that a fleet's jobs wasted, and the finding that best explains each one's."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict, get_args

from gpumond.history.prometheus.fleet_runs import ACROSS_NODES, FleetJob
from gpumond.history.prometheus.promql import number
from gpumond.model.finding import HELD_UP, Severity
from gpumond.model.grouping import grouped
from gpumond.model.split import TimeSplit

_WASTEFUL = *HELD_UP, ACROSS_NODES, "idle_allocation"
# Of the scrapes in which a node waited. That is half of the time for rules that run half as often.
EXPLAINED_SHARE = 0.25


class PlaceJson(TypedDict):
    node: str
    index: int | None  # NVML's


class MainFindingJson(TypedDict):
    kind: str  # a finding's, or `across_nodes` for a suspect that only the rules saw
    severity: str | None
    cause: str | None
    host_cause: str | None
    suspects: list[PlaceJson]


def wasted(split: TimeSplit) -> float:
    """As in the recording rules: unknown time is not waste."""
    return split.idle + split.waiting


def total(jobs: Sequence[FleetJob]) -> TimeSplit:
    return TimeSplit(*map(sum, zip(*(job.split for job in jobs), strict=True)))


def flops_share(jobs: Sequence[FleetJob]) -> float:
    """Of their GPU time, the part for which FLOP utilization was measured."""
    return min(sum(job.flops_seconds for job in jobs) / (total(jobs).total or 1), 1)


def wasters(jobs: Sequence[FleetJob]) -> list[FleetJob]:
    """The most wasteful first."""
    return sorted(
        (job for job in jobs if wasted(job.split)),
        key=lambda job: (-round(wasted(job.split)), job.cluster, job.id, job.user, job.nodes),
    )


def groups(jobs: Sequence[FleetJob], name: Callable[[FleetJob], str]) -> list[list[FleetJob]]:
    """By cluster and name, the most wasteful first."""
    named = grouped(((job.cluster, name(job)), job) for job in jobs)
    return sorted((named[key] for key in sorted(named)), key=lambda own: -round(wasted(total(own))))


def main_finding(job: FleetJob) -> MainFindingJson | None:
    """The longest of those that explain waste, or else the longest of any kind."""
    samples: dict[str, float] = defaultdict(float)
    for one in job.symptoms:
        # A node's finding is listed for the node and again for each suspect, so count it once.
        samples[one.kind] += one.samples if one.kind == ACROSS_NODES or not one.suspect else 0
    if "waiting" in samples and _is_waiting_explained(job, samples):
        del samples["waiting"]
    grave = {one.kind for one in job.symptoms if one.severity != "info"}
    if not samples:
        return None
    kind = max(sorted(samples), key=lambda k: (k in _WASTEFUL, samples[k], k in grave))
    symptoms = [one for one in job.symptoms if one.kind == kind]
    best = max(symptoms, key=lambda one: (bool(one.host_cause), bool(one.cause), one.time, one))
    places = sorted({job.gpus[one.suspect][1:3] for one in symptoms if one.suspect})
    numbered = [(node, gpu) for node, gpu in places if number(gpu) is not None]
    severities = [s for s in get_args(Severity) if any(one.severity == s for one in symptoms)]
    return {
        "kind": kind,
        "severity": severities[-1] if severities else None,
        "cause": best.cause or None,
        "host_cause": best.host_cause or None,
        "suspects": [{"node": node, "index": int(gpu)} for node, gpu in numbered],
    }


def _is_waiting_explained(job: FleetJob, samples: Mapping[str, float]) -> bool:
    """Every other node waits for one suspect, so their findings outnumber the one that names it."""
    by_suspect: dict[str, float] = defaultdict(float)
    for one in job.symptoms:
        if one.kind in (*HELD_UP, ACROSS_NODES) and one.suspect:
            by_suspect[one.suspect] += one.samples
    waited = samples["waiting"] / max(len(job.nodes) - 1, 1)
    return max(by_suspect.values(), default=0) > EXPLAINED_SHARE * waited
