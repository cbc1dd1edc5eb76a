"""Which jobs are on this node, from local evidence alone."""

import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass

from gpumond.host.procfs import Procfs, Task
from gpumond.host.timeout import call_with_timeout
from gpumond.jobs.slurm.cgroups import Cgroups
from gpumond.jobs.slurm.config import SlurmConfig, find_config
from gpumond.jobs.slurm.settings import SlurmSettings
from gpumond.jobs.slurm.spool import Spool
from gpumond.jobs.slurm.steps import Steps
from gpumond.model.job import Hold

# A job can be absent between two steps. Slurm holds a requeued one back for longer than this.
MEMORY_SECONDS = 120.0
SUSPENSION_SECONDS = 7.0
SITE_SECONDS, NO_SITE_SECONDS = 300.0, 4.0


@dataclass
class Run:
    """One stay of a job on the node."""

    token: str
    trace: Steps
    first_seen: float
    last_seen: float
    used: tuple[Hold, ...] = ()
    uid: int | None = None
    suspended: bool = False
    suspension_due: float = 0


class LocalJobs:
    def __init__(self, settings: SlurmSettings, node_hint: str, procfs: Procfs) -> None:
        self._node_name, self._node_hint, self._procfs = settings.node_name, node_hint, procfs
        self._cgroups, self._spool = Cgroups(settings.cgroupfs, procfs), Spool(procfs)
        self._tokens = itertools.count(1)
        self._site_read = -SITE_SECONDS
        self._has_spool = False
        self.site = SlurmConfig()
        self.traces: dict[str, Steps] = {}
        self.runs: dict[str, Run] = {}  # with those that have only just gone

    @property
    def sees_all(self) -> bool:
        """Whether every job with a step here is among `traces`."""
        return self._has_spool or (bool(self._cgroups.parents) and not self._cgroups.has_unnamed)

    @property
    def has_slurm(self) -> bool:
        return bool(self.runs or self._cgroups.parents) or (
            self._has_spool and bool(self.site.conf or self.traces)
        )

    @property
    def evidence(self) -> list[str]:
        """The folders in which jobs are looked for."""
        return [*self._cgroups.parents, *[self.site.spool] * self._has_spool]

    def scan(self, now: float) -> None:
        self._read_site(now, SITE_SECONDS if self.site.conf else NO_SITE_SECONDS)
        sockets = self._spool.scan(self.site, now)
        self._has_spool = sockets is not None
        if (sockets or {}).keys() - self.runs.keys():
            self._read_site(now, NO_SITE_SECONDS)  # Slurm may have been reconfigured
            if not self._cgroups.parents:
                self._cgroups.search_again()
        if not self.site.node_is_sure and len(self._spool.nodes) == 1:  # slurmd -N
            self._node_name = next(iter(self._spool.nodes))
            self._read_site(now, 0)
        self.traces = dict(sockets or {})
        for job_id, trace in self._cgroups.scan(self.site.node, now).items():
            self.traces[job_id] = Steps(
                trace.marks | self.traces.get(job_id, trace).marks, trace.uid
            )

    def job_of(self, lineage: list[Task]) -> str | None:
        return self._cgroups.job_of(lineage[0].pid) or self._procfs.job_above(lineage)

    def is_in_step(self, job_id: str) -> bool:
        """Whether this very process belongs to a step of the job that has a trace."""
        lineage = self._procfs.lineage(os.getpid())
        return job_id in self.traces and bool(lineage) and self.job_of(lineage) == job_id

    def present(self, reported: Iterable[str], now: float) -> dict[str, Run]:
        """The jobs with a trace, and those otherwise `reported` unless they were seen to end."""
        self.runs = {
            job_id: run
            for job_id, run in self.runs.items()
            if job_id in self.traces or job_id in reported or now - run.last_seen < MEMORY_SECONDS
        }
        present = {}
        for job_id in {*self.traces, *reported}:
            run, trace = self.runs.get(job_id), self.traces.get(job_id)
            if run and trace is None and run.trace.lasting:
                continue
            if not run or (trace and trace != run.trace and not trace.continues(run.trace)):
                run = self.runs[job_id] = Run(str(next(self._tokens)), Steps(), now, now)
            if trace:
                run.trace, run.uid = trace, run.uid if trace.uid is None else trace.uid
            run.last_seen, present[job_id] = now, run
        return present

    def is_suspended(self, job_id: str, run: Run, now: float) -> bool:
        if now >= run.suspension_due:
            frozen = self._cgroups.is_suspended(job_id)
            run.suspended = self._spool.is_suspended(job_id) if frozen is None else frozen
            run.suspension_due = now + SUSPENSION_SECONDS
        return run.suspended

    def _read_site(self, now: float, age: float) -> None:
        if now - self._site_read >= age:
            self._site_read = now
            site = call_with_timeout(1.0, lambda: find_config(self._node_name, self._node_hint))
            if site and (site.conf or not self.site.conf):
                self.site = site
