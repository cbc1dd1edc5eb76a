"""gpumond phase: marks a part of a profiled run, from a script."""

import argparse

from gpumond import phases


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", metavar="NAME", help="the phase that begins now; an empty name only ends the last"
    )


def run(args: argparse.Namespace) -> int:
    phases.mark(args.name)
    return 0
