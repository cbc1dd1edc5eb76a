"""Finds the job that the user means, and samples its ranks."""

import math
import time
from contextlib import closing
from itertools import filterfalse

from gpumond.analysis.why import Answer
from gpumond.host.procfs import Procfs
from gpumond.host.ranks import own_jobs, ranks_under
from gpumond.jobs.scheduler import RunningJob, Scheduler, local_scheduler, scheduler_for
from gpumond.model.errors import UserError
from gpumond.model.job import launcher_id, parse_launcher_id
from gpumond.model.text import abridged
from gpumond.stacks import ras
from gpumond.stacks.node import sample_node
from gpumond.stacks.step import Step, numbered
from gpumond.stacks.wire import Receiver

OWN_SECONDS = 3.5  # of the command's time, for starting and judging
JUDGING_SECONDS = 0.03  # more for each node, so a large job waits less
LEAST_SECONDS = 5.0  # what a crowded node needs beyond the look, however long finding the job took


def answer_for_job(
    typed: str | None, ask_ras: bool, due: float, seconds: float, may_extend: bool
) -> Answer:
    """By default the job that we run in, or else the user's only one.

    With `may_extend`, a job whose tasks are slow to start may take longer than `due`.
    """
    scheduler, own = local_scheduler(), None
    job_id = (own := scheduler.own_job()) or _only_job(scheduler) if typed is None else typed
    if (pid := parse_launcher_id(job_id)) is not None:
        return answer_for_launcher(pid, ask_ras, seconds)
    job = scheduler_for(job_id).find_job(job_id, is_own=bool(own))
    nodes, turns = job.nodes, max(1, math.ceil(len(job.nodes) / job.at_once))
    due += turns * (job.start_seconds + seconds) - seconds if may_extend else 0
    due += ras.SECONDS * ask_ras - OWN_SECONDS - JUDGING_SECONDS * len(nodes)
    due = max(due, time.monotonic() + seconds + LEAST_SECONDS)
    # A crowded node may look for longer. Most of the spare time is kept for starting.
    spare = (due - time.monotonic() - ras.SECONDS * ask_ras) / turns - seconds
    return _ask_nodes(job, due, nodes[0] if ask_ras else "", str(seconds), str(spare / 4))


def _ask_nodes(job: RunningJob, due: float, *arguments: str) -> Answer:
    """From what the nodes have sent in time."""
    receiver, silence = Receiver(), "its task ended without an answer"
    with closing(Step(job, "gpumond.stacks.node", *arguments)) as step:
        while not step.has_ended and not receiver.has_heard(job.nodes):
            if (left := due - time.monotonic()) <= 0:
                hint = "; give a longer --timeout" if job.start_seconds else ""
                silence = f"no answer in time{hint}"
                break
            for line in filterfalse(receiver.take, step.read(left)):
                step.overhear(line)
    looks, unanswered = receiver.outcome(job.nodes, step.error or silence)
    return Answer(job.id, numbered(job, looks), unanswered, True, job.node_noun)


def answer_for_launcher(pid: int, ask_ras: bool, seconds: float) -> Answer:
    procfs = Procfs()
    if not (task := procfs.task(pid)):
        raise UserError(f"there is no process {pid}")
    if task.name == "srun":
        raise UserError(f"pid {pid} is srun, whose tasks Slurm starts: run `gpumond why JOB`")
    samples = sample_node(procfs, ranks_under(procfs, pid), ask_ras, seconds=seconds)
    return Answer(launcher_id(pid), [samples])


def _only_job(scheduler: Scheduler) -> str:
    launchers = {launcher_id(task.pid): task.name for task in own_jobs(Procfs())}
    try:
        jobs = scheduler.users_jobs() if scheduler.is_here() else {}
    except UserError:
        if not launchers:
            raise
        jobs = {}
    if not (jobs or launchers or scheduler.is_here()):
        remote = scheduler_for("")
        if remote.name != scheduler.name:
            scheduler, jobs = remote, remote.users_jobs()
    if not (choices := jobs or launchers):
        raise UserError(
            f"you have no running {scheduler.name} job and no launcher or training process here; "
            "give --pid PID"
        )
    if len(choices) > 1:
        named = abridged(f"{job} ({name[:24]})" for job, name in choices.items())
        raise UserError(f"you have {len(choices)} jobs; name one: {named}")
    return next(iter(choices))
