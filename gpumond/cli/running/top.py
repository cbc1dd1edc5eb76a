import argparse
import locale
import os
import shutil
import time
from contextlib import closing

from gpumond.cli.output import complain
from gpumond.daemon import layers
from gpumond.daemon.config import Config
from gpumond.host.procfs import Procfs, given_environment
from gpumond.jobs.scheduler import RunningJob, scheduler_for
from gpumond.model.errors import UserError
from gpumond.model.job import parse_launcher_id
from gpumond.model.text import count
from gpumond.sources.demo.scenarios import SCENARIOS
from gpumond.top import table, terminal
from gpumond.top.board import Board
from gpumond.top.demo import PAST_TICKS
from gpumond.top.feed import Feed, ThisNode
from gpumond.top.screen import Screen

ONCE_SECONDS = 20.0
ONCE_UPDATES = 3  # rates and the time split take more than one reading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group().add_argument
    help = "such as 42, 42_0, NAMESPACE/NAME or pid-4711 (default: this node)"
    either("job", nargs="?", metavar="JOB", help=help)
    help = f"show a simulated node: {', '.join(SCENARIOS)}"
    either("--demo", nargs="?", const="mixed", choices=SCENARIOS, metavar="SCENARIO", help=help)
    parser.add_argument("--once", action="store_true", help="print one screen, and exit")


def run(args: argparse.Namespace) -> int:
    config, is_live = layers.load(Config, args), not args.once and terminal.can_draw()
    job = _find(args.job)
    if len(job.nodes) > job.at_once:
        size = count(len(job.nodes), job.node_noun)
        raise UserError(
            f"{job.id} has {size}, and top follows {job.at_once} at most; use `gpumond why`"
        )
    board = Board(job.id, job.nodes, config.detect, job.node_noun)
    demo = "" if args.job else config.demo
    screen = Screen(board, table.UNICODE if _has_unicode() else table.ASCII, is_live)
    folder = os.path.abspath(args.state_dir) if args.state_dir else ""  # noqa: PTH100
    with closing(Feed(job, board, folder, demo)) as feed:
        if is_live:
            terminal.show(feed, screen)
        else:
            _gather(feed, PAST_TICKS if demo else ONCE_UPDATES, ONCE_SECONDS + job.start_seconds)
            for line in screen.lines(*shutil.get_terminal_size()):
                print("".join(text for text, _ in line).rstrip())
        ended = feed.has_ended
    problems = [node.problem for node in board.nodes.values() if node.problem]
    if is_live and ended:
        cause = problems[0] if problems else "the job has ended, or our task was cancelled"
        complain(f"no more readings: {cause}")
    return int(ended if is_live else bool(problems))


def _find(job_id: str | None) -> RunningJob:
    if job_id is None:
        return ThisNode("")
    if (pid := parse_launcher_id(job_id)) is None:
        return scheduler_for(job_id).find_job(job_id, is_own=False)
    if not Procfs().task(pid):
        raise UserError(f"there is no process {pid}")
    return ThisNode(job_id)


def _gather(feed: Feed, updates: int, seconds: float) -> None:
    board, counts, deadline = feed.board, feed.board.updates, time.monotonic() + seconds
    while not feed.has_ended and time.monotonic() < deadline:
        if all(n >= (1 if board.nodes[name].problem else updates) for name, n in counts.items()):
            break
        feed.pump(0.2)
        board.judge(time.monotonic(), at_once=True)
    board.judge(time.monotonic(), at_once=True)


def _has_unicode() -> bool:
    """By the locale that we were given, since Python replaces the C locale with a UTF-8 one."""
    given = given_environment()
    name = given.get("LC_ALL") or given.get("LC_CTYPE") or given.get("LANG") or "C"
    return name not in ("C", "POSIX") and locale.nl_langinfo(locale.CODESET) == "UTF-8"
