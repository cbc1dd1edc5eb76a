"""Without a scheduler, a job is the processes that one launcher started."""

from collections.abc import Container, Sequence
from itertools import pairwise, takewhile

from gpumond.host.procfs import Procfs, Task
from gpumond.host.programs import LAUNCHERS, SHELLS, is_launcher
from gpumond.jobs.owners import Owners, is_service
from gpumond.jobs.settings import SlurmSettings
from gpumond.model.gpu import Gpu
from gpumond.model.job import Allocation, launcher_id

# fmt: off
# Shells and the like start unrelated programs, so their children are separate jobs.
SUPERVISORS = {*SHELLS, "init", "systemd", "sshd", "su", "sudo", "screen", "cron", "crond", "make",
               "xargs", "parallel", "perl", "raylet", "tini", "docker-init"}
# fmt: on


class LauncherJobs:
    def __init__(self) -> None:
        self._owners = Owners(self._job_of, source="launcher")

    def update(self, gpus: Sequence[Gpu], now: float, settings: SlurmSettings) -> Allocation:
        self._owners.update(gpus, now, settings)
        return Allocation(tuple(sorted(self._owners.jobs.values())), self._owners.by_pid)

    def _job_of(self, lineage: list[Task], compute_pids: set[int]) -> str | None:
        if lineage[0].pid not in compute_pids or is_service(lineage):
            return None
        return launcher_id(_launcher_of(lineage, compute_pids, self._owners.procfs).pid)


def _launcher_of(lineage: list[Task], on_gpu: Container[int], procfs: Procfs) -> Task:
    """The process that stands for the job of lineage[0]. It never belongs to another user."""
    own = list(takewhile(lambda task: task.uid == lineage[0].uid, lineage))
    if known := [task for task in own if task.name in LAUNCHERS]:
        return known[-1]
    for child, parent in pairwise(own):
        if parent.pid not in on_gpu and is_launcher(procfs, parent):
            return parent
        # A notebook's kernel or a terminal's shell leads a session; a spawned rank does not.
        if child.leads_session or parent.name in SUPERVISORS:
            return child
        if parent.pid not in on_gpu:
            return parent
    return own[-1]
