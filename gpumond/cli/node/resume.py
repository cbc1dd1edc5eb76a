import argparse

from gpumond.daemon import state_file
from gpumond.daemon.client import ask_daemon
from gpumond.daemon.kept import State
from gpumond.model.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(args: argparse.Namespace) -> int:
    if ask_daemon(args.state_dir, "resume") is not None:
        print("gpumond reads the GPUs again.")
    elif state_file.edit(args.state_dir, _end_pause):
        print("No daemon runs. The pause that it left is over.")
    else:
        where = f" in {args.state_dir}" if args.state_dir else ""
        raise UserError(f"no gpumond daemon answers{where}")
    return 0


def _end_pause(state: State) -> tuple[State, bool]:
    return state._replace(paused_until=None), state.paused_until is not None
