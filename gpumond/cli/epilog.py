import argparse
import contextlib
import os
import stat
from pathlib import Path

from gpumond.cli.status import with_last_seconds
from gpumond.export.text.job import job_summary
from gpumond.jobs.slurm.config import find_config
from gpumond.jobs.slurm.controller import NoAnswer
from gpumond.jobs.slurm.hostlist import expand
from gpumond.jobs.slurm.output import batch_job, output_paths
from gpumond.model.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "deploy/slurm/gpumond-epilog runs this as the job's user, with Slurm's variables."
    )


def run(args: argparse.Namespace) -> int:
    job_id = os.environ.get("SLURM_JOB_ID", "")
    if not job_id.isdecimal() or os.environ.get("SLURM_JOB_UID") != str(os.geteuid()):
        raise UserError("this runs in a Slurm epilog as the job's user; install gpumond-epilog")
    config = find_config()
    nodes = os.environ.get("SLURM_JOB_NODELIST") or os.environ.get("SLURM_NODELIST", "")
    if next(expand(nodes), config.node) != config.node:  # one node writes, and asks the controller
        return 0
    status = with_last_seconds(args.state_dir, job_id)
    if not any(job["job_id"] == job_id for job in status["jobs"]):  # it had no GPU
        return 0
    try:
        job = batch_job(config, job_id)
    except NoAnswer as error:
        raise UserError(f"no summary for job {job_id}: {error}") from None
    if job and job["StdOut"] != os.devnull:
        paths, text = output_paths(job, os.environ), f"\n{job_summary(status, job_id)}\n"
        if not any(_append(path, text) for path in paths):
            raise UserError(
                f"no summary for job {job_id}: cannot append to {paths[0]} as its owner"
            )
    return 0


def _append(path: str, text: str) -> bool:
    """Only to a plain file that exists and is ours."""
    with contextlib.suppress(OSError):
        found = Path(path).stat()
        if stat.S_ISREG(found.st_mode) and found.st_uid == os.geteuid():
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK), "wb") as file:
                file.write(text.encode())
            return True
    return False
