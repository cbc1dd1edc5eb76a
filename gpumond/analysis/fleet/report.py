"""A fleet's jobs, summed up as the JSON that the text is drawn from."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from gpumond import __version__
from gpumond.analysis.fleet.suspects import Suspects
from gpumond.history.prometheus.fleet_model import ACROSS_NODES, Fleet, FleetJob, Place
from gpumond.history.prometheus.labels import number
from gpumond.model.finding import HELD_UP, Severity
from gpumond.model.split import TimeSplit
from gpumond.model.text import count, span
from gpumond.wording.names import NOT_IN_PROMETHEUS
from gpumond.wording.prometheus import IMPOSSIBLE_VALUES

LISTED_JOBS = 100  # a week of a large cluster has hundreds of thousands
_WASTEFUL = *HELD_UP, ACROSS_NODES, "idle_allocation"
# Of the scrapes in which a node waited. That is half of the time for rules that run half as often.
EXPLAINED_SHARE = 0.25


def document(
    fleet: Fleet, suspects: Suspects, places: Mapping[str, Place], top: int
) -> dict[str, Any]:
    wasters = sorted(
        (job for job in fleet.jobs if _wasted(job.split)),
        key=lambda job: (-round(_wasted(job.split)), job.cluster, job.id, job.user, job.nodes),
    )
    return {
        "schema_version": 1,
        "version": __version__,
        "start": fleet.start,
        "end": fleet.end,
        "covered_seconds": round(sum(step.seconds for step in fleet.coverage if step.nodes)),
        "simulated": fleet.simulated,
        "clusters": sorted({cluster for cluster, _ in fleet.nodes if cluster}),
        "nodes": len(fleet.nodes),
        "notes": _notes(fleet),
        "total": _figures(fleet.jobs),
        "users": _grouped(fleet.jobs, "user"),
        "accounts": _grouped(fleet.jobs, "account"),
        "jobs": [_job(job) for job in wasters[: max(top, LISTED_JOBS)]],
        "suspects": suspects.as_json(places),
        "one_time_suspects": suspects.once,
    }


def _wasted(split: TimeSplit) -> float:
    """As in the recording rules: unknown time is not waste."""
    return split.idle + split.waiting


def _figures(jobs: Sequence[FleetJob]) -> dict[str, Any]:
    split = TimeSplit(*map(sum, zip(*(job.split for job in jobs), strict=True)))
    return {"jobs": len(jobs), **_times(split)}


def _times(split: TimeSplit) -> dict[str, float | None]:
    wasted = round(_wasted(split), 3) if split.observed else None
    return {"allocated_seconds": round(split.total, 3), **split.as_json(), "wasted_seconds": wasted}


def _grouped(jobs: Sequence[FleetJob], label: str) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[job.cluster, getattr(job, label)].append(job)
    rows = [
        {"cluster": cluster or None, label: name or None, **_figures(own)}
        for (cluster, name), own in sorted(groups.items())
    ]
    return sorted(rows, key=lambda row: -round(row["wasted_seconds"] or 0))


def _job(job: FleetJob) -> dict[str, Any]:
    return {
        "job_id": job.id,
        "alias": job.alias or None,
        "scheduled": job.scheduled,
        "cluster": job.cluster or None,
        "user": job.user or None,
        "account": job.account or None,
        "nodes": job.nodes,
        **_times(job.split),
        "finding": _main_finding(job),
    }


def _main_finding(job: FleetJob) -> dict[str, Any] | None:
    """The longest of those that explain waste, or else the longest of any kind."""
    samples: dict[str, float] = defaultdict(float)
    for one in job.symptoms:
        # Each finding is also listed once for each suspect; the rules' only so.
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
    severities = [s for s in get_args(Severity) if any(one.severity == s for one in symptoms)]
    return {
        "kind": kind,
        "severity": severities[-1] if severities else None,
        "cause": best.cause or None,
        "host_cause": best.host_cause or None,
        "suspects": [
            {"node": node, "index": int(i)} for node, i in places if number(i) is not None
        ],
    }


def _is_waiting_explained(job: FleetJob, samples: Mapping[str, float]) -> bool:
    """Every other node waits for one suspect, so their findings outnumber the one that names it."""
    by_suspect: dict[str, float] = defaultdict(float)
    for one in job.symptoms:
        if one.kind in (*HELD_UP, ACROSS_NODES) and one.suspect:
            by_suspect[one.suspect] += one.samples
    waited = samples["waiting"] / max(len(job.nodes) - 1, 1)
    return max(by_suspect.values(), default=0) > EXPLAINED_SHARE * waited


def _notes(fleet: Fleet) -> list[str]:
    notes, steps = [], fleet.coverage
    seen = [n for n, step in enumerate(steps) if step.nodes]
    if seen and len(seen) < len(steps):
        parts = {
            "the first {}": steps[: seen[0]],
            "{} in between": [step for step in steps[seen[0] : seen[-1]] if not step.nodes],
            "the last {}": steps[seen[-1] + 1 :],
        }
        missing = [
            words.format(span(sum(step.seconds for step in part)))
            for words, part in parts.items()
            if part
        ]
        notes.append(
            f"The data covers only about {span(sum(steps[n].seconds for n in seen))} of the "
            f"{span(fleet.end - fleet.start)} asked for. There is none for {' or '.join(missing)}."
        )
    if short := [step for step in steps if 0 < step.nodes < len(fleet.nodes)]:
        notes.append(
            f"For about {span(sum(step.seconds for step in short))} some nodes gave no data: at "
            f"worst only {min(step.nodes for step in short)} of {len(fleet.nodes)} did."
        )
    if fleet.unaccounted:
        notes.append(
            f"Jobs held GPUs on {count(fleet.unaccounted, 'node')} with no accounts, so their time "
            "is left out. Is `accounting` in metrics.drop there?"
        )
    if nameless := sum(not job.user for job in fleet.jobs):
        notes.append(
            f"Prometheus has no user's name for {count(nameless, 'job')}. {NOT_IN_PROMETHEUS}"
        )
    if fleet.incomplete:
        notes.append(
            f"Some of the jobs' counters are missing for {count(fleet.incomplete, 'node')}. Time "
            "that the others do not explain is unknown. Does a relabeling rule drop them, or does "
            "gpumond 0.1 run there?"
        )
    if fleet.impossible:
        notes.append(IMPOSSIBLE_VALUES)
    if fleet.doubled:
        notes.append(f"{count(fleet.doubled, 'node')} had more than one target; each counts once.")
    return notes + [f"The answers may be partial: {warning}" for warning in fleet.warnings]
