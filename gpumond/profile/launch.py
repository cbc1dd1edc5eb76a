"""Runs a program transparently, with a recorder process beside it.

This process only passes on signals and the exit status. All that can fail is in the recorder.
"""

import os
import resource
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from gpumond import phases
from gpumond.model.errors import UserError
from gpumond.wording.text import printable

# Takes a pipe that closes when the program has ended, and the phase file.
Record = Callable[[int, int | None], None]

RECORDER_TIMEOUT = 10.0  # seconds after the program's end
_PROBE_SECONDS = 0.1
_IDEMPOTENT = {signal.SIGCONT, signal.SIGWINCH, signal.SIGURG, signal.SIGTSTP}  # safe to get twice
_FORWARDED = signal.valid_signals() - {
    signal.SIGKILL, signal.SIGSTOP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCHLD, signal.SIGPIPE,
}  # fmt: skip
_AWAITED = _FORWARDED | {signal.SIGCHLD}
_IGNORED_BY_PYTHON = signal.SIGPIPE, signal.SIGXFSZ


def print_stderr(text: str) -> None:
    with suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace") + b"\n")  # tasks share stderr


def warn(text: str) -> None:
    print_stderr(f"gpumond: {printable(text)}")


def launch(command: list[str], record: Record) -> int:
    """Returns the program's exit code, or dies of the signal that it died of."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass  # a closed standard stream must not become one of our files
    os.close(spare)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    phase_file = _PhaseFile()
    try:
        program = os.posix_spawnp(
            command[0], command, os.environ, setsigmask=mask, setsigdef=_IGNORED_BY_PYTHON
        )
    except OSError as error:
        phase_file.remove()
        warn(f"cannot run {command[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
    recorder = _RecorderProcess(record, phase_file)
    status = _forward_signals_until_exit(program)
    recorder.finish()
    phase_file.remove()
    if os.WIFSIGNALED(status):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the program's core is the one to keep
        _reraise_signal(os.WTERMSIG(status))
        return 128 + os.WTERMSIG(status)
    return os.WEXITSTATUS(status)


def _forward_signals_until_exit(program: int) -> int:
    probe = _GroupSignalProbe()
    while not (ended := os.waitpid(program, os.WNOHANG))[0]:
        if (number := signal.sigwait(_AWAITED)) == signal.SIGCHLD:
            continue
        with suppress(OSError):
            sent_to_group = number not in _IDEMPOTENT and probe.received(number)
            if not sent_to_group or os.getpgid(program) != os.getpgid(0):
                os.kill(program, number)
        if number == signal.SIGTSTP:
            _reraise_signal(number)
    probe.end()
    return ended[1]


def _wait(pid: int, seconds: float) -> int | None:
    deadline = time.monotonic() + seconds
    while not (ended := os.waitpid(pid, os.WNOHANG))[0] and time.monotonic() < deadline:
        time.sleep(0.002)
    return ended[1] if ended[0] else None


def _reraise_signal(number: int) -> None:
    with suppress(OSError):  # SIGKILL's action cannot be set
        signal.signal(number, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _GroupSignalProbe:
    """Tells whether a signal went to the whole process group or job, and so to the program too.

    Forwarding a second SIGINT or SIGTERM would interrupt its checkpoint. A signal does not say who
    else got it, so we keep a `cat` child and see whether the same signal kills it.
    """

    def __init__(self) -> None:
        self._pid: int | None = None
        self._start()

    def received(self, number: int) -> bool:
        if not self._pid or (status := _wait(self._pid, _PROBE_SECONDS)) is None:
            return False
        os.close(self._pipe)
        self._start()
        return os.waitstatus_to_exitcode(status) == -number

    def end(self) -> None:
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)

    def _start(self) -> None:
        self._pid = None
        with suppress(OSError):
            source, self._pipe = os.pipe()  # closes if we are killed, which ends it
            self._pid = os.posix_spawn(
                "/bin/sh",
                ["sh", "-c", "ulimit -c 0; exec cat >/dev/null 2>&1"],
                {"PATH": os.environ.get("PATH", os.defpath)},
                file_actions=[(os.POSIX_SPAWN_DUP2, source, 0)],
                setsigmask=(),
                setsigdef=_FORWARDED - _IDEMPOTENT,
            )
            os.close(source)


class _PhaseFile:
    def __init__(self) -> None:
        self.descriptor: int | None = None
        self._path = ""
        try:
            self.descriptor, self._path = tempfile.mkstemp(prefix="gpumond-phase-")
            os.environ[phases.VARIABLE] = self._path
            os.write(self.descriptor, phases.BLANK)
        except OSError as error:
            warn(f"phases cannot be marked, for want of a temporary file: {error.strerror}")

    def remove(self) -> None:
        with suppress(OSError):
            Path(self._path).unlink()


class _RecorderProcess:
    """It inherits our blocked signals, so it survives those that end the job."""

    def __init__(self, record: Record, phase_file: _PhaseFile) -> None:
        self._pid = 0
        try:
            exit_pipe, self._pipe = os.pipe()
            self._pid = os.fork()
        except OSError as error:
            warn(f"cannot record: {error.strerror}; the program runs on")
            return
        if not self._pid:
            self._run(record, exit_pipe, phase_file)
        os.close(exit_pipe)

    def finish(self) -> None:
        if not self._pid:
            return
        os.close(self._pipe)
        if (status := _wait(self._pid, RECORDER_TIMEOUT)) is None:
            os.kill(self._pid, signal.SIGKILL)
            warn(f"no summary: the recorder did not finish within {RECORDER_TIMEOUT:g} s")
        elif os.WIFSIGNALED(status):
            warn(f"no summary: the recorder died ({signal.strsignal(os.WTERMSIG(status))})")

    def _run(self, record: Record, exit_pipe: int, phase_file: _PhaseFile) -> NoReturn:
        try:
            os.close(self._pipe)
            os.setsid()
            devnull = os.open(os.devnull, os.O_RDWR)
            os.dup2(devnull, 0)
            os.dup2(devnull, 1)
            record(exit_pipe, phase_file.descriptor)
            phase_file.remove()  # in case the launcher was killed
        except UserError as error:
            warn(f"cannot record: {error}; the program runs on")
        except Exception as error:
            warn(f"the recorder failed: {error!r}; the program runs on")
        finally:
            os._exit(0)
