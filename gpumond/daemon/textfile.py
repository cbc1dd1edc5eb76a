"""Keeps the file for node_exporter's textfile collector current."""

import contextlib
import math
import os
from pathlib import Path

from structlog.typing import FilteringBoundLogger

from gpumond.daemon.store import SnapshotStore
from gpumond.model.errors import UserError

WRITE_SECONDS = 5.0


class Textfile:
    def __init__(self, store: SnapshotStore, log: FilteringBoundLogger) -> None:
        self._store, self._log = store, log
        self._written_at = -math.inf
        self._problem: str | None = None

    def check(self) -> None:
        path = self._store.config.textfile
        if path and (path.is_dir() or not os.access(path.parent, os.W_OK)):
            raise UserError(f"--textfile: expected a file in a writable folder, not {path}")

    def update(self) -> None:
        path, now = self._store.config.textfile, self._store.snapshot.frame.time
        if not path or now - self._written_at < WRITE_SECONDS:
            return
        if self._store.ready():
            self._written_at = now
        try:
            write(path, self._store.metrics(openmetrics=False))
            self._problem = None
        except OSError as error:
            self.remove()
            if error.strerror != self._problem:
                self._problem = error.strerror
                self._log.error("cannot write the textfile", path=str(path), problem=self._problem)

    def remove(self) -> None:
        """node_exporter would serve an old file for ever."""
        if path := self._store.config.textfile:
            with contextlib.suppress(OSError):
                path.unlink()


def write(path: Path, data: bytes) -> None:
    """A reader sees the old file or the new one, never a part. Raises OSError."""
    # Not *.prom, which would be collected. One name, so that a kill leaves one leftover at most.
    draft = path.with_name(f".{path.name}.tmp")
    try:
        draft.unlink(missing_ok=True)
        with draft.open("xb") as file:  # never through a link that another user has planted
            os.fchmod(file.fileno(), 0o644)  # node_exporter is another user, whatever our umask
            file.write(data)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
