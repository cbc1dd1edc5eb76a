"""What the daemon leaves for other programs: node_exporter's textfile, and signs for systemd."""

import contextlib
import math
import os
import socket
from collections.abc import Callable
from pathlib import Path

from structlog.typing import FilteringBoundLogger

from gpumond.daemon.state_dir import HANG
from gpumond.daemon.store import SnapshotStore
from gpumond.export.names import View
from gpumond.host.atomic_file import replace_file
from gpumond.model.snapshot import Snapshot

WRITE_SECONDS = 5.0
REPEAT_SECONDS = 60.0  # systemd drops a change that comes while the unit runs


class Textfile:
    def __init__(
        self, store: SnapshotStore, view: Callable[[], View], log: FilteringBoundLogger
    ) -> None:
        self._store, self._view, self._log = store, view, log
        self._written_at = -math.inf
        self._problem: str | None = None
        self._path: Path | None = None  # ours only once we have begun to write it

    def update(self) -> None:
        path, now = self._store.config.textfile, self._store.snapshot.frame.time
        if path != self._path:
            self.remove()
            self._path, self._written_at, self._problem = path, -math.inf, None
        if not path or now - self._written_at < WRITE_SECONDS:
            return
        if self._store.ready():
            self._written_at = now
        try:
            # node_exporter is another user.
            replace_file(path, self._store.metrics(openmetrics=False, view=self._view()), 0o644)
        except OSError as error:
            self.remove()
            if error.strerror != self._problem:
                self._problem = error.strerror
                self._log.error("cannot write the textfile", path=str(path), problem=self._problem)
        else:
            if self._problem:
                self._log.info("the textfile is written again", path=str(path))
            self._problem = None

    def remove(self) -> None:
        """node_exporter would serve an old file for ever."""
        if self._path:
            with contextlib.suppress(OSError):
                self._path.unlink()


class HangSignal:
    """Touches a file while a job hangs, which starts the stack unit where a site enables it."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / HANG
        self._hangs: set[object] = set()
        self._sent_at = -math.inf

    def note(self, snapshot: Snapshot) -> None:
        """After the snapshot is published, since the unit asks for it."""
        now, before = snapshot.frame.time, self._hangs
        self._hangs = {(f.job_id, f.raised) for f in snapshot.verdict.findings if f.kind == "hang"}
        if self._hangs - before or (self._hangs and now - self._sent_at >= REPEAT_SECONDS):
            self._sent_at = now
            with contextlib.suppress(OSError):
                self._path.write_bytes(b"")


def notify(message: str) -> None:
    """As sd_notify(3): sends READY=1 and the like. Never blocks; does nothing outside systemd."""
    address = os.environ.get("NOTIFY_SOCKET", "")
    if not address.startswith(("/", "@")):
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.sendto(message.encode(errors="replace"), socket.MSG_DONTWAIT, address)
