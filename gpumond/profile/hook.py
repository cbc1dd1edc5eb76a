"""Runs the --on-hang command. Nothing waits for it, and its failure stops nothing."""

import os
import signal
import time
from collections.abc import Mapping

from gpumond.host.procfs import given_environment
from gpumond.profile.stderr import warn

LAST_SECONDS = 2.0  # after the program's end, for a command that ended it to give its exit code


class Hook:
    def __init__(self, command: str | None) -> None:
        self._command = command
        self._running: list[int] = []

    def run(self, facts: Mapping[str, str]) -> None:
        """In a process group of its own, to outlive the job. It prints to standard error."""
        if not self._command:
            return
        try:
            pid = os.posix_spawn(
                "/bin/sh",
                ["sh", "-c", self._command],
                {**given_environment(), **facts},
                file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)],
                setpgroup=0,  # conda's Python has no `setsid` here, and the recorder has no tty
                setsigmask=(),
                setsigdef=signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP},
            )
        except OSError as error:
            warn(f"cannot run the --on-hang command: {error.strerror}")
        else:
            self._running.append(pid)

    def reap(self) -> None:
        for pid in self._running[:]:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if not ended:
                continue
            self._running.remove(pid)
            if code := os.waitstatus_to_exitcode(status):
                how = f"exit code {code}" if code > 0 else signal.strsignal(-code)
                warn(f"the --on-hang command failed ({how})")

    def finish(self) -> None:
        deadline = time.monotonic() + LAST_SECONDS
        while self._running and time.monotonic() < deadline:
            time.sleep(0.02)
            self.reap()
        if self._running:
            warn(f"the --on-hang command is still running, as pid {self._running[-1]}")
