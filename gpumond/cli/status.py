import argparse
import contextlib
import json
import os
import sys
import time

from gpumond.cli.connect import node_statuses, select, warn_if_unread
from gpumond.daemon.client import ask_daemon, tell_daemon
from gpumond.daemon.state_dir import of_own_jobs
from gpumond.export.text import node
from gpumond.model.settings import duration, parsed
from gpumond.model.snapshot import Json

_END_SECONDS = 12  # by then the job's usage is up to date, even if it is still listed
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--id", help="only these GPUs: indexes, PCI bus ids or UUIDs")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("-q", "--query", action="store_true", help="one fact a line, for grep")
    form.add_argument("--json", action="store_true", help="the JSON of /api/v1/status")
    form.add_argument("--job", metavar="ID", help="what the daemon has seen of one job")
    parser.add_argument(
        "--watch", nargs="?", const="2s", metavar="EVERY", help="keep showing it (default: 2s)"
    )


def run(args: argparse.Namespace) -> int:
    if args.job:
        from gpumond.export.text.job import job_summary
        from gpumond.stacks.saved import stacks_of

        status = _from_inside(args) or with_last_seconds(args.state_dir, args.job)
        print(job_summary(status, args.job))
        if stacks := stacks_of(status, args.job):
            print(stacks.text)
        return 0
    every = args.watch and parsed(duration("200ms", "1h"), args.watch, "--watch")
    with contextlib.closing(node_statuses(args)) as statuses:
        while True:
            status = select(next(statuses), args.id)
            if every and sys.stdout.isatty():
                print(end=_CLEAR_SCREEN)
            if args.json or status["gpus"] or status["nvml"]["up"]:
                print(_render(status, args), flush=True)
            code = warn_if_unread(status)
            if not every:
                return code
            time.sleep(every)


def with_last_seconds(state_dir: str | None, job_id: str) -> Json:
    """An epilog may come before the daemon has seen the job end, which closes its account."""
    in_epilog = os.environ.get("SLURM_SCRIPT_CONTEXT") == "epilog_slurmd"
    deadline = time.monotonic() + _END_SECONDS
    while True:
        status = tell_daemon(state_dir, "status")
        running = any(job["job_id"] == job_id and job["end"] is None for job in status["jobs"])
        if not (in_epilog and running and time.monotonic() < deadline):
            return status
        time.sleep(0.5)


def _from_inside(args: argparse.Namespace) -> Json | None:
    """What this user's daemon inside that job says, if there is one."""
    folder = None if args.state_dir else of_own_jobs().get(args.job)
    return ask_daemon(str(folder), "status") if folder else None


def _render(status: Json, args: argparse.Namespace) -> str:
    if args.json:
        return json.dumps(status, indent=None if args.watch else 2)
    return node.facts(status) if args.query else node.overview(status)
