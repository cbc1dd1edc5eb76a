"""Marks the phases of a profiled run in small files, which the profiler reads on each tick.

So marking a phase never waits for the profiler, and nothing piles up however often it is done.

Each process has a file of its own, in a folder that the profiler makes. A process that finds no
such folder, as in a container, writes the file that all share. The program and the profiler may be
of different releases, so neither format may change.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

VARIABLE = "GPUMOND_PHASE_FILE"
_SLOT = 128  # bytes
# The shared file has three slots: the version, a script's phase, and Python's, which overrides it.
_SCRIPT, _PYTHON = _SLOT, 2 * _SLOT
_VERSION = b"gpumond-phase 1".ljust(_SLOT, b"\0")
BLANK = _VERSION + bytes(2 * _SLOT)
# A process's own file has a slot for the phase, and then a line: the time, and pids.
_OWN_VERSION = "v2"

# Each block's process and name. Not a stack, since threads need not leave in order.
_active: dict[object, tuple[int, bytes]] = {}
_namespaces: dict[int, str] = {}  # by pid, since a fork may enter another


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Marks a part of a run under `gpumond profile`, as a context manager or a decorator.

    With no profiler it does nothing.
    """
    token, slot = object(), _slot(str(name))
    _active[token] = os.getpid(), slot
    if not _write_own(slot):
        _write_shared(_PYTHON, slot)
    _tell_tracer()
    try:
        yield
    finally:
        del _active[token]
        _tell_tracer()
        pid, outer = os.getpid(), [*_active.values()]
        # Blocks from before a fork are the parent's, which may have left them since.
        if not _write_own([_slot(""), *(each for owner, each in outer if owner == pid)][-1]):
            # Another rank may be in the next phase already.
            _write_shared(_PYTHON, outer[-1][1] if outer else _slot(""), expected=slot)


def mark(name: str, callers: tuple[int, ...] = ()) -> None:
    """Begins a script's phase, which lasts until its next mark.

    `callers` are the pids of the script, its parent, and so on up.
    """
    own = callers and _write_own(_slot(name), callers)
    _write_shared(_SCRIPT, _slot("" if own else name) + _slot(""))


def current(content: bytes) -> str | None:
    """The phase, from the shared file's content."""
    return _name(content[_PYTHON:]) or _name(content[_SCRIPT:]) or None


def parse_own(content: bytes) -> tuple[str, int, tuple[int, ...]]:
    """The phase, when it was marked, and a script's callers. ValueError if it is still empty."""
    marked, *callers = map(int, content[_SLOT:].partition(b"\n")[0].split())
    return _name(content), marked, tuple(callers)


def folder(shared: str) -> str:
    """For the processes' own files. Its name holds only where pids mean what they do here."""
    if (pid := os.getpid()) not in _namespaces:
        with open("/proc/sys/kernel/random/boot_id", "rb") as boot:  # noqa: PTH123
            namespace = os.stat("/proc/self/ns/pid").st_ino  # noqa: PTH116
            _namespaces[pid] = f"{boot.read(8).decode()}-{namespace}"
    return f"{shared}.{_OWN_VERSION}-{_namespaces[pid]}"


def _tell_tracer() -> None:
    """Under `profile --trace-phase`, which needs the very moment. See profile/startup."""
    if tracer := sys.modules.get("_gpumond_trace"):
        tracer.on_phases([_name(slot) for _, slot in [*_active.values()]])


def _slot(name: str) -> bytes:
    return name.encode(errors="backslashreplace")[:_SLOT].ljust(_SLOT, b"\0")


def _name(content: bytes) -> str:
    return content[:_SLOT].rstrip(b"\0").decode(errors="ignore")


def _write_own(slot: bytes, callers: tuple[int, ...] = ()) -> bool:
    if not (shared := os.environ.get(VARIABLE)):
        return False
    name = f"script-{callers[0]}" if callers else os.getpid()
    line = " ".join(map(str, (time.monotonic_ns(), *callers)))
    try:
        file = os.open(f"{folder(shared)}/{name}", os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o644)
        try:
            os.write(file, slot + f"{line}\n".encode())
        finally:
            os.close(file)
    except OSError:
        return False
    return True


def _write_shared(start: int, slots: bytes, expected: bytes = b"") -> None:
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
