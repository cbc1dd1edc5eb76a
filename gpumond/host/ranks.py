"""Which processes are a job's ranks, and the number of each."""

import re
from typing import NamedTuple

from gpumond.host.procfs import MAX_DEPTH, Procfs, read
from gpumond.host.programs import LOADER, RANK_VARIABLES, SHELLS, WRAPPERS, Program, program_of

_VLLM = re.compile(r"\S+::Worker((?:_[A-Z]{2,3}[0-9]{1,6})+)")
# Under v1, only cpuacct is sure to number tasks across nodes: before 23.11.1, others do not.
_SLURM_TASK = re.compile(
    r"^[0-9]+:(?:[^:]*cpuacct[^:]*)?:.*/step_[0-9]+/(?:user/)?task_([0-9]+)$", re.MULTILINE
)
_COLLECTIVE_THREADS = "pt_gloo", "gloo_tcp", "pt_nccl", "NCCL"
_CUDA_THREADS = "cuda-EvtHandlr", "cuda0"


def rank_of(procfs: Procfs, pid: int, program: Program) -> int | None:
    """None unless the process's launcher says so, in something that we may read."""
    stat = procfs.stat(pid)
    if places := _vllm_places(program):
        siblings = procfs.all_children(stat.parent) if stat else []
        return _vllm_rank(places, [_vllm_places(program_of(procfs, one)) for one in siblings])
    if not program.marks:
        return _slurm_task(procfs, pid)
    parent = program_of(procfs, stat.parent) if stat else Program()
    if program.marks == parent.marks and program.is_worker_of(parent):
        return None  # as under mp.spawn, where every child inherits its parent's number
    return next((program.marks[name] for name in RANK_VARIABLES if name in program.marks), None)


def _vllm_places(program: Program) -> tuple[int, ...]:
    """A worker's place in each dimension of parallelism, the outermost first."""
    title = _VLLM.match(program.command)
    places = dict(re.findall(r"([A-Z]+)([0-9]+)", title[1] if title else ""))
    if "EP" in places and "PP" not in places:  # it counts across all the others
        return (int(places["EP"]),)
    return tuple(int(place) for name, place in places.items() if name not in ("EP", "DCP"))


def _vllm_rank(places: tuple[int, ...], siblings: list[tuple[int, ...]]) -> int | None:
    """Titles do not give a dimension's size, so it is taken from the siblings' highest place."""
    alike = [other for other in siblings if len(other) == len(places)]
    rank = 0
    for depth, place in enumerate(places):
        if rank and len({other[:depth] for other in alike}) < 2:
            return None
        rank = rank * (1 + max((other[depth] for other in alike), default=0)) + place
    return rank


def _slurm_task(procfs: Procfs, pid: int) -> int | None:
    """A task's cgroup also holds all that it starts, so it names only the task itself."""
    task = _SLURM_TASK.search(procfs.cgroups(pid))
    if not task:
        return None
    for ancestor in procfs.lineage(pid)[1:]:
        if ancestor.name == "slurmstepd":
            return int(task[1])
        if ancestor.name not in SHELLS or len(procfs.children(ancestor.pid)) != 1:
            break
    return None


class _Candidate(NamedTuple):
    pid: int
    program: Program
    communicates: bool  # it has the threads of a process group
    computes: bool  # those, or CUDA's


def ranks_under(procfs: Procfs, pid: int) -> list[int]:
    """The ranks that a process has started, or itself. A shell or a launcher is never one."""
    found = [candidate.pid for candidate in _search(procfs, pid, MAX_DEPTH, Program())]
    stat = procfs.stat(pid)
    return sorted(found) or ([pid] if stat and stat.name not in WRAPPERS else [])


def _search(procfs: Procfs, pid: int, depth: int, above: Program) -> list[_Candidate]:
    stat = procfs.stat(pid)
    if not stat or not depth or stat.name == LOADER:
        return []
    program = program_of(procfs, pid)
    if program.is_helper(stat.name) and not _is_numbered(program, above):
        return []
    children = procfs.all_children(pid)
    below = [one for child in children for one in _search(procfs, child, depth - 1, program)]
    if stat.name in WRAPPERS:
        return _likeliest(below, program)
    threads = [read(f"{thread}/comm") or "" for thread in procfs.threads(pid)]
    communicates = any(name.startswith(_COLLECTIVE_THREADS) for name in threads)
    computes = communicates or any(name.startswith(_CUDA_THREADS) for name in threads)
    return _choose(_Candidate(pid, program, communicates, computes), below)


def _likeliest(below: list[_Candidate], wrapper: Program) -> list[_Candidate]:
    """A script may start a monitor or the like beside the ranks."""
    return [one for one in below if one.computes or _is_numbered(one.program, wrapper)] or below


def _is_numbered(program: Program, parent: Program) -> bool:
    """Whether it has a rank that it did not inherit."""
    if _VLLM.match(program.command):
        return program.command != parent.command
    return bool(program.marks) and program.marks != parent.marks


def _choose(own: _Candidate, below: list[_Candidate]) -> list[_Candidate]:
    """Decides whether the ranks are a program itself, those that it has started, or both."""
    others = [one for one in below if one.communicates]
    if own.computes:  # Lightning's rank 0 starts the others; a launcher may just have used CUDA
        return [own] * (own.communicates or not others) + others
    launched = [one for one in below if one.computes or _is_numbered(one.program, own.program)]
    if launched or "RANK" in own.program.marks:
        return launched or [own]
    # Nothing says which is which. A launcher starts several alike, and does not fork them.
    started = [one for one in below if one.program.command != own.program.command]
    alike = len({one.program.command.partition(" ")[0] for one in started}) == 1
    return started if alike and len(started) > 1 else [own]
