"""Finds the command, and turns its failures into one line and an exit code."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from gpumond import __version__
from gpumond.cli.output import ReaderGone, complain, guarded_stdout
from gpumond.model.errors import UserError

# Each command is a module here, with add_arguments(parser) and run(args).
GROUPS = {
    "For the owner of a job": {
        "why": "show where each rank of a running job is, and why the others wait",
        "job": "report on a running or finished job, from Prometheus",
        "profile": "run a program, record its GPUs and report",
        "phase": "mark a part of a profiled run",
        "report": "summarize recordings or logs, with advice",
        "analyze": "look for findings in a recording or an nvidia-smi log",
        "status": "show GPUs, processes, jobs and findings",
    },
    "For the operator": {
        "run": "run the daemon",
        "doctor": "say what works on this node, what does not, and the fix",
        "check": "check the node's health; exits 0 fine, 1 warning, 2 critical, 3 unknown",
        "fleet": "show who used the GPUs, the waste and the slow cards, from Prometheus",
        "rules": "print Prometheus's recording rules, for this site's thresholds",
        "nvlink": "show NVLink state, counters and rates",
        "pause": "make the daemon let go of the driver, for a reset or a MIG change",
        "resume": "end a pause",
        "clear": "forget a GPU's XIDs after a reset, or a GPU that was removed",
    },
    "Run by Slurm and systemd": {
        "epilog": "append a job's summary to its output, for Slurm's epilog",
        "stacks": "save the stacks of hung jobs, for gpumond-stacks.service",
    },
}
COMMANDS = {name: help for group in GROUPS.values() for name, help in group.items()}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


class _MainParser(Parser):
    def format_help(self) -> str:
        """argparse itself can list the commands only as one group."""
        lines = [self.format_usage(), str(self.description)]
        for title, group in GROUPS.items():
            lines += [f"\n{title}:", *(f"  {name:8} {help}" for name, help in group.items())]
        return "\n".join([*lines, "\n`gpumond COMMAND --help` lists a command's options.\n"])


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    checking = words[:1] == ["check"]  # its exit code is a verdict, so any failure is "unknown"
    try:
        with guarded_stdout():
            args = build_parser(words[:1]).parse_args(words)
            code: int = args.run(args)
            return code
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if isinstance(error, ReaderGone | BrokenPipeError) and not checking:
            return 141
        if not (checking or isinstance(error, UserError | OSError)):
            raise
        complain(str(error) if isinstance(error, UserError | OSError) else repr(error))
        return 3 if checking else 2


def build_parser(chosen: list[str]) -> Parser:
    """With the arguments of the chosen commands alone, since each costs its imports."""
    parser = _MainParser(prog="gpumond", description="Names the GPU that holds a job up.")
    parser.add_argument("--version", action="version", version=f"gpumond {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=Parser)
    for name, help in COMMANDS.items():
        command = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        if name in chosen:
            command.add_argument(
                "--state-dir",
                metavar="DIR",
                default=os.environ.get("GPUMOND_STATE_DIR") or None,
                help="the folder of the daemon's socket",
            )
            module = importlib.import_module(f"gpumond.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser
