"""The job whose epilog we run in. Of the schedulers, only Slurm has epilogs."""

import os
from pathlib import Path

from gpumond.host.own_files import is_own_file
from gpumond.jobs.slurm.config import find_config
from gpumond.jobs.slurm.controller import NoAnswer
from gpumond.jobs.slurm.hostlist import expand
from gpumond.jobs.slurm.output import batch_job, output_paths
from gpumond.model.errors import UserError


def in_epilog() -> bool:
    return os.environ.get("SLURM_SCRIPT_CONTEXT") == "epilog_slurmd"


def ending_job() -> tuple[str, str, list[str]]:
    """Its id, this node, and all its nodes."""
    job_id, node = os.environ.get("SLURM_JOB_ID", ""), find_config().node
    if not job_id.isdecimal() or os.environ.get("SLURM_JOB_UID") != str(os.geteuid()):
        raise UserError("this runs in a Slurm epilog as the job's user; install gpumond-epilog")
    nodes = os.environ.get("SLURM_JOB_NODELIST") or os.environ.get("SLURM_NODELIST", "")
    return job_id, node, list(expand(nodes)) or [node]


def output_file(job_id: str) -> Path | None:
    """None if it is no batch job, or discards its output. This asks the controller."""
    try:
        job = batch_job(find_config(), job_id)
    except NoAnswer as error:
        raise UserError(f"no summary for job {job_id}: {error}") from None
    if not job or job["StdOut"] == os.devnull:
        return None
    paths = output_paths(job, os.environ)
    if not (output := next(filter(is_own_file, map(Path, paths)), None)):
        raise UserError(f"no summary for job {job_id}: cannot append to {paths[0]} as its owner")
    return output
