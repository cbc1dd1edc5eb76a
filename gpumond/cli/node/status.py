import argparse
import contextlib
import json
import sys
import time
from collections.abc import Generator

from gpumond.daemon.client import node_statuses, select, why_unread
from gpumond.export.status_schema import StatusJson
from gpumond.export.text import node
from gpumond.model.settings import duration, parsed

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
        from gpumond.stacks.epilog import summary_of

        print(summary_of(args.state_dir, args.job))
        return 0
    every = args.watch and parsed(duration("200ms", "1h"), args.watch, "--watch")
    with contextlib.closing(statuses_for(args)) as statuses:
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


def statuses_for(args: argparse.Namespace) -> Generator[StatusJson, None, None]:
    return node_statuses(args.state_dir, lambda text: print(f"gpumond: {text}", file=sys.stderr))


def warn_if_unread(status: StatusJson) -> int:
    """Returns the exit code."""
    if status["paused_until"] is not None:
        until = time.strftime("%H:%M:%S", time.localtime(status["paused_until"]))
        print(f"gpumond is paused until {until}; `gpumond resume` ends that", file=sys.stderr)
    elif not status["nvml"]["up"]:
        print(f"gpumond: no readings: {why_unread(status)}", file=sys.stderr)
        return 1
    return 0


def _render(status: StatusJson, args: argparse.Namespace) -> str:
    if args.json:
        return json.dumps(status, indent=None if args.watch else 2)
    return node.facts(status) if args.query else node.overview(status)
