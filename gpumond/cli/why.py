import argparse
import gc
import json
import time

from gpumond.model.settings import duration, parsed
from gpumond.stacks.why import answer_for_job, answer_for_launcher
from gpumond.views.why import screen
from gpumond.views.why_document import document


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "job", nargs="?", metavar="JOB", help="a job, such as 42 or 42_0 (default: your only job)"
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
    if args.pid is None:
        found = answer_for_job(args.job, args.ras, due)
    else:
        found = answer_for_launcher(args.pid, args.ras)
    print(json.dumps(document(found)) if args.json else screen(found))
    return 0 if found.ranks and not found.unanswered else 1
