"""Kubernetes as a Scheduler. Each method imports its own part, since no caller needs them all."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from gpumond.host.procfs import Procfs, Task
from gpumond.jobs.settings import JobSettings
from gpumond.model.errors import UserError
from gpumond.model.gpu import Gpu
from gpumond.model.job import Ending, Mismatch, PodHold, ScheduledJob

if TYPE_CHECKING:
    from gpumond.jobs.kubernetes.kubectl import Workload
    from gpumond.jobs.kubernetes.tracker import KubernetesTracker
    from gpumond.model.checkup import Checkup


class Kubernetes:
    name = "Kubernetes"

    def __init__(self, settings: JobSettings) -> None:
        self._settings = settings

    def is_here(self) -> bool:
        return self._settings.kubernetes.has_kubelet()

    def cluster(self) -> str:
        return ""

    def node(self) -> str:
        """In a task that `why` or `top` has started, that is its pod."""
        given = os.environ.get("GPUMOND_POD") or self._settings.node_name
        return given or os.uname().nodename.lower()

    def tracker(self, pods: Sequence[PodHold]) -> "KubernetesTracker":
        from gpumond.jobs.kubernetes.tracker import KubernetesTracker

        return KubernetesTracker(self._settings, pods)

    def hides_jobs(self) -> bool:
        """One namespace may not list another's pods."""
        return self.is_here()

    def secret(self) -> bytes:
        from gpumond.jobs.kubernetes.api import Api

        return Api(self._settings.kubernetes).account_uid().encode()

    def own_job(self) -> str | None:
        """The daemon's pod watches the whole node, and a workload's pod sees only its own GPUs."""
        return None

    def job_of(self, pid: int) -> str | None:
        return None

    def users_jobs(self) -> dict[str, str]:
        from gpumond.jobs.kubernetes.kubectl import users_jobs

        return users_jobs()

    def find_job(self, job_id: str, is_own: bool) -> "Workload":
        from gpumond.jobs.kubernetes.kubectl import Workload

        return Workload(job_id)

    def job_processes(self, job_id: str) -> list[Task]:
        from gpumond.jobs.kubernetes.guest import job_processes

        return job_processes(Procfs())

    def drain(self, reason: str, seconds: float, supersedes: Callable[[str], bool]) -> str:
        return "not drained: under Kubernetes the daemon does that, if kubernetes.on-fault is set"

    def mark(self, fault: str, reason: str) -> bool:
        from gpumond.jobs.kubernetes.node import mark

        return mark(self._settings.kubernetes, self.node(), fault, reason)

    def describe(self, job_id: str) -> ScheduledJob | None:
        raise UserError("gpumond does not end Kubernetes workloads")

    def end(self, job: ScheduledJob, how: Ending) -> None:
        raise UserError("gpumond does not end Kubernetes workloads")

    def examine(self, gpus: Sequence[Gpu], mismatches: Sequence[Mismatch]) -> Iterator["Checkup"]:
        from gpumond.jobs.kubernetes.doctor import examine

        return examine(self._settings, self.node(), mismatches)
