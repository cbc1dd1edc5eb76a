"""A job's CPU time and memory, from its cgroup."""

import re
from pathlib import Path

from gpumond.host.procfs import read
from gpumond.jobs.slurm.hostlist import numbers
from gpumond.model.job import HostUsage

NO_LIMIT = 2**62  # v1 gives about 2**63 for none

_V1 = re.compile(r"(.*)/[^/]+/(slurm[^/]*/uid_[0-9]+/[^/]+)")


def cgroup_usage(path: str) -> HostUsage:
    """Under v1, `path` is the job's folder in any controller.

    Memory is what the kernel cannot drop: anonymous and shared. Its own totals and peaks count the
    page cache too, with which any job that reads a data set fills its limit.
    """
    if v1 := _V1.fullmatch(path):
        cpuacct, memory, cpuset = (f"{v1[1]}/{c}/{v1[2]}" for c in ("cpuacct", "memory", "cpuset"))
        if not Path(cpuacct).is_dir():  # systemd's link to the joint mount is missing
            cpuacct = f"{v1[1]}/cpu,cpuacct/{v1[2]}"
        ticks, rate = _number(f"{cpuacct}/cpuacct.usage"), 1e9
        anonymous, shared = _fields(f"{memory}/memory.stat", "total_rss", "total_shmem")
        limit = _number(f"{memory}/memory.limit_in_bytes")
    else:
        cpuset, (ticks,), rate = path, _fields(f"{path}/cpu.stat", "usage_usec"), 1e6
        anonymous, shared = _fields(f"{path}/memory.stat", "anon", "shmem")
        limit = _number(f"{path}/memory.max")
    return HostUsage(
        cpu_seconds=None if ticks is None else ticks / rate,
        # Not the effective set, which is the whole node where Slurm does not confine jobs.
        cpus=len(numbers((read(f"{cpuset}/cpuset.cpus") or "").strip())) or None,
        memory_bytes=None if anonymous is None else anonymous + (shared or 0),
        limit_bytes=limit if limit and limit < NO_LIMIT else None,
        memory_source=None if anonymous is None else "cgroup",
    )


def _number(path: str) -> int | None:
    text = (read(path, 32) or "").strip()
    return int(text) if text.isdecimal() else None


def _fields(path: str, *names: str) -> list[int | None]:
    text = read(path) or ""
    found = (re.search(rf"^{name} ([0-9]{{1,20}})$", text, re.MULTILINE) for name in names)
    return [int(match[1]) if match else None for match in found]
