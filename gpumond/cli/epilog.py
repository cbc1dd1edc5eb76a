import argparse
import os
from pathlib import Path

from gpumond.cli.status import with_last_seconds
from gpumond.export.text.job import job_summary
from gpumond.host.own_files import append, append_privately, is_own_file, is_private
from gpumond.jobs.slurm.config import find_config
from gpumond.jobs.slurm.controller import NoAnswer
from gpumond.jobs.slurm.hostlist import expand
from gpumond.jobs.slurm.output import batch_job, output_paths
from gpumond.model.errors import UserError
from gpumond.model.text import printable
from gpumond.stacks import saved
from gpumond.stacks.saved import Saved
from gpumond.wording.terminal import paragraph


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
    is_first = next(expand(nodes), config.node) == config.node
    # One node writes the summary and asks the controller. The others only hand in their stacks.
    if not is_first and not saved.exists(job_id):
        return 0
    status = with_last_seconds(args.state_dir, job_id)
    if not any(job["job_id"] == job_id for job in status["jobs"]):  # it had no GPU
        return 0
    try:
        job = batch_job(config, job_id)
    except NoAnswer as error:
        raise UserError(f"no summary for job {job_id}: {error}") from None
    if not job or job["StdOut"] == os.devnull:
        return 0
    paths = output_paths(job, os.environ)
    if not (output := next(filter(is_own_file, map(Path, paths)), None)):
        raise UserError(f"no summary for job {job_id}: cannot append to {paths[0]} as its owner")
    stacks = saved.stacks_of(status, job_id)
    beside = output.with_name(f"gpumond-stacks-{job_id}.txt")
    if is_first:
        has_others = any(node != config.node for node in expand(nodes))
        lines = [job_summary(status, job_id), paragraph(_scope(job_id, config.node, has_others))]
        lines += [_in_summary(stacks, status["node"], output, beside)] if stacks else []
        if stacks and has_others:
            lines.append(paragraph(f"Other nodes add the stacks that they have to {beside.name}."))
        append(output, "\n".join(["", *lines, ""]))
    elif stacks:
        append_privately(beside, _titled(stacks, status["node"]))
    return 0


def _scope(job_id: str, node: str, has_others: bool) -> str:
    if has_others:
        return f"This covers one node only, {node}. For all nodes, run `gpumond job {job_id}`."
    return f"This covers one node, {node}. For the job's history, run `gpumond job {job_id}`."


def _in_summary(stacks: Saved, node: str, output: Path, beside: Path) -> str:
    """Stacks show a user's paths and code, so they go only where nobody else can read."""
    if not stacks.private or is_private(output):
        return stacks.text
    try:
        append_privately(beside, _titled(stacks, node))
    except OSError as error:
        why = f"others can read this file, and {beside.name} cannot be written: {error.strerror}"
        return saved.no_stacks(why)
    return f"Stacks of the hang: in {beside.name} beside this file, as others can read this one."


def _titled(stacks: Saved, node: str) -> str:
    return f"{printable(node)}:\n{stacks.text}\n"
