"""Records a program that is already running. It only reads, and never signals the program."""

import argparse
import os
import signal
import threading
import time
from contextlib import suppress

from gpumond.host.procfs import Procfs, Stat
from gpumond.host.programs import program_of
from gpumond.host.rank_numbers import rank_of
from gpumond.host.ranks import own_jobs, ranks_under
from gpumond.host.stacks import take_stack
from gpumond.model.errors import UserError
from gpumond.profile import profiler
from gpumond.profile.stderr import warn
from gpumond.wording.ranks import refused

_POLL_SECONDS = 0.1


def attach(args: argparse.Namespace) -> None:
    """Until we are interrupted or the program `args.pid` ends."""
    procfs = Procfs()
    program = _find(procfs, args.pid)
    exit_pipe, end = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
    signal.set_wakeup_fd(end)  # each signal that has a handler writes to the pipe
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup
    for number in signal.SIGINT, signal.SIGTERM, *hangup:
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_await_exit, args=(procfs, program, end), daemon=True).start()
    warn(f"recording pid {program.pid} ({program.name}); Ctrl-C ends only the recording")
    _warn_of_gaps(procfs, program.pid, stacks=not args.no_stacks)
    args.command = program_of(procfs, program.pid).command.split() or [program.name]
    profiler.record(args, program.pid, program.pid, exit_pipe, None)


def _find(procfs: Procfs, pid: int) -> Stat:
    stat, task = procfs.stat(pid), procfs.task(pid)
    if not stat or not task or stat.has_exited or pid not in procfs.pids():  # a thread is unlisted
        raise UserError(f"there is no process {pid}")
    if os.getuid() not in (0, task.uid):
        raise UserError(f"pid {pid} is another user's; only its owner or root may record it")
    if task.name == "srun":
        raise UserError(
            f"pid {pid} is srun, whose tasks Slurm starts: give a task's pid, on its node"
        )
    return stat


def _await_exit(procfs: Procfs, program: Stat, pipe: int) -> None:
    """A process with the same pid and another start is another program."""
    while (now := procfs.stat(program.pid)) and now.started == program.started:
        if now.has_exited:
            break
        time.sleep(_POLL_SECONDS)
    with suppress(BlockingIOError):
        os.write(pipe, b"\0")


def _warn_of_gaps(procfs: Procfs, pid: int, stacks: bool) -> None:
    """Now, since the recording may run for hours."""
    ranks = ranks_under(procfs, pid)
    if ranks == [pid] and rank_of(procfs, pid, program_of(procfs, pid)) is not None:
        above = {task.pid for task in procfs.lineage(pid)[1:]}
        for job in (task.pid for task in own_jobs(procfs) if task.pid in above):
            warn(f"this is one rank; to record its peers too, give --pid {job}")
    refusal = take_stack(ranks[0]) if stacks and ranks else None
    if isinstance(refusal, str) and refusal != "failed":
        warn(refused(refusal))
