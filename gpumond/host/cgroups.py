"""Reads the files of a cgroup, v1 or v2."""

from collections.abc import Iterator

from gpumond.host.procfs import entries, pids_in, read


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
