"""Reads each job's CPU time and memory: from its cgroup, or else from its processes."""

import math
import time

from gpumond.host import cgroups
from gpumond.host.procfs import Procfs
from gpumond.jobs.trees import ProcessTrees
from gpumond.model.job import Allocation, HostUsage, RunKey

# What a job uses after the last read is lost with its cgroup, which matters most to a short job.
YOUNG_SECONDS = 60.0
YOUNG_INTERVAL, INTERVAL, LONGEST_INTERVAL = 4.0, 10.0, 30.0
CPU_SHARE = 0.0003  # of a core; reads grow rarer on a node with many processes


class Meter:
    def __init__(self, procfs: Procfs) -> None:
        self._trees = ProcessTrees(procfs)
        self._in_cgroup: dict[RunKey, tuple[bool, bool]] = {}  # its CPU time, and its memory
        self._due = self._young_until = -math.inf
        self._cost = 0.0

    def is_due(self, allocation: Allocation, now: float) -> bool:
        runs = set(_runs(allocation))
        return runs != self._in_cgroup.keys() or (bool(runs) and now >= self._due)

    def read(self, allocation: Allocation, now: float) -> dict[RunKey, HostUsage]:
        start, usage, in_cgroup = time.thread_time(), {}, {}
        for run in _runs(allocation):
            path = allocation.cgroups.get(run[0])
            own = usage[run] = cgroups.usage(path) if path else HostUsage()
            # A cgroup that is being removed must not hand over to a sum that counts otherwise.
            cpu, memory = self._in_cgroup.get(run, (False, False))
            in_cgroup[run] = cpu or own.cpu_seconds is not None, memory or bool(own.memory_source)
        launchers = {(job.id, job.run): job.launcher for job in allocation.jobs}
        summed = self._trees.read({r: launchers[r] for r, has in in_cgroup.items() if not all(has)})
        for run, total in summed.items():
            cpu, memory = in_cgroup[run]
            if not cpu:
                usage[run] = usage[run]._replace(cpu_seconds=total.cpu_seconds)
            if not memory:
                usage[run] = usage[run]._replace(
                    memory_bytes=total.memory_bytes, memory_source=total.memory_source
                )
        # The lesser of two, since the first look at the processes costs the most.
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


def _runs(allocation: Allocation) -> list[RunKey]:
    return [(job.id, job.run) for job in allocation.jobs if job.holds]
