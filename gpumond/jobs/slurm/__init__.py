"""Slurm as a Scheduler. Each method imports its own part, since no caller needs them all."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from gpumond.host.procfs import Procfs, Task
from gpumond.jobs.settings import JobSettings
from gpumond.jobs.slurm import inside
from gpumond.jobs.slurm.cgroups import Cgroups
from gpumond.jobs.slurm.config import SlurmConfig, find_config
from gpumond.jobs.slurm.steps import job_of_ancestor
from gpumond.model.gpu import Gpu

if TYPE_CHECKING:
    from gpumond.jobs.slurm.local import LocalJobs
    from gpumond.jobs.slurm.srun import SlurmJob
    from gpumond.jobs.slurm.tracker import SlurmTracker
    from gpumond.model.checkup import Checkup


class Slurm:
    name = "Slurm"

    def __init__(self, settings: JobSettings) -> None:
        self._settings, self._node_hint = settings.slurm, settings.node_name
        self._procfs = Procfs(settings.slurm.procfs)

    @cached_property
    def _config(self) -> SlurmConfig:
        return find_config(self._settings.node_name, self._node_hint)

    def is_here(self) -> bool:
        return self._config.conf is not None

    def cluster(self) -> str:
        return self._config.cluster

    def node(self) -> str:
        return self._config.node

    def tracker(self, settings: Callable[[], JobSettings]) -> "SlurmTracker":
        from gpumond.jobs.slurm.tracker import SlurmTracker

        return SlurmTracker(lambda: settings().slurm, self._node_hint)

    def hides_jobs(self) -> bool:
        return self._scanned().hides_jobs

    def own_job(self) -> str | None:
        return inside.own_job(self._settings.procfs, self._settings.cgroupfs)

    def job_of(self, pid: int) -> str | None:
        cgroups = Cgroups(self._settings.cgroupfs, self._procfs)
        cgroups.scan(self.node(), 0)
        return cgroups.job_of(pid) or job_of_ancestor(self._procfs.lineage(pid), self._procfs)

    def users_jobs(self) -> dict[str, str]:
        from gpumond.jobs.slurm.queue import own_running

        return {row.job: row.name for row in own_running(self._config)}

    def find_job(self, job_id: str, is_own: bool) -> "SlurmJob":
        from gpumond.jobs.slurm.queue import running_parts
        from gpumond.jobs.slurm.srun import SlurmJob

        return SlurmJob(self._config, running_parts(self._config, job_id, by_number=is_own))

    def job_processes(self, job_id: str) -> list[Task]:
        from gpumond.jobs.slurm.srun import job_processes

        return job_processes(self._procfs, job_id, self.node())

    def drain(self, reason: str, seconds: float) -> str:
        from gpumond.jobs.slurm.drain import drain

        return drain(self._config, reason, seconds)

    def examine(self, gpus: Sequence[Gpu], mismatches: Sequence[str]) -> Iterator["Checkup"]:
        from gpumond.jobs.slurm.doctor import examine

        return examine(self._scanned(), self._settings, gpus, mismatches)

    def _scanned(self) -> "LocalJobs":
        from gpumond.jobs.slurm.local import LocalJobs

        local = LocalJobs(self._settings, self._node_hint, self._procfs)
        local.scan(time.time())
        return local
