"""gpumond profile: records the GPUs of a program that it runs, or that is running."""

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
        "                       [--trace | --trace-phase NAME | --trace-nsys] -- COMMAND...\n"
        "       gpumond profile [-o PATH] [--config FILE] [--on-hang COMMAND] [--no-stacks]\n"
        "                       --pid PID"
    )
    add = parser.add_argument
    add("--pid", type=int, help="record this running launcher or process, until Ctrl-C or its end")
    help = "the recording's file or folder; nothing is overwritten (default: this folder)"
    add("-o", "--output", metavar="PATH", default="", help=help)
    add("--config", metavar="FILE", help="a TOML file of settings")
    help = "a shell command to run at each hang, once the stacks are saved"
    add("--on-hang", metavar="COMMAND", help=f"{help}, such as 'kill $GPUMOND_HANG_PID'")
    add("--no-stacks", action="store_true", help="take no Python stacks")
    add("--trace", action="store_true", help="trace the kernels of some steady work, on every rank")
    add("--trace-phase", metavar="NAME", help="trace the kernels of this phase")
    add("--trace-nsys", action="store_true", help="trace with nsys, also a Python program")
    help = "the program and its arguments"
    add("command", metavar="COMMAND", nargs=argparse.REMAINDER, help=help)


def run(args: argparse.Namespace) -> int:
    command = args.command = args.command[args.command[:1] == ["--"] :]
    if args.pid is not None:
        return _attach(args)
    if not command or not command[0]:
        raise UserError(
            "name the program to run, as in: gpumond profile -- python train.py; or give --pid PID"
        )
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


def _attach(args: argparse.Namespace) -> int:
    if args.command:
        raise UserError("give either --pid or a command to run, not both")
    if args.trace or args.trace_phase is not None or args.trace_nsys:
        raise UserError("a running program cannot be traced: gpumond profile --trace -- COMMAND")
    from gpumond.profile.attach import attach  # a launch must not wait for its imports

    attach(args)
    return 0
