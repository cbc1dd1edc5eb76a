"""gpumond profile: runs a program, and records its GPUs from a process of its own."""

import argparse
import os
from contextlib import nullcontext

from gpumond.model.errors import UserError
from gpumond.profile.launch import launch
from gpumond.profile.tracing import FINISH_SECONDS, prepare
from gpumond.profile.yama import ptracer_variables


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "gpumond profile [-o PATH] [--config FILE] [--on-hang COMMAND] [--no-stacks]\n"
        "                       [--trace | --trace-phase NAME | --trace-nsys] -- COMMAND..."
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="PATH",
        default="",
        help="the recording's file or folder; nothing is overwritten (default: this folder)",
    )
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings")
    parser.add_argument(
        "--on-hang",
        metavar="COMMAND",
        help="a shell command to run at each hang, once the stacks are saved, such as "
        "'kill $GPUMOND_HANG_PID'",
    )
    parser.add_argument("--no-stacks", action="store_true", help="take no Python stacks")
    parser.add_argument(
        "--trace", action="store_true", help="trace the kernels of some steady work, on every rank"
    )
    parser.add_argument("--trace-phase", metavar="NAME", help="trace the kernels of this phase")
    parser.add_argument(
        "--trace-nsys", action="store_true", help="trace with nsys, also a Python program"
    )
    parser.add_argument(
        "command", metavar="COMMAND", nargs=argparse.REMAINDER, help="the program and its arguments"
    )


def run(args: argparse.Namespace) -> int:
    command = args.command = args.command[args.command[:1] == ["--"] :]
    if not command or not command[0]:
        raise UserError("name the program to run, as in: gpumond profile -- python train.py")
    if args.trace_phase == "":
        raise UserError("--trace-phase needs the name of a phase")
    launcher, tracing = os.getpid(), None
    if args.trace or args.trace_phase or args.trace_nsys:
        tracing = prepare(command, args.trace_phase, args.trace_nsys)

    def record(program: int, exit_pipe: int, phase_file: int | None) -> None:
        # Imported only here, so that the program starts at once, and even if this fails.
        from gpumond.profile import profiler

        with tracing.passing_on_kill(launcher) if tracing and tracing.nsys else nullcontext():
            profiler.record(args, launcher, program, exit_pipe, phase_file, tracing)

    variables = {} if args.no_stacks else ptracer_variables()
    if not tracing:
        return launch(command, record, variables)
    try:
        return launch(
            tracing.command(command), record, variables | tracing.variables, FINISH_SECONDS
        )
    finally:
        tracing.remove()
