"""Finds a user's running job, starts a step of our own in it, and there finds its processes."""

import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpumond.host.procfs import Procfs, Task
from gpumond.host.programs import environment_of
from gpumond.host.slurm_jobs import job_in, job_of_ancestor
from gpumond.jobs.slurm.config import SlurmConfig, find_program
from gpumond.jobs.slurm.controller import Controller, NoAnswer, UnknownJob
from gpumond.jobs.slurm.hostlist import expand
from gpumond.model.errors import UserError
from gpumond.model.text import abridged

OWN_MARK = "GPUMOND_WHY"  # in the environment of our own step
SECONDS = 4.0  # for squeue, of the 15 that the whole command has

_JOB_ID = re.compile(r"[0-9]{1,10}([_+][0-9]{1,10})?")
_OPTIONS = (
    # It shares all that the job has, so it waits for no free CPU, GPU or memory.
    "--overlap", "--whole", "--mem=0", "--cpu-bind=none", "--ntasks-per-node=1",
    # One node's failure does not end the others' tasks.
    "--kill-on-bad-exit=0", "--no-kill", "--wait=0",
    "--input=all", "--mpi=none", "--export=ALL", "--chdir=/", "--job-name=gpumond-why", "--quiet",
)  # fmt: skip
# srun takes its defaults from these, and inside a job they describe another step.
_INHERITED = "SLURM_", "SLURMD_", "SRUN_"
_NEEDED = "SLURM_JWT", "SLURM_CONF_SERVER", "SLURM_SACK_"


class QueueRow(NamedTuple):
    """A job, a task of an array, or a part of a heterogeneous job."""

    number: str  # what srun --jobid takes
    id: str  # as squeue shows it: 4, 4_0 or 4+1
    uid: str
    user: str
    state: str
    hosts: str
    name: str

    @property
    def job(self) -> str:
        return self.id.partition("+")[0]

    @property
    def nodes(self) -> list[str]:
        return list(expand(self.hosts))


class SlurmJob:
    node_noun, at_once, start_seconds = "node", sys.maxsize, 0.0
    indexes: Mapping[str, int] = {}

    def __init__(self, config: SlurmConfig, job: str, by_number: bool) -> None:
        self._conf, self._parts = config.conf, _running_parts(config, job, by_number)
        self.id = self._parts[0].job
        self.nodes = list(dict.fromkeys(node for part in self._parts for node in part.nodes))

    def run(self, command: Callable[[str], Sequence[str]]) -> Iterator["subprocess.Popen[bytes]"]:
        if not (srun := find_program("srun")):
            raise UserError("srun was not found; on the job's node, use `gpumond why --pid PID`")
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_INHERITED) or name.startswith(_NEEDED)
        }
        for part in self._parts:
            if not (nodes := [node for node in part.nodes if node in self.nodes]):
                continue
            job, size = [f"--jobid={part.number}"], len(nodes)
            if component := part.id.partition("+")[2]:
                job = [f"--jobid={part.job}", f"--het-group={component}"]
            job += [f"--nodelist={','.join(nodes)}"] * (size < len(part.nodes))
            options = *job, f"--nodes={size}", f"--ntasks={size}", *_OPTIONS
            yield subprocess.Popen(
                [srun, *options, *command(part.number)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment | {"SLURM_CONF": str(self._conf), OWN_MARK: "1"},
                start_new_session=True,
            )


def users_jobs(config: SlurmConfig) -> dict[str, str]:
    return {row.job: row.name for row in _squeue(config, "--states=R", f"--user={os.getuid()}")}


def _running_parts(config: SlurmConfig, job: str, by_number: bool) -> list[QueueRow]:
    """The job's rows, or an error that says why it cannot be looked at.

    One task of an array has the array's own number. `by_number` means that task.
    """
    if not _JOB_ID.fullmatch(job):
        raise UserError(f"{job!r} is no job: give a number such as 42, 42_0 or pid-4711")
    rows = _squeue(config, "--states=all", f"--jobs={job}")
    rows = [row for row in rows if not by_number or "_" not in row.id or row.number == job]
    if not rows:
        raise UserError(f"Slurm knows no job {job}; it may have ended a while ago")
    first, running = rows[0], [row for row in rows if row.state == "RUNNING"]
    if first.uid != str(os.getuid()):
        way = "only its owner can look into it"
        if os.getuid() == 0:  # Slurm does not let even root start a step in another's job
            way = "run this as that user, or `gpumond why --pid PID` on the job's node"
        raise UserError(f"job {job} belongs to {first.user}; {way}")
    if not running:
        state = first.state.lower().replace("_", " ")
        raise UserError(
            f"job {job} is not running (Slurm says: {state}), so it has no ranks to see"
        )
    if len({row.job for row in running}) > 1:
        tasks = abridged([row.id for row in running])
        raise UserError(f"job {job} is an array; name one task: {tasks}")
    return running


def _squeue(config: SlurmConfig, *arguments: str) -> list[QueueRow]:
    try:
        rows = Controller(config, SECONDS).squeue("AiUuTNj", "-a", *arguments)
    except UnknownJob:
        return []
    except NoAnswer as error:
        raise UserError(
            f"cannot ask Slurm: {error}; on the job's node, `gpumond why --pid PID` needs no Slurm"
        ) from None
    return [QueueRow(*row) for row in rows]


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
