"""A file for node_exporter's textfile collector."""

import contextlib
import os
from pathlib import Path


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
