"""gpumond phase: marks a part of a profiled run, from a script."""

import argparse
import os

from gpumond import phases
from gpumond.host.procfs import Procfs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help = "the phase that begins now; an empty name only ends the last"
    parser.add_argument("name", metavar="NAME", help=help)


def run(args: argparse.Namespace) -> int:
    callers = Procfs().lineage(os.getppid())
    phases.mark(args.name, tuple(task.pid for task in callers))
    return 0
