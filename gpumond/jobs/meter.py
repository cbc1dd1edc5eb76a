"""Reads each job's CPU time and memory: from its cgroup, or else from its processes."""

import math
import os
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from gpumond.host import cgroups
from gpumond.host.procfs import Procfs, Stat
from gpumond.host.slurm_jobs import job_of_stepd
from gpumond.model.grouping import grouped
from gpumond.model.job import Allocation, HostUsage, RunKey

# What a job uses after the last read is lost with its cgroup, which matters most to a short job.
YOUNG_SECONDS = 60.0
YOUNG_INTERVAL, INTERVAL, LONGEST_INTERVAL = 4.0, 10.0, 30.0
CPU_SHARE = 0.0003  # of a core; reads grow rarer on a node with many processes
_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")


class Meter:
    def __init__(self, procfs: Procfs) -> None:
        self._trees = _ProcessTrees(procfs)
        self._in_cgroup: dict[RunKey, tuple[bool, bool]] = {}  # its CPU time, and its memory
        self._cpu: dict[RunKey, dict[str, float]] = {}  # by folder, also of pods that have ended
        self._due = self._young_until = -math.inf
        self._cost = 0.0

    def is_due(self, allocation: Allocation, now: float) -> bool:
        runs = set(_runs(allocation))
        return runs != self._in_cgroup.keys() or (bool(runs) and now >= self._due)

    def read(self, allocation: Allocation, now: float) -> dict[RunKey, HostUsage]:
        start, usage, in_cgroup = time.thread_time(), {}, {}
        self._cpu = {run: self._cpu.get(run, {}) for run in _runs(allocation)}
        for run, counted in self._cpu.items():
            own = usage[run] = _of_cgroups(allocation.cgroups.get(run[0], ()), counted)
            # A cgroup that is being removed must not hand over to a sum that counts otherwise.
            cpu, memory = self._in_cgroup.get(run, (False, False))
            in_cgroup[run] = cpu or own.cpu_seconds is not None, memory or bool(own.memory_source)
        launchers = {(job.id, job.run): job.launcher for job in allocation.jobs}
        summed = self._trees.read({r: launchers[r] for r, has in in_cgroup.items() if not all(has)})
        for run, total in summed.items():
            cpu, memory = in_cgroup[run]
            if not cpu:
                usage[run] = usage[run]._replace(cpu_seconds=total.cpu_seconds)
            if not memory and (size := total.memory_bytes) is not None:
                usage[run] = usage[run]._replace(memory_bytes=size, memory_source="processes")
        # The cheaper of the last two reads counts, since a first read costs the most.
        before, self._cost = self._cost, time.thread_time() - start
        seconds = min(before, self._cost) / CPU_SHARE
        if in_cgroup.keys() - self._in_cgroup.keys():
            self._young_until = now + YOUNG_SECONDS
        shortest = YOUNG_INTERVAL if now < self._young_until else INTERVAL
        # In step with the detector's buckets, so that one write of the state file holds both.
        steps = max(1, min(seconds, LONGEST_INTERVAL) // shortest)
        self._due = (now // shortest + steps) * shortest
        self._in_cgroup = in_cgroup
        return usage

    def pids(self, run: RunKey, folders: Collection[str]) -> list[int]:
        """The job's processes: its cgroup's, or else those of the latest read."""
        if groups := [group for folder in folders for group in cgroups.subtree(folder, 8)]:
            return [pid for group in groups for pid in cgroups.pids(group)]
        return self._trees.pids(run)


def _of_cgroups(folders: Collection[str], counted: dict[str, float]) -> HostUsage:
    """`counted` keeps each folder's CPU time, so that the sum does not fall when one goes."""
    parts = {folder: cgroups.usage(folder) for folder in folders}
    read = {folder: one.cpu_seconds for folder, one in parts.items() if one.cpu_seconds is not None}
    counted |= read
    memory = cgroups.total(one.memory_bytes for one in parts.values())
    return HostUsage(
        sum(counted.values()) if read else None,
        cgroups.total(one.cpus for one in parts.values()),
        memory,
        cgroups.total(one.limit_bytes for one in parts.values()),
        None if memory is None else "cgroup",
    )


def _runs(allocation: Allocation) -> list[RunKey]:
    return [(job.id, job.run) for job in allocation.jobs if job.holds]


@dataclass
class _Tree:
    members: dict[int, Stat] = field(default_factory=dict)
    ended_ticks: int = 0  # of processes that no member waited for, such as a finished step
    ticks: int = 0


class _ProcessTrees:
    """For a job with no cgroup: the processes under its launcher or steps."""

    def __init__(self, procfs: Procfs) -> None:
        self._procfs = procfs
        # Each process as it was first seen. The kernel's lists of children are by thread, and a
        # rank has about a hundred.
        self._seen: dict[int, Stat] = {}
        self._trees: dict[RunKey, _Tree] = {}

    def read(self, runs: Mapping[RunKey, int | None]) -> dict[RunKey, HostUsage]:
        """Takes each job's launcher, if it has one. A job with hidden processes is absent."""
        self._trees = {run: self._trees.get(run) or _Tree() for run in runs}
        if not runs:
            self._seen = {}
            return {}
        procfs = self._procfs
        stats = (self._seen.get(pid) or procfs.process_stat(pid) for pid in procfs.pids())
        self._seen = {stat.pid: stat for stat in stats if stat}
        children = grouped((stat.parent, pid) for pid, stat in self._seen.items())
        stepds = (pid for pid, stat in self._seen.items() if stat.name == "slurmstepd")
        roots = grouped((job_of_stepd(procfs.task(pid), procfs), pid) for pid in stepds)
        usage = {}
        for run, tree in self._trees.items():
            launcher = [top] if (top := runs[run]) else []
            if self._follow(tree, roots.get(run[0], launcher), children):
                cpu, memory = tree.ticks / _TICKS_A_SECOND, self._memory(tree.members)
                usage[run] = HostUsage(cpu, memory_bytes=memory)
        return usage

    def pids(self, run: RunKey) -> list[int]:
        return list(self._trees.get(run, _Tree()).members)

    def _follow(self, tree: _Tree, roots: list[int], children: dict[int, list[int]]) -> bool:
        """Reads parents first, so that a child that is reaped meanwhile does not count twice."""
        before, members = tree.members, dict[int, Stat]()
        queue = [*roots, *before]  # an orphan stays a member
        for pid in queue:
            stat = None if pid in members else self._procfs.process_stat(pid)
            if stat and stat.started == before.get(pid, stat).started:
                members[pid] = stat
                queue += children.get(pid, ())
        for pid in before.keys() - members.keys():
            # A member that has waited for it, or for its parent, now counts its time.
            above = before[pid].parent
            for _ in before:
                above = before[above].parent if above in before and above not in members else above
            tree.ended_ticks += 0 if above in members else before[pid].cpu_ticks
        tree.members = members
        tree.ticks = max(tree.ticks, tree.ended_ticks + sum(s.cpu_ticks for s in members.values()))
        return bool(members)

    def _memory(self, members: dict[int, Stat]) -> int | None:
        """Errs low. /proc tells other users how much is resident, but not who shares it.

        A plain sum would count a rank's heap again for each of its loaders. So a forked process
        counts by what it has beyond its parent, and shared memory by its largest user.
        """
        anonymous, shared = {}, 0
        for pid in members:
            sizes = self._procfs.memory(pid)
            if "RssAnon" in sizes:
                anonymous[pid] = sizes["RssAnon"]
                shared = max(shared, sizes.get("RssShmem", 0))
        own = (
            max(0, size - members[pid].forked * anonymous.get(members[pid].parent, 0))
            for pid, size in anonymous.items()
        )
        return sum(own) + shared if anonymous else None
