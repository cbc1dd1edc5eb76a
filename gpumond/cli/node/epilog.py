import argparse

from gpumond.stacks.epilog import append_summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "deploy/slurm/gpumond-epilog runs this as the job's user, with Slurm's variables."
    )


def run(args: argparse.Namespace) -> int:
    append_summary(args.state_dir)
    return 0
