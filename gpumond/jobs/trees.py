"""The CPU time and memory of a job with no cgroup: the processes under its launcher or steps."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpumond.host.procfs import Procfs, Stat
from gpumond.jobs.slurm.steps import job_of_stepd
from gpumond.model.job import HostUsage, RunKey

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")


@dataclass
class _Tree:
    members: dict[int, Stat] = field(default_factory=dict)
    ended_ticks: int = 0  # of processes that no member waited for, such as a finished step
    ticks: int = 0


class ProcessTrees:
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
        stats = (
            self._seen.get(pid) or self._procfs.process_stat(pid) for pid in self._procfs.pids()
        )
        self._seen = {stat.pid: stat for stat in stats if stat}
        children: dict[int, list[int]] = {}
        roots: dict[str | None, list[int]] = {}
        for pid, stat in self._seen.items():
            children.setdefault(stat.parent, []).append(pid)
            if stat.name == "slurmstepd":
                job_id = job_of_stepd(self._procfs.task(pid), self._procfs)
                roots.setdefault(job_id, []).append(pid)
        usage = {}
        for run, tree in self._trees.items():
            launcher = [top] if (top := runs[run]) else []
            if self._follow(tree, roots.get(run[0], launcher), children):
                usage[run] = HostUsage(
                    tree.ticks / _TICKS_A_SECOND,
                    memory_bytes=(memory := self._memory(tree.members)),
                    memory_source=None if memory is None else "processes",
                )
        return usage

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
            heir = before[pid].parent
            for _ in before:
                heir = before[heir].parent if heir in before and heir not in members else heir
            tree.ended_ticks += 0 if heir in members else before[pid].cpu_ticks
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
