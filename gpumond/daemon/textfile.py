"""Keeps the file for node_exporter's textfile collector current."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path

from structlog.typing import FilteringBoundLogger

from gpumond.daemon.store import SnapshotStore
from gpumond.export.names import View
from gpumond.host.atomic_file import replace_file

WRITE_SECONDS = 5.0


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
