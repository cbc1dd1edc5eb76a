"""Finds this node's jobs in cgroups and slurmd's spool directory, with no call to slurmctld."""

import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass

from gpumond.host.procfs import Procfs, Task
from gpumond.host.slurm_jobs import job_of_ancestor
from gpumond.host.timeout import call_with_timeout
from gpumond.jobs.settings import SlurmSettings
from gpumond.jobs.slurm.cgroups import Cgroups
from gpumond.jobs.slurm.config import SlurmConfig, find_config
from gpumond.jobs.slurm.spool import Spool
from gpumond.jobs.slurm.steps import Steps
from gpumond.model.job import Hold

# A job can be absent between two steps. Slurm holds a requeued one back for longer than this.
REMEMBER_SECONDS = 120.0
SUSPENSION_SECONDS = 7.0
CONFIG_SECONDS, NO_CONFIG_SECONDS = 300.0, 4.0


@dataclass
class JobRun:
    """One run of a job on this node. A requeue starts a new one."""

    token: str
    steps: Steps
    first_seen: float
    last_seen: float
    used: tuple[Hold, ...] = ()
    mismatched: bool = False  # it has been reported for opening a GPU that it is not listed with
    uid: int | None = None
    suspended: bool = False
    suspension_due: float = 0


class LocalJobs:
    def __init__(self, settings: SlurmSettings, node_hint: str) -> None:
        procfs = Procfs(settings.procfs)
        self._node_name, self._node_hint, self._procfs = settings.node_name, node_hint, procfs
        self.cgroups, self._spool = Cgroups(settings.cgroupfs, procfs), Spool(procfs)
        self._tokens = itertools.count(1)
        self._config_read_at = -CONFIG_SECONDS
        self._has_spool = False
        self.config = SlurmConfig()
        self.steps_by_job: dict[str, Steps] = {}
        self.runs: dict[str, JobRun] = {}  # including those that ended in the last REMEMBER_SECONDS

    @property
    def sees_all(self) -> bool:
        """Whether every job with a step here is among `steps_by_job`."""
        return self._has_spool or (bool(self.cgroups.parents) and not self.cgroups.has_unnamed)

    @property
    def has_slurm(self) -> bool:
        has_spool = self._has_spool and (self.config.conf or self.steps_by_job)
        return bool(self.runs or self.cgroups.parents or has_spool)

    @property
    def hides_jobs(self) -> bool:
        """PrivateData=jobs, which is assumed where Slurm runs and slurm.conf cannot be read."""
        return self.config.hides_jobs if self.config.conf else self.has_slurm

    @property
    def directories(self) -> list[str]:
        """The folders in which jobs are looked for."""
        return [*self.cgroups.parents, *[self.config.spool] * self._has_spool]

    def scan(self, now: float) -> None:
        self._read_config(now, CONFIG_SECONDS if self.config.conf else NO_CONFIG_SECONDS)
        sockets = self._spool.scan(self.config, now)
        self._has_spool = sockets is not None
        if (sockets or {}).keys() - self.runs.keys():
            self._read_config(now, NO_CONFIG_SECONDS)  # Slurm may have been reconfigured
            if not self.cgroups.parents:
                self.cgroups.search_again()
        if not self.config.node_is_known and len(self._spool.nodes) == 1:  # slurmd -N
            self._node_name = next(iter(self._spool.nodes))
            self._read_config(now, 0)
        self.steps_by_job = dict(sockets or {})
        for job_id, steps in self.cgroups.scan(self.config.node, now).items():
            ids = steps.ids | self.steps_by_job.get(job_id, steps).ids
            self.steps_by_job[job_id] = Steps(ids, steps.uid)

    def job_of(self, lineage: list[Task]) -> str | None:
        return self.cgroups.job_of(lineage[0].pid) or job_of_ancestor(lineage, self._procfs)

    def is_in_step(self, job_id: str) -> bool:
        """Whether our own process runs in a step of this job."""
        lineage = self._procfs.lineage(os.getpid())
        return job_id in self.steps_by_job and bool(lineage) and self.job_of(lineage) == job_id

    def present(self, reported: Iterable[str], now: float) -> dict[str, JobRun]:
        """The jobs with a step here, plus the `reported` ones unless we saw them end."""
        self.runs = {
            job_id: run
            for job_id, run in self.runs.items()
            if job_id in self.steps_by_job
            or job_id in reported
            or now - run.last_seen < REMEMBER_SECONDS
        }
        present = {}
        for job_id in {*self.steps_by_job, *reported}:
            run, steps = self.runs.get(job_id), self.steps_by_job.get(job_id)
            if run and steps is None and run.steps.lasting:
                continue
            if not run or (steps and steps != run.steps and not steps.continues(run.steps)):
                run = self.runs[job_id] = JobRun(str(next(self._tokens)), Steps(), now, now)
            if steps:
                run.steps, run.uid = steps, run.uid if steps.uid is None else steps.uid
            run.last_seen, present[job_id] = now, run
        return present

    def is_suspended(self, job_id: str, run: JobRun, now: float) -> bool:
        if now >= run.suspension_due:
            frozen = self.cgroups.is_suspended(job_id)
            run.suspended = self._spool.is_suspended(job_id) if frozen is None else frozen
            run.suspension_due = now + SUSPENSION_SECONDS
        return run.suspended

    def _read_config(self, now: float, age: float) -> None:
        if now - self._config_read_at >= age:
            self._config_read_at = now
            config = call_with_timeout(1.0, lambda: find_config(self._node_name, self._node_hint))
            if config and (config.conf or not self.config.conf):
                self.config = config
