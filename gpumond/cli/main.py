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

# Each command is the module of its name, with add_arguments(parser) and run(args).
GROUPS = {
    "For the owner of a job": {
        "running.top": "watch this node's GPUs, or a running job on all its nodes",
        "running.why": "show where each rank of a running job is, and why the others wait",
        "prometheus.job": "report on a running or finished job, from Prometheus",
        "running.profile": "record the GPUs of a new or running program, and report",
        "running.phase": "mark a part of a profiled run",
        "files.report": "summarize recordings or logs, with advice",
        "files.analyze": "look for findings in a recording or an nvidia-smi log",
        "node.status": "show GPUs, processes, jobs and findings",
    },
    "For the operator": {
        "node.run": "run the daemon",
        "node.doctor": "say what works on this node, what does not, and the fix",
        "node.check": "check the node's health; exits 0 fine, 1 warning, 2 critical, 3 unknown",
        "prometheus.fleet": "show a period's use, waste and faulty cards, from Prometheus",
        "prometheus.reclaim": "warn of, and then end, hung and idle jobs",
        "prometheus.rules": "print Prometheus's recording rules, for this site's thresholds",
        "node.nvlink": "show NVLink state, counters and rates",
        "node.pause": "make the daemon let go of the driver, for a reset or a MIG change",
        "node.resume": "end a pause",
        "node.clear": "forget a GPU's XIDs after a reset, or a GPU that was removed",
    },
    "Run by Slurm and systemd": {
        "node.epilog": "append a job's summary to its output, for Slurm's epilog",
        "node.stacks": "save the stacks of hung jobs, for gpumond-stacks.service",
    },
}
_HELP = {module: help for group in GROUPS.values() for module, help in group.items()}
COMMANDS = {module.partition(".")[2]: module for module in _HELP}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


class _MainParser(Parser):
    def format_help(self) -> str:
        """argparse itself can list the commands only as one group."""
        lines = [self.format_usage(), str(self.description)]
        for title, group in GROUPS.items():
            lines.append(f"\n{title}:")
            lines += (f"  {name:8} {group[m]}" for name, m in COMMANDS.items() if m in group)
        return "\n".join([*lines, "\n`gpumond COMMAND --help` lists a command's options.\n"])


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    checking = words[:1] == ["check"]  # its exit code is a verdict, so any failure is "unknown"
    try:
        with guarded_stdout():
            parser = build_parser(words[:1])
            if checking:  # it reports a wrong flag itself, after it has looked at the node
                args, unknown = parser.parse_known_args(words)
                args.unknown = unknown
            else:
                args = parser.parse_args(words)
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
    for name, path in COMMANDS.items():
        help = _HELP[path]
        command = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        if name in chosen:
            help, folder = "the folder of the daemon's socket", os.environ.get("GPUMOND_STATE_DIR")
            command.add_argument("--state-dir", metavar="DIR", default=folder or None, help=help)
            module = importlib.import_module(f"gpumond.cli.{path}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser
