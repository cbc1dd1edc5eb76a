"""Which processes are a job's ranks, and which of a user's processes are jobs."""

from collections import defaultdict
from itertools import takewhile
from typing import NamedTuple

from gpumond.host.procfs import MAX_DEPTH, Procfs, Task, read
from gpumond.host.programs import (
    COLLECTIVE_THREADS,
    CUDA_THREADS,
    LOADER,
    READ_SECONDS,
    WRAPPERS,
    Program,
    has_thread,
    is_launcher,
    program_of,
)
from gpumond.host.rank_numbers import is_numbered, is_started_by_rank
from gpumond.host.timeout import call_with_timeout

_MAX_MAPS = 2**22


class _Candidate(NamedTuple):
    pid: int
    program: Program
    communicates: bool  # it has the threads of a process group
    computes: bool  # those, or CUDA's


def ranks_under(procfs: Procfs, pid: int) -> list[int]:
    """The ranks that a process has started, or itself. A shell or a launcher is never one."""
    found = [candidate.pid for candidate in _search(procfs, pid, MAX_DEPTH, Program())]
    stat = procfs.stat(pid)
    if found or not stat or stat.name in WRAPPERS or program_of(procfs, pid).is_launcher:
        return sorted(found)
    return [pid]


def _search(procfs: Procfs, pid: int, depth: int, above: Program) -> list[_Candidate]:
    stat = procfs.stat(pid)
    if not stat or not depth or stat.name == LOADER:
        return []
    program = program_of(procfs, pid)
    if program.is_helper(stat.name) and not is_numbered(program, above):
        return []
    children = procfs.all_children(pid)
    below = [one for child in children for one in _search(procfs, child, depth - 1, program)]
    if stat.name in WRAPPERS or (program.is_launcher and not below):
        return _likeliest(below, program)
    communicates = has_thread(procfs, pid, COLLECTIVE_THREADS)
    computes = communicates or has_thread(procfs, pid, CUDA_THREADS)
    return _choose(_Candidate(pid, program, communicates, computes), below)


def _likeliest(below: list[_Candidate], wrapper: Program) -> list[_Candidate]:
    """A script may start a monitor or the like beside the ranks."""
    return [one for one in below if one.computes or is_numbered(one.program, wrapper)] or below


def _choose(own: _Candidate, below: list[_Candidate]) -> list[_Candidate]:
    """Decides whether the ranks are a program itself, those that it has started, or both."""
    others = [one for one in below if one.communicates]
    if own.computes:  # Lightning's rank 0 starts the others; a launcher may just have used CUDA
        return [own] * (own.communicates or not others) + others
    if any(is_started_by_rank(one.program, own.program) for one in below):  # and has yet to connect
        return [own, *(one for one in below if is_started_by_rank(one.program, own.program))]
    launched = [one for one in below if one.computes or is_numbered(one.program, own.program)]
    if launched or "RANK" in own.program.marks:
        return launched or [own]
    # Nothing says which is which. A launcher starts several alike, and does not fork them.
    started = [one for one in below if one.program.command != own.program.command]
    alike = len({one.program.command.partition(" ")[0] for one in started}) == 1
    return started if alike and len(started) > 1 else [own]


def own_jobs(procfs: Procfs) -> list[Task]:
    """The outermost process of each of the user's jobs, of the likeliest kind that there is.

    Jobs with several ranks come first, then programs on a GPU, and then any that uses PyTorch.
    """
    own = {task.pid: task for task in procfs.own_tasks()}
    kinds: dict[int, list[int]] = defaultdict(list)
    for pid, task in own.items():
        if is_launcher(procfs, task) or has_thread(procfs, pid, COLLECTIVE_THREADS):
            kinds[0].append(pid)
        elif has_thread(procfs, pid, CUDA_THREADS):
            kinds[1].append(pid)
        elif _has_torch(procfs, task):
            kinds[2].append(pid)
    members = {pid for pids in kinds.values() for pid in pids}

    def outermost(pid: int) -> Task:
        lineage = list(takewhile(lambda task: task.pid in own, procfs.lineage(pid)))
        if launchers := [task for task in lineage if is_launcher(procfs, task)]:
            return launchers[-1]
        top = next((task for task in reversed(lineage) if task.pid in members), own[pid])
        # A script may be the launcher, and give each process its rank.
        if top.parent in own and top.parent != 1 and "RANK" in program_of(procfs, top.pid).marks:
            return top if "RANK" in program_of(procfs, top.parent).marks else own[top.parent]
        return top

    return sorted(set(map(outermost, kinds[min(kinds, default=0)])))


def _has_torch(procfs: Procfs, task: Task) -> bool:
    if task.name in (LOADER, *WRAPPERS) or program_of(procfs, task.pid).is_helper(task.name):
        return False
    path = f"{procfs.root}/{task.pid}/maps"
    return "/libtorch" in (call_with_timeout(READ_SECONDS, lambda: read(path, _MAX_MAPS)) or "")
