"""A process's rank, by what each launcher leaves in /proc. No rank is better than a wrong one."""

import re

from gpumond.host.procfs import Procfs
from gpumond.host.programs import (
    COLLECTIVE_THREADS,
    RANK_VARIABLES,
    SHELLS,
    WRAPPERS,
    Program,
    has_thread,
    program_of,
)

_VLLM = re.compile(r"\S+::Worker((?:_[A-Z]{2,3}[0-9]{1,6})+)")
# Under v1, only cpuacct is sure to number tasks across nodes: before 23.11.1, others do not.
_SLURM_TASK = re.compile(
    r"^[0-9]+:(?:[^:]*cpuacct[^:]*)?:.*/step_[0-9]+/(?:user/)?task_([0-9]+)$", re.MULTILINE
)
_SPAWN_PIPE = re.compile(r"pipe_handle=([0-9]{1,9})")
_STORE_THREADS = ("pt_tcpstore",)


def rank_of(procfs: Procfs, pid: int, program: Program) -> int | None:
    """None unless the process's launcher says so, in something that we may read."""
    stat = procfs.stat(pid)
    if places := _vllm_places(program):
        siblings = procfs.all_children(stat.parent) if stat else []
        return _vllm_rank(places, [_vllm_places(program_of(procfs, one)) for one in siblings])
    parent = program_of(procfs, stat.parent) if stat and program.marks else Program()
    if stat and program.is_spawned and not is_numbered(program, parent):
        return _spawn_rank(procfs, pid, stat.parent)  # its variables are its parent's
    is_other = is_started_by_rank(program, parent)
    if stat and is_other and (others := _started(procfs, stat.parent, parent)):
        return _lightning_rank(program.marks["LOCAL_RANK"], others)
    if "LOCAL_RANK" not in program.marks and (others := _started(procfs, pid, program)):
        return _lightning_rank(0, others)
    if not is_numbered(program, Program()):
        return _slurm_task(procfs, pid)
    if program.marks == parent.marks and program.is_worker_of(parent):
        return None
    return next((program.marks[name] for name in RANK_VARIABLES if name in program.marks), None)


def is_numbered(program: Program, parent: Program) -> bool:
    """Whether it has a rank that it did not inherit."""
    if _VLLM.match(program.command):
        return program.command != parent.command
    names = *RANK_VARIABLES, "LOCAL_RANK"
    return any(program.marks[n] != parent.marks.get(n) for n in names if n in program.marks)


def is_started_by_rank(program: Program, parent: Program) -> bool:
    """Lightning's first process on a node starts the others, and gives them only local ranks."""
    return (
        program.marks.get("LOCAL_RANK", 0) > 0
        and {"NODE_RANK", "WORLD_SIZE"} <= program.marks.keys()
        and "LOCAL_RANK" not in parent.marks
        and all(program.marks.get(name) == parent.marks.get(name) for name in RANK_VARIABLES)
    )


def _started(procfs: Procfs, pid: int, program: Program) -> list[Program]:
    """The other ranks of the node, if this process is Lightning's first."""
    if not (stat := procfs.stat(pid)) or stat.name in WRAPPERS:
        return []
    # A loader is a fork, and reading a process that is stuck would hold a thread.
    stats = filter(None, map(procfs.stat, procfs.all_children(pid)))
    children = (program_of(procfs, child.pid) for child in stats if not child.forked)
    return [child for child in children if is_started_by_rank(child, program)]


def _lightning_rank(local: int, others: list[Program]) -> int | None:
    """Past the first node it takes the number of ranks on each, which only a count can give."""
    node, world = others[0].marks["NODE_RANK"], others[0].marks["WORLD_SIZE"]
    count = 1 + max(other.marks["LOCAL_RANK"] for other in others)
    # If one more would fit as well, the last may have exited.
    fitting = [n for n in (count, count + 1) if world % n == 0 and (node + 1) * n <= world]
    return node * count + local if not node or fitting == [count] else None


def _spawn_rank(procfs: Procfs, pid: int, parent: int) -> int | None:
    """mp.spawn numbers its children in the order in which it starts them.

    Those are their ranks if the first is rank 0, which is the one that serves the group's store.
    The parent keeps two descriptors for each child, so the number of the pipe on a child's command
    line gives the order, and shows a gap where one has exited.
    """
    pipes = {
        child: int(pipe[1])
        for child in procfs.all_children(parent)
        if has_thread(procfs, child, COLLECTIVE_THREADS)
        and (pipe := _SPAWN_PIPE.search(program_of(procfs, child).command))
    }
    order = sorted(pipes, key=pipes.__getitem__)
    if pid not in order or not has_thread(procfs, order[0], _STORE_THREADS):
        return None
    place = order.index(pid)
    return place if pipes[pid] == pipes[order[0]] + 2 * place else None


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
