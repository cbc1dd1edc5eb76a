"""Starts a program in the state that we were started in, as if it had been run directly."""

import ctypes
import errno
import os
import signal
from collections.abc import Iterable, Mapping
from typing import NoReturn

from gpumond.host import procfs

# Python ignores these before any code of ours runs, so how they were given to us is lost.
_IGNORED_BY_PYTHON = signal.SIGPIPE, signal.SIGXFSZ
_PR_SET_PDEATHSIG = 1
_FIRST_LINE = 80  # bytes; as much as shells read to tell a script from a binary


class ChildProgram:
    """Blocks `awaited` in this process. The program gets the signal mask from before."""

    def __init__(
        self, command: list[str], variables: Mapping[str, str], awaited: Iterable[int]
    ) -> None:
        self._command = command
        self._environment = procfs.given_environment() | dict(variables)
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        self._on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignored, it loses the code
        # posix_spawn cannot pass on an ignored SIGCHLD, and leaves glibc's own signals ignored.
        self._failure, report = os.pipe()
        self._parent = os.getpid()
        self.pid = os.fork()
        if not self.pid:
            self._become(report)
        os.close(report)

    def await_start(self) -> None:
        """Raises the OSError for which it could not be run."""
        failure = os.read(self._failure, 1)
        os.close(self._failure)
        if failure:
            os.waitpid(self.pid, 0)
            raise OSError(failure[0], os.strerror(failure[0]))

    def _become(self, report: int) -> NoReturn:
        try:
            # We cannot pass on SIGKILL, so the kernel does.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            if os.getppid() != self._parent:
                os.kill(os.getpid(), signal.SIGKILL)
            for number in _IGNORED_BY_PYTHON:
                signal.signal(number, signal.SIG_DFL)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.signal(signal.SIGCHLD, self._on_child)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
            os.write(report, bytes([_execute(self._command, self._environment)]))
        finally:
            os._exit(126)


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
