"""Whether a process is a job's, and whose it is, by what the kernel says."""

from gpumond.host.procfs import Identity, Procfs
from gpumond.jobs.slurm.cgroups import Cgroups
from gpumond.jobs.slurm.config import find_config
from gpumond.jobs.slurm.steps import job_of_ancestor


def identity_in_job(
    pid: int, job_id: str, procfs: Procfs, cgroupfs: str = "/sys/fs/cgroup"
) -> Identity | None:
    """None unless it is in that job, and its user could debug it but for Yama. Never root."""
    cgroups = Cgroups(cgroupfs, procfs)
    cgroups.scan(find_config().node, 0)
    if job_id != (cgroups.job_of(pid) or job_of_ancestor(procfs.lineage(pid), procfs)):
        return None
    return procfs.identity(pid)
