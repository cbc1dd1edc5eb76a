"""The JSON of `gpumond fleet --json`. The text is a view of it."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypedDict

from gpumond import __version__
from gpumond.analysis.fleet import waste
from gpumond.analysis.fleet.capacity import CapacityJson, capacity, is_whole, metered_share
from gpumond.analysis.fleet.faults import FaultyCardJson
from gpumond.analysis.fleet.suspects import CardVerdict, RepeatSuspect, users
from gpumond.analysis.fleet.waste import MainFindingJson, PlaceJson
from gpumond.history.prometheus.fleet import Fleet
from gpumond.history.prometheus.fleet_runs import FleetJob
from gpumond.history.prometheus.promql import number
from gpumond.model.shares import TimeSplitJson
from gpumond.wording.fleet import comparison_notes, notes, reason

LISTED_JOBS = 100  # a week of a large cluster has hundreds of thousands
# A figure has no change if the shares of two periods for which it was measured differ by more.
ALIKE = 0.05


class TimesJson(TimeSplitJson):
    """GPU-seconds inside the window. What was not measured is null."""

    allocated_seconds: float
    wasted_seconds: float | None  # idle or waiting
    energy_joules: float | None  # of the GPUs while they were held
    flops_ratio: float | None  # the mean share of the peak tensor throughput, where measured


class TotalJson(TimesJson):
    jobs: int


class GroupJson(TotalJson):
    cluster: str | None
    previous_allocated_seconds: float | None  # null if the periods cannot be compared


class PartitionJson(GroupJson):
    partition: str | None


class UserJson(GroupJson):
    user: str | None


class AccountJson(GroupJson):
    account: str | None


class FleetJobJson(TimesJson):
    job_id: str
    alias: str | None  # as users type an array's task, such as 4_0
    scheduled: bool  # false for a launcher's job, whose id holds only on its node
    cluster: str | None
    user: str | None
    account: str | None
    partition: str | None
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


class PreviousJson(TypedDict):
    """The period before, whose length may differ. A figure that was not measured alike is null."""

    start: float
    end: float
    capacity: CapacityJson
    total: TotalJson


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
    capacity: CapacityJson
    total: TotalJson
    previous: PreviousJson | None  # null unless both periods have nearly all their data
    partitions: list[PartitionJson]
    users: list[UserJson]  # the most wasteful first, as are partitions, accounts and jobs
    accounts: list[AccountJson]
    jobs: list[FleetJobJson]
    suspects: list[SuspectJson]  # GPUs that more than one job named
    one_time_suspects: int
    cards: list[FaultyCardJson]  # all that had a fault, the gravest first


def document(
    fleet: Fleet,
    before: Fleet | None,
    cards: list[FaultyCardJson],
    suspects: Sequence[RepeatSuspect],
    once: int,
    top: int,
) -> FleetJson:
    compared = before if before and is_whole(before) and is_whole(fleet) else None

    def groups(name: Callable[[FleetJob], str]) -> Iterator[tuple[str | None, GroupJson]]:
        earlier = {
            (own[0].cluster, name(own[0])): round(waste.total(own).total, 3)
            for own in waste.groups(compared.jobs if compared else [], name)
        }
        for own in waste.groups(fleet.jobs, name):
            cluster, label = own[0].cluster, name(own[0])
            # Time with no name may have been this group's.
            held = earlier.get((cluster, label), None if (cluster, "") in earlier else 0)
            row: GroupJson = {
                "cluster": cluster or None,
                **_total(own),
                "previous_allocated_seconds": held if compared else None,
            }
            yield label or None, row

    return {
        "schema_version": 1,
        "version": __version__,
        "start": fleet.start,
        "end": fleet.end,
        "covered_seconds": round(sum(step.seconds for step in fleet.coverage if step.nodes)),
        "simulated": fleet.nodes.simulated,
        "clusters": sorted({cluster for cluster, _ in fleet.nodes.scrapes if cluster}),
        "nodes": len(fleet.nodes.scrapes),
        "notes": [*notes(fleet), *comparison_notes(fleet, before)],
        "capacity": capacity(fleet),
        "total": _total(fleet.jobs),
        "previous": _previous(compared, fleet) if compared else None,
        "partitions": [{"partition": name, **row} for name, row in groups(lambda j: j.partition)],
        "users": [{"user": name, **row} for name, row in groups(lambda job: job.user)],
        "accounts": [{"account": name, **row} for name, row in groups(lambda job: job.account)],
        "jobs": [_job(job) for job in waste.wasters(fleet.jobs)[: max(top, LISTED_JOBS)]],
        "suspects": list(map(_suspect, suspects)),
        "one_time_suspects": once,
        "cards": cards,
    }


def _previous(before: Fleet, fleet: Fleet) -> PreviousJson:
    def differs(share: Callable[[Fleet], float]) -> bool:
        return abs(share(before) - share(fleet)) > ALIKE

    whole, total = capacity(before), _total(before.jobs)
    if differs(metered_share):
        whole["gpu_energy_joules"] = total["energy_joules"] = None
    if differs(lambda period: waste.flops_share(period.jobs)):
        total["flops_ratio"] = None
    return {"start": before.start, "end": before.end, "capacity": whole, "total": total}


def _total(jobs: Sequence[FleetJob]) -> TotalJson:
    return {"jobs": len(jobs), **_times(jobs)}


def _times(jobs: Sequence[FleetJob]) -> TimesJson:
    split = waste.total(jobs)
    joules = [job.energy for job in jobs if job.energy is not None]
    flops, flops_seconds = sum(job.flops for job in jobs), sum(job.flops_seconds for job in jobs)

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
        "energy_joules": round(sum(joules), 3) if joules else None,
        "flops_ratio": round(flops / flops_seconds, 4) if flops_seconds else None,
    }


def _job(job: FleetJob) -> FleetJobJson:
    return {
        "job_id": job.id,
        "alias": job.alias or None,
        "scheduled": job.scheduled,
        "cluster": job.cluster or None,
        "user": job.user or None,
        "account": job.account or None,
        "partition": job.partition or None,
        "nodes": job.nodes,
        **_times([job]),
        "finding": waste.main_finding(job),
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
