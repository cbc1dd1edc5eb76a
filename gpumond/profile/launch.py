"""Runs a program transparently, with a recorder process beside it.

This process only passes on signals and the exit status. All that can fail is in the recorder.
"""

import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Container, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from gpumond import phases
from gpumond.host import procfs
from gpumond.model.errors import UserError
from gpumond.profile import signals
from gpumond.profile.program import starting
from gpumond.profile.stderr import Stream, warn

# Takes the program's pid, a pipe that closes when the program has ended, and the phase file.
Record = Callable[[int, int, int | None], None]

RECORDER_TIMEOUT = 10.0  # seconds after the program's end
_LAST_SIGNAL_SECONDS = 1.0  # in which the signal that ended the program may still reach us
_INTERRUPTS = signal.SIGINT, signal.SIGTERM, signal.SIGQUIT


def launch(
    command: list[str], record: Record, variables: Mapping[str, str] = {}, extra_seconds: float = 0
) -> int:
    """Returns the program's exit code, or dies of the signal that it died of.

    The program gets the environment that we were given, with `variables` and the phase file's.
    The recorder gets `extra_seconds` more to finish.
    """
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass  # a closed standard stream must not become one of our files; these close on exec
    os.close(spare)
    with ExitStack() as cleanup:
        phase_file = _PhaseFile()
        cleanup.callback(phase_file.remove)
        try:
            with starting(command, {**variables, **phase_file.variables}, signals.AWAITED) as pid:
                named = _let_go_of_descriptors(keep=_named_descriptors(command))
                witness = signals.Witness(command)
                cleanup.callback(witness.end)
        except OSError as error:
            warn(f"cannot run {command[0]}: {error.strerror}")
            return 127 if isinstance(error, FileNotFoundError) else 126
        recorder = _start_recorder(record, pid, phase_file)
        for descriptor in named:
            os.close(descriptor)
        status = signals.forward_until_exit(pid, witness)
        witness.end()
        if recorder:
            _finish_recorder(*recorder, RECORDER_TIMEOUT + extra_seconds)
    return signals.end_like(status)


def _named_descriptors(command: list[str]) -> set[int]:
    """Those that the recorder is to open, as in `--config <(...)`."""
    words = [*(Counter(sys.argv) - Counter(command)), os.environ.get("GPUMOND_CONFIG", "")]
    found = (re.search(r"/(?:dev|proc/self)/fd/(\d+)$", word) for word in words)
    return {int(match[1]) for match in found if match}


def _let_go_of_descriptors(keep: Container[int]) -> list[int]:
    """Or a pipe or lock that the program closes would stay open. Returns those of `keep`.

    Standard error stays, for the summary.
    """
    kept = []
    for descriptor in procfs.own_descriptors():
        with suppress(OSError):
            if descriptor == 2 or not os.get_inheritable(descriptor):
                continue
            # An fcntl lock is not inherited by the program, so we hold it on its behalf.
            if procfs.has_fcntl_lock(descriptor):
                os.set_inheritable(descriptor, False)
            elif descriptor < 2:
                devnull = os.open(os.devnull, os.O_RDWR)
                os.dup2(devnull, descriptor)
                os.close(devnull)
            elif descriptor in keep:
                os.set_inheritable(descriptor, False)
                kept.append(descriptor)
            else:
                os.close(descriptor)
    return kept


class _PhaseFile:
    """With the folder beside it for each process's own."""

    def __init__(self) -> None:
        self.descriptor: int | None = None
        self.variables: dict[str, str] = {}
        self._path = self._folder = ""
        try:
            self.descriptor, self._path = tempfile.mkstemp(prefix="gpumond-phase-")
            os.environ[phases.VARIABLE] = self.variables[phases.VARIABLE] = self._path
            os.write(self.descriptor, phases.BLANK)
            folder = phases.folder(self._path)
            Path(folder).mkdir(0o700)
            self._folder = folder
        except OSError as error:
            warn(f"phases may be lost, for want of a temporary file: {error.strerror}")

    def remove(self) -> None:
        with suppress(OSError):
            Path(self._path).unlink()
        shutil.rmtree(self._folder, ignore_errors=True)


def _start_recorder(record: Record, program: int, phase_file: _PhaseFile) -> tuple[int, int] | None:
    """Its pid and its pipe. It inherits our blocked signals, so it survives those that end jobs."""
    try:
        exit_pipe, pipe = os.pipe()
        pid = os.fork()
    except OSError as error:
        warn(f"cannot record: {error.strerror}; the program runs on")
        return None
    if pid:
        os.close(exit_pipe)
        return pid, pipe
    try:
        os.close(pipe)
        os.setsid()
        devnull = os.open(os.devnull, os.O_RDWR)
        os.dup2(devnull, 0)
        os.dup2(devnull, 1)
        sys.stderr = Stream()
        record(program, exit_pipe, phase_file.descriptor)
        phase_file.remove()  # in case the launcher was killed
    except UserError as error:
        warn(f"cannot record: {error}; the program runs on")
    except Exception as error:
        warn(f"the recorder failed: {error!r}; the program runs on")
    finally:
        os._exit(0)


def _finish_recorder(pid: int, pipe: int, seconds: float) -> None:
    """Kills it if the time is up, or if we are interrupted."""
    os.close(pipe)
    began = time.monotonic()
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        got, waited = signal.sigtimedwait(_INTERRUPTS, 0.002), time.monotonic() - began
        if waited > (_LAST_SIGNAL_SECONDS if got else seconds):
            os.kill(pid, signal.SIGKILL)
            warn(f"no summary: the recorder did not finish within {waited:.0f} s")
            return
    if os.WIFSIGNALED(ended[1]):
        warn(f"no summary: the recorder died ({signal.strsignal(os.WTERMSIG(ended[1]))})")
