import argparse
import gc
import json
import time

from gpumond.cli.saving import add_speedscope_argument, check_speedscope_path, save_speedscope
from gpumond.model.settings import duration, parsed
from gpumond.stacks import ras
from gpumond.stacks.why import answer_for_job, answer_for_launcher
from gpumond.views.why.document import document
from gpumond.views.why.screen import screen
from gpumond.views.why.stacks import whole_stacks

SPARE_SECONDS = 11  # to find the job, start a task on its nodes and judge their answers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    help = "a job, such as 42, 42_0 or NAMESPACE/NAME (default: your only job)"
    which.add_argument("job", nargs="?", metavar="JOB", help=help)
    which.add_argument("--pid", type=int, help="a launcher on this node, such as torchrun")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="every process, with its stack")
    form.add_argument("--stacks", action="store_true", help="also print every thread's whole stack")
    add_speedscope_argument(parser)
    add = parser.add_argument
    help = f"also ask NCCL's RAS port, which takes up to {ras.SECONDS:g}s more"
    add("--ras", action="store_true", help=f"{help}; a query can crash some releases of NCCL")
    help = "look for this long, from 4s to 5m; make it several steps (default: 4s)"
    add("--for", dest="look", metavar="TIME", default="4s", help=help)
    help = "answer within this time; give more where Python starts slowly"
    least = f"default, and least: {SPARE_SECONDS}s more than --for; by default pods get 90s more"
    add("--timeout", metavar="TIME", help=f"{help} ({least})")


def run(args: argparse.Namespace) -> int:
    gc.disable()  # it would double the time for a thousand ranks, and we end soon
    seconds = parsed(duration("4s", "5m"), args.look, "--for")
    least = f"{seconds + SPARE_SECONDS:g}s"
    timeout = least if args.timeout is None else args.timeout
    due = time.monotonic() + parsed(duration(least, "10m"), timeout, "--timeout")
    if args.speedscope:
        check_speedscope_path(args.speedscope)
    if args.pid is None:
        found = answer_for_job(args.job, args.ras, due, seconds, may_extend=args.timeout is None)
    else:
        found = answer_for_launcher(args.pid, args.ras, seconds)
    print(json.dumps(document(found)) if args.json else screen(found))
    if args.stacks:
        print(f"\n{whole_stacks(found)}")
    if args.speedscope:
        save_speedscope(args.speedscope, [(None, group) for group in found.time_groups()])
    return 0 if found.ranks and not found.unanswered else 1
