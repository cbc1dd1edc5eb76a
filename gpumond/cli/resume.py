import argparse

from gpumond.daemon.client import tell_daemon


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(args: argparse.Namespace) -> int:
    tell_daemon(args.state_dir, "resume")
    print("gpumond reads the GPUs again.")
    return 0
