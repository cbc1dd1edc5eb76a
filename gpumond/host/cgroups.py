"""Reads the files of a cgroup, v1 or v2."""

import re
from collections.abc import Iterator

from gpumond.host.procfs import entries, pids_in, read

_THROTTLED = re.compile(r"^throttled_(usec|time) ([0-9]+)", re.MULTILINE)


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


def cpu_lineage(root: str, membership: str) -> list[str]:
    """The cgroups whose CPU quota binds a process, from the text of /proc/PID/cgroup."""
    lines = (line.split(":", 2) for line in membership.split("\n") if line.count(":") >= 2)
    paths = {name: path for _, names, path in lines for name in names.split(",")}
    mount, path = (f"{root}/cpu", paths["cpu"]) if "cpu" in paths else (root, paths.get(""))
    if path is None or "/.." in path:  # outside our cgroup namespace
        return []
    parts = path.rstrip("/").split("/")
    return [mount + "/".join(parts[: depth + 1]) for depth in range(len(parts))]


def throttled_seconds(path: str) -> float | None:
    found = _THROTTLED.search(read(f"{path}/cpu.stat") or "")
    return int(found[2]) / (1e6 if found[1] == "usec" else 1e9) if found else None
