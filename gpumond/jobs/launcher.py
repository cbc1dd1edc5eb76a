"""Without a scheduler, a job is the processes that one launcher started."""

from collections.abc import Callable, Container, Sequence
from itertools import pairwise, takewhile

from gpumond.host.procfs import Procfs, Task
from gpumond.host.timeout import call_with_timeout
from gpumond.jobs.owners import Owners, is_service
from gpumond.model.gpu import Gpu
from gpumond.model.job import Allocation, Job, launcher_id

# fmt: off
# Names are as the kernel keeps them: 15 characters at most.
LAUNCHERS = {"torchrun", "pt_elastic", "deepspeed", "accelerate", "horovodrun", "mpirun", "mpiexec",
             "mpiexec.hydra", "hydra_pmi_proxy", "orterun", "orted", "prterun", "prted"}
LAUNCHER_MODULES = ("torch.distributed.", "deepspeed.launcher.", "accelerate.commands.")
# Shells and the like start unrelated programs, so their children are separate jobs.
SUPERVISORS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "init", "systemd", "sshd",
               "su", "sudo", "screen", "cron", "crond", "make", "xargs", "parallel", "perl",
               "raylet", "tini", "docker-init"}
# fmt: on


class LauncherScheduler:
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
        if parent.pid not in on_gpu and runs_launcher(parent, procfs):
            return parent
        # A notebook's kernel or a terminal's shell leads a session; a spawned rank does not.
        if child.leads_session or parent.name in SUPERVISORS:
            return child
        if parent.pid not in on_gpu:
            return parent
    return own[-1]


def runs_launcher(task: Task, procfs: Procfs) -> bool:
    """As in `python -m torch.distributed.run` or `python /usr/bin/torchrun`."""
    if not task.name.startswith(("python", "pt_")):
        return False
    words = (call_with_timeout(0.1, lambda: procfs.command(task.pid)) or [])[:5]
    return any(w.startswith(LAUNCHER_MODULES) or w.rpartition("/")[2] in LAUNCHERS for w in words)
