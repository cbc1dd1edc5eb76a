"""Replaces a file so that a reader sees the old one or the new one, never a part."""

import contextlib
import os
from functools import partial
from pathlib import Path


def replace_file(path: Path, data: bytes, mode: int, owner: int | None = None) -> None:
    """Raises OSError."""
    # Not *.prom, which node_exporter would collect. One name, so a kill leaves one at most.
    draft = path.parent / f".{path.name}.tmp"
    try:
        draft.unlink(missing_ok=True)
        # Never through a link that another user has planted.
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
            os.fchmod(file.fileno(), mode)  # whatever the umask
            if owner is not None:  # the unit's system call filter refuses every chown
                os.fchown(file.fileno(), owner, -1)
            file.write(data)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
