"""Touches an empty file while a job hangs, which starts the stack unit where a site enables it."""

import contextlib
import math
from pathlib import Path

from gpumond.daemon.state_dir import HANG
from gpumond.model.snapshot import Snapshot

REPEAT_SECONDS = 60.0  # systemd drops a change that comes while the unit runs


class HangSignal:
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
