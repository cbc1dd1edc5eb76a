"""The JSON of `gpumond fleet --json`. The text is a view of it."""

from collections.abc import Sequence
from typing import TypedDict

from gpumond import __version__
from gpumond.analysis.fleet import waste
from gpumond.analysis.fleet.suspects import CardVerdict, RepeatSuspect, users
from gpumond.history.prometheus.fleet_model import Fleet, FleetJob
from gpumond.history.prometheus.labels import number
from gpumond.wording.fleet import notes, reason

LISTED_JOBS = 100  # a week of a large cluster has hundreds of thousands


class TimesJson(TypedDict):
    """GPU-seconds inside the window. What was not measured is null."""

    allocated_seconds: float
    working_seconds: float | None
    waiting_seconds: float | None
    idle_seconds: float | None
    unknown_seconds: float
    wasted_seconds: float | None  # idle or waiting


class TotalJson(TimesJson):
    jobs: int


class UserJson(TotalJson):
    cluster: str | None
    user: str | None


class AccountJson(TotalJson):
    cluster: str | None
    account: str | None


class PlaceJson(TypedDict):
    node: str
    index: int | None  # NVML's


class MainFindingJson(TypedDict):
    kind: str  # a finding's, or `across_nodes` for a suspect that only the rules saw
    severity: str | None
    cause: str | None
    host_cause: str | None
    suspects: list[PlaceJson]


class FleetJobJson(TimesJson):
    job_id: str
    alias: str | None  # as users type an array's task, such as 4_0
    scheduled: bool  # false for a launcher's job, whose id holds only on its node
    cluster: str | None
    user: str | None
    account: str | None
    nodes: list[str]
    finding: MainFindingJson | None  # the one that best explains the waste


class SuspectJson(PlaceJson):
    uuid: str
    serial: str | None
    cluster: str | None
    suspect_jobs: int  # that named it
    jobs: int  # that ran on it
    users: int | None  # of the jobs that named it
    job_ids: list[str]  # likewise
    verdict: CardVerdict
    reason: str


class FleetJson(TypedDict):
    """What `gpumond fleet --json` prints."""

    schema_version: int
    version: str
    start: float
    end: float
    covered_seconds: int  # in which some node gave data
    simulated: bool
    clusters: list[str]
    nodes: int
    notes: list[str]  # on what the data lacks
    total: TotalJson
    users: list[UserJson]  # the most wasteful first, as are accounts and jobs
    accounts: list[AccountJson]
    jobs: list[FleetJobJson]
    suspects: list[SuspectJson]  # GPUs that more than one job named
    one_time_suspects: int


def document(fleet: Fleet, suspects: Sequence[RepeatSuspect], once: int, top: int) -> FleetJson:
    return {
        "schema_version": 1,
        "version": __version__,
        "start": fleet.start,
        "end": fleet.end,
        "covered_seconds": round(sum(step.seconds for step in fleet.coverage if step.nodes)),
        "simulated": fleet.simulated,
        "clusters": sorted({cluster for cluster, _ in fleet.nodes if cluster}),
        "nodes": len(fleet.nodes),
        "notes": notes(fleet),
        "total": _total(fleet.jobs),
        "users": [
            {"cluster": own[0].cluster or None, "user": own[0].user or None, **_total(own)}
            for own in waste.grouped(fleet.jobs, lambda job: job.user)
        ],
        "accounts": [
            {"cluster": own[0].cluster or None, "account": own[0].account or None, **_total(own)}
            for own in waste.grouped(fleet.jobs, lambda job: job.account)
        ],
        "jobs": [_job(job) for job in waste.wasters(fleet.jobs)[: max(top, LISTED_JOBS)]],
        "suspects": list(map(_suspect, suspects)),
        "one_time_suspects": once,
    }


def _total(jobs: Sequence[FleetJob]) -> TotalJson:
    return {"jobs": len(jobs), **_times(jobs)}


def _times(jobs: Sequence[FleetJob]) -> TimesJson:
    split = waste.total(jobs)

    def measured(state: str, seconds: float) -> float | None:
        known = any(job.split.observed and state not in job.unmeasured for job in jobs)
        return round(seconds, 3) if known else None

    return {
        "allocated_seconds": round(split.total, 3),
        "working_seconds": measured("working", split.working),
        "waiting_seconds": measured("waiting", split.waiting),
        "idle_seconds": measured("idle", split.idle),
        "unknown_seconds": round(split.unknown, 3),
        "wasted_seconds": measured("idle", waste.wasted(split)),
    }


def _job(job: FleetJob) -> FleetJobJson:
    return {
        "job_id": job.id,
        "alias": job.alias or None,
        "scheduled": job.scheduled,
        "cluster": job.cluster or None,
        "user": job.user or None,
        "account": job.account or None,
        "nodes": job.nodes,
        **_times([job]),
        "finding": _finding(found) if (found := waste.main_finding(job)) else None,
    }


def _finding(found: waste.MainFinding) -> MainFindingJson:
    return {
        "kind": found.kind,
        "severity": found.severity,
        "cause": found.cause,
        "host_cause": found.host_cause,
        "suspects": [{"node": node, "index": index} for node, index in found.suspects],
    }


def _suspect(gpu: RepeatSuspect) -> SuspectJson:
    return {
        "uuid": gpu.uuid,
        "serial": gpu.place.serial or None,
        "cluster": gpu.place.cluster or None,
        "node": gpu.place.node,
        "index": number(gpu.place.gpu),
        "suspect_jobs": len(gpu.named_by),
        "jobs": gpu.jobs,
        "users": len(users(gpu.named_by)) or None,
        "job_ids": sorted(job.id for job in gpu.named_by),
        "verdict": gpu.verdict,
        "reason": reason(gpu),
    }
