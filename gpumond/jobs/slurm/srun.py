"""Starts a step of our own in a running job, and from that step finds the job's processes."""

import os
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence

from gpumond.host.procfs import Procfs, Task
from gpumond.host.programs import environment_of
from gpumond.jobs.slurm.cgroups import job_in
from gpumond.jobs.slurm.config import SlurmConfig, find_program
from gpumond.jobs.slurm.queue import QueueRow
from gpumond.jobs.slurm.steps import job_of_ancestor
from gpumond.model.errors import UserError

OWN_MARK = "GPUMOND_WHY"  # in the environment of our own step

_OPTIONS = (
    # It shares all that the job has, so it waits for no free CPU, GPU or memory.
    "--overlap", "--whole", "--mem=0", "--cpu-bind=none", "--ntasks-per-node=1",
    # One node's failure does not end the others' tasks.
    "--kill-on-bad-exit=0", "--no-kill", "--wait=0",
    "--input=none", "--mpi=none", "--export=ALL", "--chdir=/", "--job-name=gpumond-why", "--quiet",
)  # fmt: skip
# srun takes its defaults from these, and inside a job they describe another step.
_INHERITED = "SLURM_", "SLURMD_", "SRUN_"
_NEEDED = "SLURM_JWT", "SLURM_CONF_SERVER", "SLURM_SACK_"


class SlurmJob:
    def __init__(self, config: SlurmConfig, parts: Sequence[QueueRow]) -> None:
        self._config, self._parts = config, parts
        self.id = parts[0].job
        self.nodes = list(dict.fromkeys(node for part in parts for node in part.nodes))

    def run(self, command: Callable[[str], Sequence[str]]) -> Iterator["subprocess.Popen[bytes]"]:
        return (_srun(self._config, part, command(part.number)) for part in self._parts)


def _srun(config: SlurmConfig, part: QueueRow, command: Sequence[str]) -> "subprocess.Popen[bytes]":
    if not (srun := find_program("srun")):
        raise UserError("srun was not found; on the job's node, use `gpumond why --pid PID`")
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_INHERITED) or name.startswith(_NEEDED)
    }
    leader, _, component = part.id.partition("+")
    job = (
        (f"--jobid={leader}", f"--het-group={component}")
        if component
        else (f"--jobid={part.number}",)
    )
    size = len(part.nodes)
    return subprocess.Popen(
        [srun, *job, f"--nodes={size}", f"--ntasks={size}", *_OPTIONS, *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment | {"SLURM_CONF": str(config.conf), OWN_MARK: "1"},
        start_new_session=True,
    )


def job_processes(procfs: Procfs, job: str, node: str) -> list[Task]:
    """Those of all its steps. The caller is itself in the job, and is left out."""
    cgroup = job_in(procfs.cgroups(os.getpid()))  # its name may not hold the job's number
    in_job = [task for task in procfs.own_tasks() if _is_in(procfs, task, job, cgroup)]
    foreign = {task.pid for task in in_job if _is_foreign(environment_of(procfs, task.pid), node)}
    # A child may have no environment of its own to tell by, as py-spy has none.
    return [
        task
        for task in in_job
        if (lineage := procfs.lineage(task.pid)) and foreign.isdisjoint(one.pid for one in lineage)
    ]


def _is_in(procfs: Procfs, task: Task, job: str, cgroup: str | None) -> bool:
    if task.name == "slurmstepd":
        return False
    if cgroup:
        return job_in(procfs.cgroups(task.pid)) == cgroup
    # Without cgroups, only its environment tells of a process whose parent has exited.
    by_parents = job_of_ancestor(procfs.lineage(task.pid), procfs)
    return job == (by_parents or environment_of(procfs, task.pid).get("SLURM_JOB_ID"))


def _is_foreign(variables: Mapping[str, str], node: str) -> bool:
    """One of our own, or one of another slurmd on the same machine."""
    return OWN_MARK in variables or variables.get("SLURMD_NODENAME", node) != node
