"""Jobs as their cgroups show them: v1 and v2, by number or by SLUID."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpumond.host import cgroups
from gpumond.host.procfs import Procfs, entries
from gpumond.host.slurm_jobs import DELEGATED, JOB_FOLDER, job_in, job_of_ancestor, job_of_stepd
from gpumond.jobs.settings import SlurmSettings
from gpumond.jobs.slurm.steps import Steps, all_stopped

REREAD_SECONDS = 7.0  # between reads of a job's cgroup
SEARCH_SECONDS = 60.0
V1_CONTROLLERS = ("freezer", "devices", "cpuset", "memory", "cpuacct")


class _JobCgroup(NamedTuple):
    inode: int
    job_id: str | None  # None while a SLUID's number is not known
    steps: Steps | None  # None if no process is left in it
    due: float


class Cgroups:
    def __init__(self, root: str, procfs: Procfs) -> None:
        self._root, self._procfs = root, procfs
        self._search_due = 0.0
        self._folders: dict[str, _JobCgroup] = {}
        self.parents: list[str] = []  # slurmstepd's scope, or Slurm's folder of a v1 controller

    def scan(self, node: str, now: float) -> dict[str, Steps]:
        if now >= self._search_due:
            self.parents, self._search_due = self._search(node), now + SEARCH_SECONDS
        folders = {}
        for path, inode, uid in self._job_folders():
            known = self._folders.get(path)
            if not known or known.inode != inode or now >= known.due:
                named = known.job_id if known and known.inode == inode else None
                job_id, steps = named or self._job_id(path), _read_steps(path, inode, uid)
                known = _JobCgroup(inode, job_id, steps, now + REREAD_SECONDS * bool(job_id))
            folders[path] = known
        self._folders = folders
        return {f.job_id: f.steps for f in folders.values() if f.job_id and f.steps}

    def search_again(self) -> None:
        self._search_due = 0.0

    @property
    def has_unnamed(self) -> bool:
        return any(folder.steps and not folder.job_id for folder in self._folders.values())

    def paths(self) -> dict[str, tuple[str, ...]]:
        """The folder of each job, by its id."""
        return {f.job_id: (path,) for path, f in self._folders.items() if f.job_id and f.steps}

    def job_of(self, pid: int) -> str | None:
        name = job_in(self._procfs.cgroups(pid))
        if not name or name.isdecimal():
            return name
        return next((f.job_id for path, f in self._folders.items() if path.endswith(name)), None)

    def is_suspended(self, job_id: str) -> bool | None:
        path = next((path for path, f in self._folders.items() if f.job_id == job_id), None)
        if not path:
            return None
        groups = [group for group in cgroups.subtree(path) if not group.endswith("/slurm")]
        pids = (pid for group in groups for pid in cgroups.pids(group))
        return any(map(cgroups.is_frozen, groups)) or all_stopped(pids, self._procfs)

    def _search(self, node: str) -> list[str]:
        slices = [e.path for e in entries(self._root) or () if e.name.endswith(".slice")]
        places = [self._root, *(path for path in slices if not DELEGATED.search(path))]
        scopes = _this_nodes_cgroups(places, r"(?:(.+)_)?slurmstepd\.scope", node)
        controllers = [f"{self._root}/{name}" for name in V1_CONTROLLERS]
        return scopes or _this_nodes_cgroups(controllers, r"slurm(?:_(.+))?", node)[:1]

    def _job_folders(self) -> Iterator[tuple[str, int, int | None]]:
        for parent in self.parents:
            for entry in entries(parent) or ():
                if JOB_FOLDER.fullmatch(entry.name):
                    yield entry.path, entry.inode(), None
                elif entry.name.startswith("uid_") and entry.name[4:].isdecimal():
                    for job in entries(entry.path) or ():
                        if JOB_FOLDER.fullmatch(job.name):
                            yield job.path, job.inode(), int(entry.name[4:])

    def _job_id(self, path: str) -> str | None:
        name = path.rpartition("/")[2]
        if name.startswith("job_"):
            return name.removeprefix("job_")
        # A SLUID does not hold the number, but the title of the job's slurmstepd does.
        pids = (p for step in cgroups.children(path) for p in cgroups.pids(f"{step}/slurm"))
        jobs = (job_of_stepd(self._procfs.task(pid), self._procfs) for pid in pids)
        return next(filter(None, jobs), None)


def _this_nodes_cgroups(places: list[str], pattern: str, node: str) -> list[str]:
    """A Slurm built with --enable-multiple-slurmd puts the node's name in the cgroup's."""
    found = [
        (entry.path, match[1])
        for place in places
        for entry in entries(place) or ()
        if (match := re.fullmatch(pattern, entry.name))
    ]
    only_one = len({name for _, name in found}) == 1
    return [path for path, name in found if only_one or name in (None, node)]


def _read_steps(path: str, inode: int, uid: int | None) -> Steps | None:
    if cgroups.is_empty(path):  # Slurm failed to remove it
        return None
    step_ids = {(e.name[5:], e.inode()) for e in entries(path) or () if e.name.startswith("step_")}
    return Steps(frozenset({("", inode), *step_ids}), uid)


def job_of(pid: int, settings: SlurmSettings, node: str) -> str | None:
    """For a single question. The daemon keeps its Cgroups instead."""
    procfs = Procfs(settings.procfs)
    job = job_in(procfs.cgroups(pid))
    if job and not job.isdecimal():  # a SLUID
        folders = Cgroups(settings.cgroupfs, procfs)
        folders.scan(node, 0)
        job = folders.job_of(pid)
    return job or job_of_ancestor(procfs.lineage(pid), procfs)


def own_job(settings: SlurmSettings) -> str | None:
    """The job that gpumond itself was started in. Only for this job is the environment trusted."""
    if os.environ.get("SLURM_SCRIPT_CONTEXT") in ("prolog_slurmd", "epilog_slurmd"):
        return None
    found = job_of(os.getpid(), settings, os.environ.get("SLURMD_NODENAME", ""))
    # The variable comes last: the tasks of a heterogeneous job all have the first part's id.
    job = found or os.environ.get("SLURM_JOB_ID", "")
    return job if job.isascii() and job.isdecimal() else None
