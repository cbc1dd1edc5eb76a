"""Slurm as a Scheduler. Each method imports its own part, since no caller needs them all."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from gpumond.host.procfs import Procfs, Task
from gpumond.jobs.settings import JobSettings
from gpumond.jobs.slurm.cgroups import job_of, own_job
from gpumond.jobs.slurm.config import SlurmConfig, find_config
from gpumond.model.gpu import Gpu
from gpumond.model.job import Ending, Mismatch, ScheduledJob

if TYPE_CHECKING:
    from gpumond.jobs.slurm.local import LocalJobs
    from gpumond.jobs.slurm.srun import SlurmJob
    from gpumond.jobs.slurm.tracker import SlurmTracker
    from gpumond.model.checkup import Checkup


class Slurm:
    name = "Slurm"

    def __init__(self, settings: JobSettings) -> None:
        self._settings, self._node_hint = settings.slurm, settings.node_name

    @cached_property
    def _config(self) -> SlurmConfig:
        return find_config(self._settings.node_name, self._node_hint)

    def is_here(self) -> bool:
        return self._config.conf is not None

    def cluster(self) -> str:
        return self._config.cluster

    def node(self) -> str:
        return self._config.node

    def tracker(self, pods: object) -> "SlurmTracker":
        from gpumond.jobs.slurm.tracker import SlurmTracker

        return SlurmTracker(self._settings, self._node_hint)

    def hides_jobs(self) -> bool:
        return self._scanned().hides_jobs

    def secret(self) -> bytes:
        return b""

    def own_job(self) -> str | None:
        return own_job(self._settings)

    def job_of(self, pid: int) -> str | None:
        return job_of(pid, self._settings, self.node())

    def users_jobs(self) -> dict[str, str]:
        from gpumond.jobs.slurm.srun import users_jobs

        return users_jobs(self._config)

    def find_job(self, job_id: str, is_own: bool) -> "SlurmJob":
        from gpumond.jobs.slurm.srun import SlurmJob

        return SlurmJob(self._config, job_id, by_number=is_own)

    def job_processes(self, job_id: str) -> list[Task]:
        from gpumond.jobs.slurm.srun import job_processes

        return job_processes(Procfs(self._settings.procfs), job_id, self.node())

    def drain(self, reason: str, seconds: float, supersedes: Callable[[str], bool]) -> str:
        from gpumond.jobs.slurm.controller import Controller

        # It runs two commands.
        return Controller(self._config, seconds / 2).drain(reason, supersedes)

    def mark(self, fault: str, reason: str) -> bool:
        return False  # its health check drains, and only an operator resumes

    def describe(self, job_id: str) -> ScheduledJob | None:
        from gpumond.jobs.slurm.ending import describe

        return describe(self._config, job_id)

    def end(self, job: ScheduledJob, how: Ending) -> None:
        from gpumond.jobs.slurm.ending import end

        end(self._config, job, how)

    def examine(self, gpus: Sequence[Gpu], mismatches: Sequence[Mismatch]) -> Iterator["Checkup"]:
        from gpumond.jobs.slurm.doctor import examine

        return examine(self._scanned(), self._settings, gpus, mismatches)

    def _scanned(self) -> "LocalJobs":
        from gpumond.jobs.slurm.local import LocalJobs

        local = LocalJobs(self._settings, self._node_hint)
        local.scan(time.time())
        return local
