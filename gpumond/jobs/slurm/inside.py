"""The job that gpumond itself was started in. Only for this job is the environment trusted."""

import os
from collections.abc import Sequence

from gpumond.host.procfs import Procfs
from gpumond.jobs.slurm.cgroups import Cgroups, job_in
from gpumond.jobs.slurm.config import SlurmConfig
from gpumond.jobs.slurm.gres import Device, Numbering
from gpumond.jobs.slurm.hostlist import numbers
from gpumond.jobs.slurm.steps import job_of_ancestor
from gpumond.model.job import Hold


def own_job(procfs: str = "/proc", cgroupfs: str = "/sys/fs/cgroup") -> str | None:
    if os.environ.get("SLURM_SCRIPT_CONTEXT") in ("prolog_slurmd", "epilog_slurmd"):
        return None
    proc, pid = Procfs(procfs), os.getpid()
    by_cgroup = job_in(proc.cgroups(pid))
    if by_cgroup and not by_cgroup.isdecimal():
        cgroups = Cgroups(cgroupfs, proc)
        cgroups.scan(os.environ.get("SLURMD_NODENAME", ""), 0)
        by_cgroup = cgroups.job_of(pid)
    # The variable comes last: the tasks of a heterogeneous job all have the first part's id.
    candidates = by_cgroup, job_of_ancestor(proc.lineage(pid), proc), os.environ.get("SLURM_JOB_ID")
    return next((job for job in candidates if job and job.isascii() and job.isdecimal()), None)


def granted(
    positions: Sequence[int], numbering: Numbering, visible: Sequence[Device]
) -> list[Hold]:
    """Where Slurm constrains devices, NVML shows the job's GPUs alone, numbered from 0."""
    if len(set(positions)) == len(visible):
        return [device.hold for device in visible]
    return [hold for hold in numbering.holds(positions) if hold]


def from_environment(
    config: SlurmConfig, numbering: Numbering, visible: Sequence[Device]
) -> list[Hold]:
    """For when Slurm cannot be asked. On a job's other nodes SLURM_JOB_GPUS is the first's."""
    if config.constrains_devices:
        return [device.hold for device in visible]
    for name in "SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES":
        if listed := os.environ.get(name):
            uuids = tuple(word for word in listed.split(",") if word.startswith(("GPU-", "MIG-")))
            named = [u.hold for u in visible if (u.hold.mig_uuid or u.hold.gpu).startswith(uuids)]
            return named or granted(numbers(listed), numbering, visible)
    return []
