"""Finds the user's ranks and launchers among this node's processes."""

import os
from collections.abc import Mapping

from gpumond.host.procfs import Procfs, Task
from gpumond.host.programs import SHELLS, environment_of, is_launcher, program_of
from gpumond.host.ranks import ranks_under
from gpumond.jobs.slurm.cgroups import job_in
from gpumond.jobs.slurm.steps import job_of_ancestor

OWN_MARK = "GPUMOND_WHY"  # in the environment of the step that looks


def own_launchers(procfs: Procfs) -> list[Task]:
    """The outermost ones, such as torchrun or mpirun."""
    found = {task.pid: task for task in _own_tasks(procfs) if is_launcher(procfs, task)}
    above = {pid: {task.pid for task in procfs.lineage(pid)[1:]} for pid in found}
    return [task for task in found.values() if not above[task.pid] & found.keys()]


def ranks_of_job(procfs: Procfs, job: str, node: str) -> list[int]:
    """Those of all its steps. The caller is itself in the job, and is left out."""
    cgroup = job_in(procfs.cgroups(os.getpid()))  # its name may not hold the job's number
    in_job = {task.pid: task for task in _own_tasks(procfs) if _is_in(procfs, task, job, cgroup)}
    foreign = {pid for pid in in_job if _is_foreign(environment_of(procfs, pid), node)}
    # A child may have no environment of its own to tell by, as py-spy has none.
    members = {
        pid: task
        for pid, task in in_job.items()
        if (lineage := procfs.lineage(pid)) and not any(one.pid in foreign for one in lineage)
    }
    tops = [task.pid for task in members.values() if task.parent not in members]
    found = [members[pid] for top in tops for pid in ranks_under(procfs, top) if pid in members]
    programs = {task.pid: program_of(procfs, task.pid) for task in found if task.name != "srun"}
    shells = {task.pid for task in found if task.name in SHELLS}
    helpers = {t.pid for t in found if t.pid in programs and programs[t.pid].is_helper(t.name)}
    starters = {
        above.pid for t in members.values() if t.name == "srun" for above in procfs.lineage(t.pid)
    }
    # A shell or a `sleep` counts only where the job has nothing else.
    rest = programs.keys() - starters
    tasks = {pid for pid in rest if programs[pid].marks}
    return sorted(programs.keys() - shells - helpers or tasks - shells or tasks or rest)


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


def _own_tasks(procfs: Procfs) -> list[Task]:
    return [task for task in map(procfs.task, procfs.pids()) if task and task.uid == os.getuid()]
