import argparse
import os

from gpumond.model.errors import UserError
from gpumond.model.gpu import Card
from gpumond.stacks import saved, unattended


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "To see the stacks of a job of yours, use `gpumond why`."
    # The unit runs itself again with these, as the job's owner.
    parser.add_argument("--job", help=argparse.SUPPRESS)
    parser.add_argument("--read", action="append", type=_pid_and_gpu, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    if args.read:
        from gpumond.stacks.reader import read

        return read(args.job, dict(args.read))
    if os.environ.get("RUNTIME_DIRECTORY") != str(saved.FOLDER):
        raise UserError(f"only {saved.UNIT}.service runs this; you may want `gpumond why`")
    unattended.save_hung_jobs(args.state_dir)
    return 0


def _pid_and_gpu(text: str) -> tuple[int, Card]:
    pid, index = map(int, text.split(":"))
    return pid, Card(index)
