"""A job's summary and saved stacks, for its output file and for `status --job`."""

import time
from pathlib import Path
from typing import cast

from gpumond.daemon.client import ask_status, tell_daemon
from gpumond.daemon.state_dir import of_own_jobs
from gpumond.export.status_schema import StatusJson
from gpumond.export.text.job import job_summary
from gpumond.host.own_files import append, append_privately, is_private
from gpumond.jobs.epilog import ending_job, in_epilog, output_file
from gpumond.model.text import printable
from gpumond.stacks import saved
from gpumond.stacks.saved import Saved
from gpumond.wording.terminal import paragraph

END_SECONDS = 12  # by then the job's usage is up to date, even if it is still listed


def summary_of(state_dir: str | None, job_id: str) -> str:
    """From this user's daemon inside that job if there is one, or else from the node's."""
    inside = None if state_dir else of_own_jobs().get(job_id)
    status = (inside and ask_status(str(inside))) or _final_status(state_dir, job_id)
    summary, stacks = job_summary(status, job_id), saved.stacks_of(status, job_id)
    return f"{summary}\n{stacks.text}" if stacks else summary


def append_summary(state_dir: str | None) -> None:
    """The first node writes the summary. The others only add their stacks, if they have any."""
    job_id, node, nodes = ending_job()
    if node != nodes[0] and not saved.exists(job_id):
        return
    status = _final_status(state_dir, job_id)
    had_gpus = any(job["job_id"] == job_id for job in status["jobs"])
    if not had_gpus or not (output := output_file(job_id)):
        return
    stacks = saved.stacks_of(status, job_id)
    beside = output.with_name(f"gpumond-stacks-{job_id}.txt")
    if node == nodes[0]:
        has_others = len(set(nodes)) > 1
        lines = [job_summary(status, job_id), paragraph(_scope(job_id, node, has_others))]
        lines += [_in_summary(stacks, status["node"], output, beside)] if stacks else []
        if stacks and has_others:
            lines.append(paragraph(f"Other nodes add the stacks that they have to {beside.name}."))
        append(output, "\n".join(["", *lines, ""]))
    elif stacks:
        append_privately(beside, _titled(stacks, status["node"]))


def _final_status(state_dir: str | None, job_id: str) -> StatusJson:
    """An epilog may come before the daemon has seen the job end, which closes its account."""
    deadline = time.monotonic() + END_SECONDS
    while True:
        status = cast(StatusJson, tell_daemon(state_dir, "status"))
        running = any(job["job_id"] == job_id and job["end"] is None for job in status["jobs"])
        if not (running and in_epilog() and time.monotonic() < deadline):
            return status
        time.sleep(0.5)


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
