"""Which Slurm job a process is in, by what /proc says. That holds for Slurm inside a pod too."""

import re

from gpumond.host.procfs import Procfs, Task

JOB_FOLDER = re.compile(r"job_([0-9]+)|(s[0-9A-HJKMNP-TV-Z]{13})")  # by number or by SLUID
# Users can create cgroups there.
DELEGATED = re.compile(r"/user(?:\.slice|@[0-9]+\.service)(?:/|$)")
_JOB_PATH = re.compile(
    rf"/(?:[^/]*slurmstepd\.scope|slurm(?:_[^/]+)?/uid_[0-9]+)/(?:{JOB_FOLDER.pattern})(?:/|$)"
)
_STEPD_TITLE = re.compile(r"slurmstepd: \[([0-9]+)\.")


def job_in(membership: str) -> str | None:
    """The job id or SLUID in the text of /proc/PID/cgroup."""
    for line in membership.split("\n"):
        if (job := _JOB_PATH.search(line)) and not DELEGATED.search(line[: job.start()]):
            return job[1] or job[2]
    return None


def job_of_stepd(task: Task | None, procfs: Procfs) -> str | None:
    """The job id in a slurmstepd's title. Any user can set a title, so only root's is trusted."""
    if not task or task.uid != 0 or task.name != "slurmstepd":
        return None
    title = _STEPD_TITLE.match(procfs.command(task.pid)[0])
    return title[1] if title else None


def job_of_ancestor(lineage: list[Task], procfs: Procfs) -> str | None:
    return next(filter(None, (job_of_stepd(task, procfs) for task in reversed(lineage))), None)
