"""Whose names a client sees, and a snapshot without the others."""

import hashlib
from typing import NamedTuple, TypeVar, cast

from gpumond.model.evidence import Strays
from gpumond.model.finding import Finding, Verdict
from gpumond.model.job import Job, Owner, Usage
from gpumond.model.snapshot import Snapshot
from gpumond.model.workload import HIDDEN, is_workload

Judged = TypeVar("Judged", Verdict, Usage)
Id = TypeVar("Id", bound=str | None)

CACHED_VIEWS = 4  # each has its own cache, so that no client is sent another's names


class View(NamedTuple):
    """All names, one user's, or none."""

    everyone: bool = False
    uid: int | None = None
    user: str | None = None

    def shows_job(self, job: Job) -> bool:
        if is_workload(job.id):  # a pod runs under whichever uid it likes
            return False
        return job.user == self.user if job.uid is None else job.uid == self.uid


ALL_NAMES, NO_NAMES = View(everyone=True), View()


def narrowed(view: View, snapshot: Snapshot) -> View:
    """Users with nothing on the node see the same, so one rendering can serve them all."""
    if view.uid is None:
        return view
    allocation = snapshot.frame.allocation
    jobs = *allocation.jobs, *(usage.job for usage in snapshot.usage)
    has_process = any(owner.user == view.user for owner in allocation.owners.values())
    return view if has_process or any(map(view.shows_job, jobs)) else NO_NAMES


def visible(snapshot: Snapshot, view: View, secret: bytes) -> Snapshot:
    """A workload's id becomes a digest. Without the `secret`, no guessed name can be tried."""
    if view.everyone:
        return snapshot
    allocation = snapshot.frame.allocation
    jobs = *allocation.jobs, *(usage.job for usage in snapshot.usage)
    own_jobs = {job.id for job in jobs} - {job.id for job in jobs if not view.shows_job(job)}

    def shown(job_id: Id) -> Id:
        if job_id is None or not is_workload(job_id):
            return job_id
        name = job_id.encode(errors="replace")
        return cast(Id, HIDDEN + hashlib.blake2b(name, key=secret[:64], digest_size=8).hexdigest())

    def job(job: Job) -> Job:
        if view.shows_job(job):
            return job
        alias = "" if is_workload(job.id) else job.alias
        return job._replace(id=shown(job.id), user="", account="", uid=None, alias=alias)

    def owner(owner: Owner) -> Owner:
        owner = owner._replace(job_id=shown(owner.job_id))
        return owner if owner.user == view.user else owner._replace(name="", user="")

    def finding(finding: Finding) -> Finding:
        is_own = finding.job_id in own_jobs
        if isinstance(finding.evidence, Strays):
            is_own = {process.user for process in finding.evidence.processes} == {view.user}
        kept = finding if is_own and not is_workload(finding.job_id) else finding.anonymous()
        return kept._replace(job_id=shown(finding.job_id), pods=())

    def judged(judged: Judged) -> Judged:
        # After a failed check's name comes its error, which may quote anything.
        unchecked = (one._replace(detail=one.detail.partition(": ")[0]) for one in judged.unchecked)
        findings = map(finding, judged.findings)
        return judged._replace(findings=tuple(findings), unchecked=tuple(unchecked))

    allocation = allocation._replace(
        jobs=tuple(map(job, allocation.jobs)),
        owners={pid: owner(one) for pid, one in allocation.owners.items()},
        pods=(),
    )
    stops = {(shown(job_id), run): stop for (job_id, run), stop in snapshot.frame.stops.items()}
    standings = {
        key: one._replace(job_id=shown(one.job_id))
        for key, one in snapshot.verdict.standings.items()
    }
    ports = (
        port._replace(jobs={shown(job_id): fault for job_id, fault in port.jobs.items()})
        for port in snapshot.ports
    )
    return snapshot._replace(
        frame=snapshot.frame._replace(allocation=allocation, stops=stops),
        verdict=judged(snapshot.verdict)._replace(standings=standings),
        ports=tuple(ports),
        usage=tuple(judged(usage)._replace(job=job(usage.job)) for usage in snapshot.usage),
    )
