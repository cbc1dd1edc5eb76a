"""Without a scheduler, a job is the processes that one launcher started."""

from collections.abc import Callable, Container, Sequence
from itertools import pairwise, takewhile

from gpumond.host.procfs import Procfs, Task
from gpumond.host.programs import LAUNCHERS, SHELLS, is_launcher
from gpumond.jobs.owners import Owners, is_service
from gpumond.model.gpu import Gpu
from gpumond.model.job import Allocation, Job, launcher_id

# fmt: off
# Shells and the like start unrelated programs, so their children are separate jobs.
SUPERVISORS = {*SHELLS, "init", "systemd", "sshd", "su", "sudo", "screen", "cron", "crond", "make",
               "xargs", "parallel", "perl", "raylet", "tini", "docker-init"}
# fmt: on


class LauncherTracker:
    settling = False

    def __init__(self, procfs_root: Callable[[], str]) -> None:
        self._procfs_root, self._procfs = procfs_root, Procfs(procfs_root())
        self._owners = Owners(self._procfs, self._job_of)

    def update(self, gpus: Sequence[Gpu], now: float) -> Allocation:
        self._procfs.root, owners = self._procfs_root(), self._owners
        owners.update(gpus, now)
        jobs = (
            Job(job_id, use.holds, owners.user_names.get(use.uid), uid=use.uid, source="launcher")
            for job_id, use in sorted(owners.open_gpus.items())
        )
        return Allocation(tuple(jobs), owners.by_pid)

    def close(self) -> None:
        """There is nothing to stop."""

    def _job_of(self, lineage: list[Task], compute_pids: set[int]) -> str | None:
        if lineage[0].pid not in compute_pids or is_service(lineage):
            return None
        return launcher_id(_launcher_of(lineage, compute_pids, self._procfs).pid)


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
