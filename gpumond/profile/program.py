"""Starts a program in the state that we were started in, as if it had been run directly."""

import ctypes
import errno
import os
import signal
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from gpumond.host import procfs

# Python ignores these before any code of ours runs, so how they were given to us is lost.
_IGNORED_BY_PYTHON = signal.SIGPIPE, signal.SIGXFSZ
_PR_SET_PDEATHSIG = 1
_FIRST_LINE = 80  # bytes; as much as shells read to tell a script from a binary


@contextmanager
def starting(
    command: list[str], variables: Mapping[str, str], awaited: Iterable[int]
) -> Iterator[int]:
    """Gives its pid at once. Leaving the block raises the OSError for which it could not be run.

    Blocks `awaited` in this process. The program gets the signal mask from before.
    """
    environment, parent = procfs.given_environment() | dict(variables), os.getpid()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignored, it loses the code
    failure, report = os.pipe()
    # posix_spawn cannot pass on an ignored SIGCHLD, and leaves glibc's own signals ignored.
    if not (pid := os.fork()):
        try:
            # We cannot pass on SIGKILL, so the kernel does.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            if os.getppid() != parent:
                os.kill(os.getpid(), signal.SIGKILL)
            for number in _IGNORED_BY_PYTHON:
                signal.signal(number, signal.SIG_DFL)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.signal(signal.SIGCHLD, on_child)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.write(report, bytes([_execute(command, environment)]))
        finally:
            os._exit(126)
    os.close(report)
    yield pid
    problem = os.read(failure, 1)
    os.close(failure)
    if problem:
        os.waitpid(pid, 0)
        raise OSError(problem[0], os.strerror(problem[0]))


def _execute(command: list[str], environment: dict[str, str]) -> int:
    """As execvp, which unlike os.execvp runs a script that has no #!. Returns an errno."""
    name, problem = command[0], errno.ENOENT
    for folder in [""] if os.sep in name else os.get_exec_path(environment):
        path = os.path.join(folder, name)  # noqa: PTH118 - pathlib would drop a leading ./
        try:
            os.execve(path, command, environment)
        except OSError as error:
            if error.errno == errno.ENOEXEC:
                if b"\0" in (procfs.read_bytes(path, _FIRST_LINE) or b"").partition(b"\n")[0]:
                    return errno.ENOEXEC
                return _execute(["/bin/sh", "--", path, *command[1:]], environment)
            if error.errno and error.errno not in (errno.ENOENT, errno.ENOTDIR):
                problem = error.errno
    return problem
