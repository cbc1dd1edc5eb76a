"""Reads the files of a cgroup, v1 or v2."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from gpumond.host.procfs import entries, pids_in, read, read_line, read_number
from gpumond.model.job import HostUsage

ROOT = "/sys/fs/cgroup"
NO_LIMIT = 2**62  # v1 gives about 2**63 for none

_V1 = re.compile(r"(.*)/[^/]+/(slurm[^/]*/uid_[0-9]+/[^/]+)")
_V1_POD = re.compile(r"(.*?)/memory/(.*kubepods.*)")
# systemd's driver writes a UID with underscores, and a static pod's has no dashes.
_POD = re.compile(r"[/-]pod([0-9a-f][0-9a-f_-]{31,35})(?:\.slice)?(?=[/:]|$)")
_ABOVE_PODS = re.compile("kube|burstable|besteffort")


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
    state = read_line(f"{path}/cgroup.freeze") or read_line(f"{path}/freezer.state")
    return state in ("1", "FROZEN", "FREEZING")


def by_controller(membership: str) -> dict[str, str]:
    """A process's cgroups, from the text of /proc/PID/cgroup. That of v2 has the empty name."""
    lines = (line.split(":", 2) for line in membership.split("\n") if line.count(":") >= 2)
    return {name: path for _, names, path in lines for name in names.split(",")}


def pod_in(membership: str) -> str | None:
    """The UID of a process's pod. The outermost counts, since a pod may run a cluster inside."""
    paths = by_controller(membership)
    path = paths.get("memory") or paths.get("", "")
    pod = _POD.search(path)
    # Users name the cgroups under user.slice themselves.
    if not pod or "/user.slice/" in path[: pod.start() + 1]:
        return None
    return pod[1].replace("_", "-")


def pod_folder(root: str, uid: str) -> str | None:
    """Under v1, that of the memory controller."""
    with contextlib.suppress(LookupError):
        return _pod_folder(root, uid)
    return None


@lru_cache(maxsize=256)
def _pod_folder(root: str, uid: str) -> str:
    """Raises LookupError, which is not cached, since the folder may yet be made."""
    top = f"{root}/memory" if exists(f"{root}/memory") else root
    queue = [path for path in children(top) if not path.endswith("/user.slice")]
    for path in (child for parent in queue for child in children(parent)):
        name = path[path.rindex("/") :]
        if pod := _POD.search(name):
            if pod[1].replace("_", "-") == uid:
                return path
        elif _ABOVE_PODS.search(name):
            queue.append(path)
    raise LookupError(uid)


def exists(path: str) -> bool:
    return Path(path).is_dir()


def cpu_lineage(root: str, membership: str) -> list[str]:
    """The cgroups whose CPU quota binds a process, from the text of /proc/PID/cgroup."""
    paths = by_controller(membership)
    mount, path = (f"{root}/cpu", paths["cpu"]) if "cpu" in paths else (root, paths.get(""))
    if path and "/.." in path:  # outside our cgroup namespace, so only a pod's can be found
        pod, uid = _POD.search(path), pod_in(membership)
        folder = pod_folder(root, uid) if uid else None
        inner = (folder or "").removeprefix(root).removeprefix("/memory")
        path = inner + path[pod.end() :] if pod and folder else None
    if path is None:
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
    if v1 := _V1.fullmatch(path) or _V1_POD.fullmatch(path):
        cpuacct, memory, cpuset = (f"{v1[1]}/{c}/{v1[2]}" for c in ("cpuacct", "memory", "cpuset"))
        if not Path(cpuacct).is_dir():  # systemd's link to the joint mount is missing
            cpuacct = f"{v1[1]}/cpu,cpuacct/{v1[2]}"
        ticks, rate = read_number(f"{cpuacct}/cpuacct.usage"), 1e9
        anonymous, shared = _fields(f"{memory}/memory.stat", "total_rss", "total_shmem")
        limit = read_number(f"{memory}/memory.limit_in_bytes")
    else:
        cpuset, (ticks,), rate = path, _fields(f"{path}/cpu.stat", "usage_usec"), 1e6
        anonymous, shared = _fields(f"{path}/memory.stat", "anon", "shmem")
        limit = read_number(f"{path}/memory.max")
    cpus = "" if _POD.search(path) else read(f"{cpuset}/cpuset.cpus")  # a pod's is the whole node
    return HostUsage(
        cpu_seconds=None if ticks is None else ticks / rate,
        # Not the effective set, which is the whole node where Slurm does not confine jobs.
        cpus=_count_cpus(cpus or "") or None,
        memory_bytes=None if anonymous is None else anonymous + (shared or 0),
        limit_bytes=limit if limit and limit < NO_LIMIT else None,
        memory_source=None if anonymous is None else "cgroup",
    )


def memory_room(path: str) -> int | None:
    """Under v2, how far what the kernel cannot drop is from the limit. None if there is none."""
    kept = _fields(f"{path}/memory.stat", "anon", "shmem", "slab_unreclaimable")
    limit = read_number(f"{path}/memory.max")
    return None if limit is None else limit - sum(filter(None, kept))


def pages(path: str) -> tuple[int | None, int | None]:
    """The bytes that are dirty or being written back, and all memory with the page cache."""
    names = "file_dirty", "file_writeback", "anon", "file"
    if v1 := _V1.fullmatch(path) or _V1_POD.fullmatch(path):
        path = f"{v1[1]}/memory/{v1[2]}"
        names = "total_dirty", "total_writeback", "total_rss", "total_cache"
    sizes = [size for size in _fields(f"{path}/memory.stat", *names) if size is not None]
    return (sum(sizes[:2]), sum(sizes[2:])) if len(sizes) == len(names) else (None, None)


def written_bytes(path: str) -> int | None:
    """To block devices. Only v2 has it, and only where the io controller is on."""
    text = read(f"{path}/io.stat")
    return None if text is None else sum(map(int, re.findall(r" wbytes=([0-9]+)", text)))


def total(figures: Iterable[int | None]) -> int | None:
    """Of a job's cgroups. None unless each has given its own."""
    given = list(figures)
    return sum(filter(None, given)) if given and None not in given else None


def _fields(path: str, *names: str) -> list[int | None]:
    text = read(path) or ""
    found = (re.search(rf"^{name} ([0-9]{{1,20}})$", text, re.MULTILINE) for name in names)
    return [int(match[1]) if match else None for match in found]


def _count_cpus(text: str) -> int:
    """In a list such as 0-2,5."""
    spans = re.findall("([0-9]+)(?:-([0-9]+))?", text)
    return sum(int(last or first) - int(first) + 1 for first, last in spans)
