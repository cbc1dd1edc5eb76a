"""Whose names a client sees, and a snapshot without the others."""

from typing import NamedTuple, TypeVar

from gpumond.model.evidence import Strays
from gpumond.model.finding import Finding, Verdict
from gpumond.model.job import Job, Owner, Usage
from gpumond.model.snapshot import Snapshot

Judged = TypeVar("Judged", Verdict, Usage)

CACHED_VIEWS = 4  # each has its own cache, so that no client is sent another's names


class View(NamedTuple):
    """All names, one user's, or none."""

    everyone: bool = False
    uid: int | None = None
    user: str | None = None

    def shows_job(self, job: Job) -> bool:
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


def visible(snapshot: Snapshot, view: View) -> Snapshot:
    if view.everyone:
        return snapshot
    allocation = snapshot.frame.allocation
    jobs = *allocation.jobs, *(usage.job for usage in snapshot.usage)
    own_jobs = {job.id for job in jobs} - {job.id for job in jobs if not view.shows_job(job)}

    def job(job: Job) -> Job:
        return job if view.shows_job(job) else job._replace(user="", account="", uid=None)

    def owner(owner: Owner) -> Owner:
        return owner if owner.user == view.user else owner._replace(name="", user="")

    def finding(finding: Finding) -> Finding:
        is_own = finding.job_id in own_jobs
        if isinstance(finding.evidence, Strays):
            is_own = {process.user for process in finding.evidence.processes} == {view.user}
        return finding if is_own else finding.anonymous()

    def judged(judged: Judged) -> Judged:
        # After a failed check's name comes its error, which may quote anything.
        unchecked = (one._replace(detail=one.detail.partition(": ")[0]) for one in judged.unchecked)
        findings = map(finding, judged.findings)
        return judged._replace(findings=tuple(findings), unchecked=tuple(unchecked))

    allocation = allocation._replace(
        jobs=tuple(map(job, allocation.jobs)),
        owners={pid: owner(one) for pid, one in allocation.owners.items()},
    )
    return snapshot._replace(
        frame=snapshot.frame._replace(allocation=allocation),
        verdict=judged(snapshot.verdict),
        usage=tuple(judged(usage)._replace(job=job(usage.job)) for usage in snapshot.usage),
    )
