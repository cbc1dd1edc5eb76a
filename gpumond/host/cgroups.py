"""Reads the files of a cgroup, v1 or v2."""

import re
from collections.abc import Iterator
from pathlib import Path

from gpumond.host.procfs import entries, pids_in, read
from gpumond.model.job import HostUsage

ROOT = "/sys/fs/cgroup"
NO_LIMIT = 2**62  # v1 gives about 2**63 for none

_V1 = re.compile(r"(.*)/[^/]+/(slurm[^/]*/uid_[0-9]+/[^/]+)")


def children(path: str) -> list[str]:
    return [entry.path for entry in entries(path) or () if entry.is_dir(follow_symlinks=False)]


def subtree(path: str, depth: int = 3) -> Iterator[str]:
    """The cgroup and its descendants, down to `depth` levels."""
    yield path
    for child in children(path) if depth else ():
        yield from subtree(child, depth - 1)


def pids(path: str) -> list[int]:
    return pids_in(f"{path}/cgroup.procs")


def is_empty(path: str) -> bool:
    """Whether neither the cgroup nor a descendant has a process."""
    if events := read(f"{path}/cgroup.events"):
        return "populated 0" in events
    return all(read(f"{group}/cgroup.procs", 1) == "" for group in subtree(path))


def is_frozen(path: str) -> bool:
    state = read(f"{path}/cgroup.freeze") or read(f"{path}/freezer.state") or ""
    return state.strip() in ("1", "FROZEN", "FREEZING")


def by_controller(membership: str) -> dict[str, str]:
    """A process's cgroups, from the text of /proc/PID/cgroup. That of v2 has the empty name."""
    lines = (line.split(":", 2) for line in membership.split("\n") if line.count(":") >= 2)
    return {name: path for _, names, path in lines for name in names.split(",")}


def cpu_lineage(root: str, membership: str) -> list[str]:
    """The cgroups whose CPU quota binds a process, from the text of /proc/PID/cgroup."""
    paths = by_controller(membership)
    mount, path = (f"{root}/cpu", paths["cpu"]) if "cpu" in paths else (root, paths.get(""))
    if path is None or "/.." in path:  # outside our cgroup namespace
        return []
    parts = path.rstrip("/").split("/")
    return [mount + "/".join(parts[: depth + 1]) for depth in range(len(parts))]


def throttled_seconds(path: str) -> float | None:
    v2, v1 = _fields(f"{path}/cpu.stat", "throttled_usec", "throttled_time")
    return v2 / 1e6 if v2 is not None else v1 / 1e9 if v1 is not None else None


def usage(path: str) -> HostUsage:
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
        cpus=_count_cpus(read(f"{cpuset}/cpuset.cpus") or "") or None,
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


def _count_cpus(text: str) -> int:
    """In a list such as 0-2,5."""
    spans = re.findall("([0-9]+)(?:-([0-9]+))?", text)
    return sum(int(last or first) - int(first) + 1 for first, last in spans)
