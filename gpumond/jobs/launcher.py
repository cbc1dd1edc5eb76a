"""Without a scheduler, a job is the processes that one launcher started."""

from collections.abc import Container
from itertools import pairwise, takewhile

from gpumond.host.procfs import Procfs, Task
from gpumond.host.timeout import call_with_timeout

# fmt: off
# Names are as the kernel keeps them: 15 characters at most.
LAUNCHERS = {"torchrun", "pt_elastic", "deepspeed", "accelerate", "horovodrun", "mpirun", "mpiexec",
             "mpiexec.hydra", "hydra_pmi_proxy", "orterun", "orted", "prterun", "prted"}
LAUNCHER_MODULES = ("torch.distributed.", "deepspeed.launcher.", "accelerate.commands.")
# What starts unrelated programs side by side.
STARTERS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "init", "systemd", "sshd",
            "su", "sudo", "screen", "cron", "crond", "make", "xargs", "parallel", "perl", "raylet",
            "tini", "docker-init"}
# fmt: on


def launcher_of(lineage: list[Task], on_gpu: Container[int], procfs: Procfs) -> Task:
    """The process that stands for the job of lineage[0]. It never belongs to another user."""
    own = list(takewhile(lambda task: task.uid == lineage[0].uid, lineage))
    if known := [task for task in own if task.name in LAUNCHERS]:
        return known[-1]
    for child, parent in pairwise(own):
        if parent.pid not in on_gpu and _runs_launcher(parent, procfs):
            return parent
        # A notebook's kernel or a terminal's shell leads a session; a spawned rank does not.
        if child.leads_session or parent.name in STARTERS:
            return child
        if parent.pid not in on_gpu:
            return parent
    return own[-1]


def _runs_launcher(task: Task, procfs: Procfs) -> bool:
    """As in `python -m torch.distributed.run` or `python /usr/bin/torchrun`."""
    if not task.name.startswith(("python", "pt_")):
        return False
    words = (call_with_timeout(0.1, lambda: procfs.command(task.pid)) or [])[:5]
    return any(w.startswith(LAUNCHER_MODULES) or w.rpartition("/")[2] in LAUNCHERS for w in words)
