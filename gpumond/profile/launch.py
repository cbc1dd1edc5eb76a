"""Runs a program as if nothing stood between it and its caller, with a recorder beside it.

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

RECORDER_PATIENCE = 10.0  # seconds after the program's end
_ECHO_SECONDS = 0.1
_HARMLESS = {signal.SIGCONT, signal.SIGWINCH, signal.SIGURG, signal.SIGTSTP}  # to get twice
_PASSED_ON = signal.valid_signals() - {
    signal.SIGKILL, signal.SIGSTOP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCHLD, signal.SIGPIPE,
}  # fmt: skip
_AWAITED = _PASSED_ON | {signal.SIGCHLD}
_IGNORED_BY_PYTHON = signal.SIGPIPE, signal.SIGXFSZ


def say(text: str) -> None:
    with suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace") + b"\n")  # at once, beside other tasks


def warn(text: str) -> None:
    say(f"gpumond: {printable(text)}")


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
    recorder = _Recorder(record, phase_file)
    status = _follow(program)
    recorder.finish()
    phase_file.remove()
    if os.WIFSIGNALED(status):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the program's core is the one to keep
        _reraise_signal(os.WTERMSIG(status))
        return 128 + os.WTERMSIG(status)
    return os.WEXITSTATUS(status)


def _follow(program: int) -> int:
    witness = _Witness()
    while not (ended := os.waitpid(program, os.WNOHANG))[0]:
        if (number := signal.sigwait(_AWAITED)) == signal.SIGCHLD:
            continue
        with suppress(OSError):
            got_it = number not in _HARMLESS and witness.saw(number)
            if not got_it or os.getpgid(program) != os.getpgid(0):
                os.kill(program, number)
        if number == signal.SIGTSTP:
            _reraise_signal(number)
    witness.end()
    return ended[1]


def _reraise_signal(number: int) -> None:
    with suppress(OSError):  # SIGKILL has no other action
        signal.signal(number, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _Witness:
    """Tells a signal for us alone from one for the whole group or job, which the program has too.

    A second SIGINT or SIGTERM would cut its checkpoint short. Nothing in a signal says who else
    got it, so a `cat` stands by, to die of those that are sent to all.
    """

    def __init__(self) -> None:
        self._pid: int | None = None
        self._start()

    def saw(self, number: int) -> bool:
        deadline = time.monotonic() + _ECHO_SECONDS
        while self._pid and time.monotonic() < deadline:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                os.close(self._pipe)
                self._start()
                return os.WIFSIGNALED(status) and os.WTERMSIG(status) == number
            time.sleep(0.002)
        return False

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
                setsigdef=_PASSED_ON - _HARMLESS,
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


class _Recorder:
    """It inherits our blocked signals, so it outlasts those that end the job."""

    def __init__(self, record: Record, phase_file: _PhaseFile) -> None:
        self._pid = 0
        try:
            until, self._pipe = os.pipe()
            self._pid = os.fork()
        except OSError as error:
            warn(f"cannot record: {error.strerror}; the program runs on")
            return
        if not self._pid:
            self._run(record, until, phase_file)
        os.close(until)

    def finish(self) -> None:
        if not self._pid:
            return
        os.close(self._pipe)
        deadline = time.monotonic() + RECORDER_PATIENCE
        while not (ended := os.waitpid(self._pid, os.WNOHANG))[0]:
            if time.monotonic() > deadline:
                os.kill(self._pid, signal.SIGKILL)
                warn(f"no summary: the recorder did not finish within {RECORDER_PATIENCE:g} s")
                return
            time.sleep(0.01)
        if os.WIFSIGNALED(ended[1]):
            warn(f"no summary: the recorder died ({signal.strsignal(os.WTERMSIG(ended[1]))})")

    def _run(self, record: Record, until: int, phase_file: _PhaseFile) -> NoReturn:
        try:
            os.close(self._pipe)
            os.setsid()
            nothing = os.open(os.devnull, os.O_RDWR)
            os.dup2(nothing, 0)
            os.dup2(nothing, 1)
            record(until, phase_file.descriptor)
            phase_file.remove()  # in case the launcher was killed
        except UserError as error:
            warn(f"cannot record: {error}; the program runs on")
        except Exception as error:
            warn(f"the recorder failed: {error!r}; the program runs on")
        finally:
            os._exit(0)
