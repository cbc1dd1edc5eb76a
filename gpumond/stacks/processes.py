"""Finds the user's ranks and launchers among this node's processes."""

from collections.abc import Iterable

from gpumond.host.procfs import Procfs, Task
from gpumond.host.programs import SHELLS, is_launcher, program_of
from gpumond.host.ranks import ranks_under


def own_launchers(procfs: Procfs) -> list[Task]:
    """The outermost ones, such as torchrun or mpirun."""
    found = {task.pid: task for task in procfs.own_tasks() if is_launcher(procfs, task)}
    above = {pid: {task.pid for task in procfs.lineage(pid)[1:]} for pid in found}
    return [task for task in found.values() if not above[task.pid] & found.keys()]


def ranks_among(procfs: Procfs, processes: Iterable[Task]) -> list[int]:
    """The pids of the ranks among a job's processes."""
    members = {task.pid: task for task in processes}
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
