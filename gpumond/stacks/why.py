"""Finds the job that the user means, and samples its ranks."""

from gpumond.analysis.why import Answer, answer
from gpumond.host.procfs import Procfs
from gpumond.host.ranks import ranks_under
from gpumond.jobs.scheduler import Scheduler, local_scheduler
from gpumond.model.errors import UserError
from gpumond.model.job import launcher_id, parse_launcher_id
from gpumond.model.text import abridged
from gpumond.stacks.look import sample_node
from gpumond.stacks.processes import own_launchers
from gpumond.stacks.step import sample_job


def answer_for_job(typed: str | None, ask_ras: bool, due: float) -> Answer:
    """By default the job that we run in, or else the user's only one."""
    scheduler, own = local_scheduler(), None
    job_id = (own := scheduler.own_job()) or _only_job(scheduler) if typed is None else typed
    if (pid := parse_launcher_id(job_id)) is not None:
        return answer_for_launcher(pid, ask_ras)
    job = scheduler.find_job(job_id, is_own=bool(own))
    return answer(job.id, *sample_job(job, ask_ras, due), all_nodes=True)


def answer_for_launcher(pid: int, ask_ras: bool) -> Answer:
    procfs = Procfs()
    if not (task := procfs.task(pid)):
        raise UserError(f"there is no process {pid}")
    if task.name == "srun":
        raise UserError(f"pid {pid} is srun, whose tasks Slurm starts: run `gpumond why JOB`")
    samples = sample_node(procfs, ranks_under(procfs, pid), ask_ras)
    return answer(launcher_id(pid), [samples], launcher=pid)


def _only_job(scheduler: Scheduler) -> str:
    launchers = {launcher_id(task.pid): task.name for task in own_launchers(Procfs())}
    try:
        jobs = scheduler.users_jobs() if scheduler.is_here() else {}
    except UserError:
        if not launchers:
            raise
        jobs = {}
    if not (choices := jobs or launchers):
        raise UserError(
            f"you have no running {scheduler.name} job and no launcher here; give --pid PID"
        )
    if len(choices) > 1:
        named = abridged(f"{job} ({name[:24]})" for job, name in choices.items())
        raise UserError(f"you have {len(choices)} jobs; name one: {named}")
    return next(iter(choices))
