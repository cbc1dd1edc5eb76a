"""Whether a process is a job's, and whose it is, by what the kernel says."""

import re
from pathlib import Path
from typing import NamedTuple

from gpumond.host.procfs import Procfs, read
from gpumond.jobs.slurm.cgroups import Cgroups
from gpumond.jobs.slurm.config import find_config
from gpumond.jobs.slurm.steps import job_of_ancestor

_IDS = re.compile(r"^(?:Uid|Gid|Groups):(.*)", re.MULTILINE)


class Identity(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...]


def identity_in_job(
    pid: int, job_id: str, procfs: Procfs, cgroupfs: str = "/sys/fs/cgroup"
) -> Identity | None:
    """None unless it is in that job, and its user could debug it but for Yama. Never root."""
    cgroups = Cgroups(cgroupfs, procfs)
    cgroups.scan(find_config().node, 0)
    if job_id != (cgroups.job_of(pid) or job_of_ancestor(procfs.lineage(pid), procfs)):
        return None
    status = f"{procfs.root}/{pid}/status"
    try:
        lines = _IDS.findall(read(status, 2**20) or "")
        uids, gids, groups = (tuple(map(int, line.split())) for line in lines)
        # A process that has made itself undumpable, as those with secrets do, shows as root's.
        debugger = Path(status).stat().st_uid
    except (OSError, ValueError):
        return None
    plain = set(uids) == {debugger} and len(set(gids)) == 1
    return Identity(debugger, gids[0], groups) if plain and debugger else None
