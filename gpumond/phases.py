"""The phase of a profiled run. It is kept in a small file, which the profiler reads on each tick.

So marking a phase never waits for the profiler, and nothing piles up however often it is done.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

VARIABLE = "GPUMOND_PHASE_FILE"
_SLOT = 128  # bytes
# The file has three slots: the version, a script's phase, and Python's, which overrides it.
_SCRIPT, _PYTHON = _SLOT, 2 * _SLOT
_VERSION = b"gpumond-phase 1".ljust(_SLOT, b"\0")
BLANK = _VERSION + bytes(2 * _SLOT)

_active: dict[object, bytes] = {}  # not a stack, since threads need not leave in order


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Marks a part of a run under `gpumond profile`, as a context manager or a decorator.

    With no profiler it does nothing.
    """
    token, slot = object(), _slot(str(name))
    _active[token] = slot
    _write(_PYTHON, slot)
    try:
        yield
    finally:
        del _active[token]
        # Another rank may be in the next phase already.
        _write(_PYTHON, [_slot(""), *_active.values()][-1], expected=slot)


def mark(name: str) -> None:
    """Begins a phase that lasts until the next mark."""
    _write(_SCRIPT, _slot(name) + _slot(""))


def current(content: bytes) -> str | None:
    """The phase, from the file's content."""
    names = (content[start : start + _SLOT].rstrip(b"\0") for start in (_PYTHON, _SCRIPT))
    return next((name.decode(errors="ignore") for name in names if name), None)


def _slot(name: str) -> bytes:
    return name.encode(errors="backslashreplace")[:_SLOT].ljust(_SLOT, b"\0")


def _write(start: int, slots: bytes, expected: bytes = b"") -> None:
    if not (path := os.environ.get(VARIABLE)):
        return
    with suppress(OSError):  # the profiler has gone, or is on another node
        file = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        try:
            content = os.pread(file, len(BLANK), 0)
            if content.startswith(_VERSION) and content.startswith(expected, start):
                os.pwrite(file, slots, start)
        finally:
            os.close(file)
