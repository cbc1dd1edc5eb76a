"""Jobs as slurmd's spool directory shows them: one socket for each step."""

import contextlib
import os
import re

from gpumond.host.procfs import Procfs, entries
from gpumond.host.slurm_jobs import job_of_stepd
from gpumond.jobs.slurm.config import SlurmConfig
from gpumond.jobs.slurm.steps import Steps, all_stopped

RESCAN_SECONDS = 60.0

_SOCKET = re.compile(r"(.+)_([0-9]+)\.([0-9]+)(?:\.[0-9]+)?")
_STEP_NAMES = {"4294967290": "interactive", "4294967291": "batch", "4294967292": "extern"}


class Spool:
    def __init__(self, procfs: Procfs) -> None:
        self._procfs = procfs
        self._listing: tuple[SlurmConfig, dict[str, int]] | None = None
        self._sockets: dict[str, Steps] = {}
        self._stepds: dict[str, list[int]] = {}
        self._sees_slurm = False  # hidepid and containers hide its processes
        self._scanned: tuple[frozenset[Steps], float] = frozenset(), 0.0
        self.nodes: set[str] = set()  # the node names in the sockets' file names

    def scan(self, config: SlurmConfig, now: float) -> dict[str, Steps] | None:
        """None if there is no spool directory to read."""
        found = entries(config.spool)
        if found is None:
            return None
        listing = config, {entry.name: entry.inode() for entry in found}
        if listing != self._listing:
            self._listing, self._sockets = listing, self._read_sockets(config, found)

        # A slurmstepd that crashes leaves its socket behind.
        orphaned = self._without_stepd()
        if orphaned and (orphaned != self._scanned[0] or now >= self._scanned[1]):
            self._find_stepds()
            orphaned = self._without_stepd()
            self._scanned = orphaned, now + RESCAN_SECONDS
        if not orphaned or not self._sees_slurm:
            return self._sockets
        return {job: steps for job, steps in self._sockets.items() if steps not in orphaned}

    def is_suspended(self, job_id: str) -> bool:
        stepds = self._stepds.get(job_id, [])
        tasks = (task for stepd in stepds for task in self._procfs.children(stepd))
        return all_stopped(tasks, self._procfs)

    def _read_sockets(self, config: SlurmConfig, found: list[os.DirEntry[str]]) -> dict[str, Steps]:
        ids: dict[str, set[tuple[str, int]]] = {}
        self.nodes = set()
        for entry in found:
            if (name := _SOCKET.fullmatch(entry.name)) and not entry.name.startswith("hwloc_"):
                self.nodes.add(name[1])
                if name[1] == config.node or not config.node_is_known:
                    with contextlib.suppress(OSError):  # inodes are reused, so add the mtime
                        unique = entry.stat().st_mtime_ns + entry.inode()
                        step = _STEP_NAMES.get(name[3], name[3])
                        ids.setdefault(name[2], set()).add((step, unique))
        sockets = {job: Steps(frozenset(step_ids)) for job, step_ids in ids.items()}
        for job, steps in sockets.items():
            if steps.lasting != self._sockets.get(job, Steps()).lasting:
                self._stepds.pop(job, None)  # so that the new step's slurmstepd is looked for
        return sockets

    def _without_stepd(self) -> frozenset[Steps]:
        return frozenset(
            steps
            for job, steps in self._sockets.items()
            if not any(map(self._procfs.exists, self._stepds.get(job, ())))
        )

    def _find_stepds(self) -> None:
        tasks = list(self._procfs.named("slurmd", "slurmstepd"))
        self._stepds, self._sees_slurm = {}, bool(tasks)
        for task in tasks:
            if job := job_of_stepd(task, self._procfs):
                self._stepds.setdefault(job, []).append(task.pid)
