import argparse
import gc
import json
import time

from gpumond.analysis.why import Answer, answer
from gpumond.host.procfs import Procfs
from gpumond.host.ranks import ranks_under
from gpumond.jobs.slurm.config import SlurmConfig, find_config
from gpumond.jobs.slurm.inside import own_job
from gpumond.model.errors import UserError
from gpumond.model.job import launcher_id, parse_launcher_id
from gpumond.model.settings import duration, parsed
from gpumond.model.text import abridged
from gpumond.stacks import queue
from gpumond.stacks.look import full_look
from gpumond.stacks.processes import own_launchers
from gpumond.stacks.step import looks_of
from gpumond.views.why import screen
from gpumond.views.why_document import document


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "job", nargs="?", metavar="JOB", help="a Slurm job, as 42 or 42_0 (default: your only job)"
    )
    which.add_argument("--pid", type=int, help="a launcher on this node, such as torchrun")
    parser.add_argument("--json", action="store_true", help="every process, with its stack")
    parser.add_argument(
        "--ras",
        action="store_true",
        help="also ask NCCL's RAS port, once; a query can crash some releases of NCCL",
    )
    parser.add_argument(
        "--timeout",
        metavar="TIME",
        default="15s",
        help="answer within this time; give more where Python starts slowly (default: 15s)",
    )


def run(args: argparse.Namespace) -> int:
    gc.disable()  # it would double the time for a thousand ranks, and we end soon
    due = time.monotonic() + parsed(duration("15s", "10m"), args.timeout, "--timeout")
    procfs, config = Procfs("/proc"), find_config()
    job, inside = args.job if args.pid is None else launcher_id(args.pid), None
    if job is None:
        job = (inside := own_job()) or _only_job(config, procfs)
    if launcher := parse_launcher_id(job):
        found = _of_launcher(procfs, launcher, args.ras)
    elif queue.JOB_ID.fullmatch(job):
        parts = queue.running_parts(config, job, by_number=bool(inside))
        job = parts[0].job
        found = answer(job, *looks_of(config, parts, args.ras, due), all_nodes=True)
    elif args.pid is not None:
        raise UserError(f"there is no process {args.pid}")
    else:
        raise UserError(f"{job!r} is no job: give a number such as 42, 42_0 or pid-4711")
    print(json.dumps(document(found)) if args.json else screen(found))
    return 0 if found.ranks and not found.unanswered else 1


def _of_launcher(procfs: Procfs, pid: int, ask_ras: bool) -> Answer:
    if not (task := procfs.task(pid)):
        raise UserError(f"there is no process {pid}")
    if task.name == "srun":
        raise UserError(f"pid {pid} is srun, whose tasks Slurm starts: run `gpumond why JOB`")
    return answer(
        launcher_id(pid), [full_look(procfs, ranks_under(procfs, pid), ask_ras)], launcher=pid
    )


def _only_job(config: SlurmConfig, procfs: Procfs) -> str:
    launchers = {launcher_id(task.pid): task.name for task in own_launchers(procfs)}
    try:
        jobs = {row.job: row.name for row in queue.own_running(config)} if config.conf else {}
    except UserError:
        if not launchers:
            raise
        jobs = {}
    choices = jobs or launchers
    if not choices:
        raise UserError("you have no running Slurm job and no launcher here; give --pid PID")
    if len(choices) > 1:
        named = [f"{job} ({name[:24]})" for job, name in choices.items()]
        raise UserError(f"you have {len(named)} jobs; name one: {abridged(named)}")
    return next(iter(choices))
