"""Finds the runs that a job id has had: in which clusters, on which nodes, and when."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise

from gpumond.history.prometheus.client import Client, Point
from gpumond.history.prometheus.counters import metric
from gpumond.history.prometheus.promql import any_of, quote, window
from gpumond.model.grouping import grouped
from gpumond.model.job import LINGER_SECONDS

SEARCH_STEPS, LEAST_SEARCH_STEP = 4000, 600
RUN_STEPS = 1000  # a requeue is placed to within a thousandth of the time that the runs span
ABSENT_SECONDS = 100  # Slurm holds a requeued job back for two minutes
OTHER_JOB_SECONDS = 3600  # a counter that restarts after a gap this long counts another run


@dataclass
class JobRun:
    job_id: str
    cluster: str
    first: float  # the first and last scrape that saw it hold a GPU
    last: float
    instances: set[str] = field(default_factory=set)
    user: str = ""
    account: str = ""
    after: float = 0  # its samples lie between these two
    before: float = 0

    def on_nodes(self, *more: str) -> str:
        own = f"cluster={quote(self.cluster)}", f"instance=~{any_of(self.instances)}"
        return "{" + ",".join([*own, *more]) + "}"

    @property
    def own(self) -> str:
        return self.on_nodes(f"job_id={quote(self.job_id)}")


def find_runs(client: Client, job: str, since: float, now: float) -> list[JobRun]:
    """Oldest first. A coarse search finds the hours, and only those are looked at closely."""
    step = max(since // SEARCH_STEPS, min(LEAST_SEARCH_STEP, math.ceil(since)))
    ids = {job}
    if may_be_alias := "_" in job or "+" in job:
        named = f"gpumond_job_start_timestamp_seconds{{alias={quote(job)}}}"
        ids |= {job_id for _, job_id in _search(client, named, now - since, now, step)}
    held = f"gpumond_gpu_job_info{{job_id=~{any_of(ids)}}}"
    runs = []
    for (cluster, job_id), times in _search(client, held, now - since, now, step).items():
        for first, last in unbroken(times, step):
            runs += _stretches(client, cluster, job_id, max(first - step, now - since), last)
    runs = _joined(client, runs)
    if may_be_alias:  # the number may have been another job's, too
        runs = [run for run in runs if run.job_id == job or _is_named(client, run, job)]
    for run in runs:
        same = [r for r in runs if (r.cluster, r.job_id) == (run.cluster, run.job_id)]
        ends = [min(r.last + LINGER_SECONDS, run.first - 1) for r in same if r.first < run.first]
        run.after = max([run.first - 1, *ends])
        starts = [r.first - 1 for r in same if r.first > run.first]
        run.before = min([run.last + LINGER_SECONDS, now, *starts])
    return runs


def unbroken(times: Iterable[float], gap: float) -> Iterable[tuple[float, float]]:
    """The first and last time of each stretch that has no longer gap."""
    ordered = sorted(times)
    begins = [b for a, b in pairwise([-math.inf, *ordered]) if b - a > gap]
    ends = [a for a, b in pairwise([*ordered, math.inf]) if b - a > gap]
    return zip(begins, ends, strict=True)


def _search(
    client: Client, selector: str, after: float, until: float, step: float
) -> dict[tuple[str, str], list[float]]:
    """By cluster and job id, the end of each step that has a sample."""
    query = f"count by (cluster, job_id) (count_over_time({selector}{window(step)}))"
    # Mimir moves a start that is past its retention, and with it every step. So that no hours
    # fall between the steps and the end, the last step is also asked for alone.
    last = until // step * step
    found = client.range(query, after, until, step) + client.range(query, last, last, step)
    times = ((of, time) for of, points in found for time, _ in points if time > after)
    return grouped(((of["cluster"], of["job_id"]), time) for of, time in times if of["job_id"])


def _stretches(client: Client, cluster: str, job_id: str, start: float, end: float) -> list[JobRun]:
    """Times in which the job was seen without a break, and with one owner."""
    step = (end - start) // RUN_STEPS + 1
    held = f"gpumond_gpu_job_info{{job_id={quote(job_id)},cluster={quote(cluster)}}}{window(step)}"
    query = f"count by (instance, user, account) (count_over_time({held}))"
    seen = sorted(
        (time, of["instance"], of["user"], of["account"])
        for of, points in client.range(query, start, end, step)
        for time, _ in points
    )
    runs: list[JobRun] = []
    for time, instance, user, account in seen:
        if not runs or time - runs[-1].last > max(ABSENT_SECONDS, step) or _differ(runs[-1], user):
            runs.append(JobRun(job_id, cluster, time - step + 1, time))
        run = runs[-1]
        run.last, run.user, run.account = time, user or run.user, account or run.account
        run.instances.add(instance)
    return runs


def _differ(run: JobRun, user: str) -> bool:
    return bool(user and run.user) and user != run.user


def _joined(client: Client, stretches: list[JobRun]) -> list[JobRun]:
    runs: list[JobRun] = []
    for each in sorted(stretches, key=lambda run: run.first):
        same = [run for run in runs if (run.cluster, run.job_id) == (each.cluster, each.job_id)]
        if same and _goes_on(client, same[-1], each):
            same[-1].last = each.last
            same[-1].instances |= each.instances
        else:
            runs.append(each)
    return runs


def _goes_on(client: Client, run: JobRun, later: JobRun) -> bool:
    """Whether what lies between the two is a gap in the scrapes, and not the end of a run."""
    if _differ(run, later.user) or not _share_a_node(client, run, later):
        return False
    run = replace(run, instances=run.instances | later.instances)
    gap, allocated = later.first - run.last, metric("allocated") + run.own
    peaks = client.fold("max", allocated, run.first - 1, run.last)
    before = max((value for _, value in peaks), default=0)
    soon = min(later.first + ABSENT_SECONDS, later.last) + 1
    again = client.instant(f"max(min_over_time({allocated}{window(soon - later.first + 1)}))", soon)
    if before and again and again[0].value > before and gap > 2 * LINGER_SECONDS:
        return True  # the nodes counted on
    watched = client.fold("max", f"gpumond_info{run.on_nodes()}", run.last + 1, later.first - 2)
    return not watched and gap < OTHER_JOB_SECONDS


def _share_a_node(client: Client, run: JobRun, later: JobRun) -> bool:
    """A node's address changes when the daemon's pod is made again."""

    def names(of: JobRun) -> set[str]:
        infos = client.fold("count", f"gpumond_info{of.on_nodes()}", of.first - 1, of.last)
        return {labels["node"] for labels, _ in infos} - {""}

    return bool(run.instances & later.instances or names(run) & names(later))


def _is_named(client: Client, run: JobRun, alias: str) -> bool:
    named = run.on_nodes(f"job_id={quote(run.job_id)}", f"alias={quote(alias)}")
    starts = f"gpumond_job_start_timestamp_seconds{named}"
    return bool(client.fold("count", starts, run.first - 1, run.last))


def counted(points: list[Point], resets: list[float]) -> float:
    """A counter's total: the sum of what it reached before each reset, and at the end."""
    parts = groupby(points, lambda point: sum(reset <= point[0] for reset in resets))
    return sum(max(value for _, value in part) for _, part in parts)
