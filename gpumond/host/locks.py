"""Finds the lines of a program that take a lock.

`with lock:` and `flock` are C calls, so no stack shows them. To the kernel, a wait for a Python
lock is a futex like any other.
"""

import os
import re
import stat
import threading

from gpumond.host.procfs import read
from gpumond.host.timeout import call_with_timeout
from gpumond.model.rank import Call

MAX_FILES = 256
MAX_BYTES = 2**20
SECONDS = 0.2  # the source may be on the very storage that hangs

_TAKES_LOCK = re.compile(
    r"\.acquire\(|\b(?:flock|lockf)\("
    r"|^\s*with [\w.]*(?:(?<![a-z])r?lock|Lock|(?<![A-Z])LOCK|mutex)(?:\(\))?:"
)
_known: dict[str, frozenset[int]] = {}  # by file, even one that could not be read
_reading = threading.Lock()


def takes_lock(pid: int, call: Call) -> bool:
    # threading.py takes a lock to wait for anything at all.
    if not call.file.endswith(".py") or call.file.endswith("/threading.py"):
        return False
    with _reading:
        if call.file not in _known and len(_known) < MAX_FILES:
            path = f"/proc/{pid}/{'root' if call.file[0] == '/' else 'cwd'}/{call.file}"
            _known[call.file] = _lock_lines(call_with_timeout(SECONDS, lambda: _source(path)) or "")
    return call.line in _known.get(call.file, ())


def _source(path: str) -> str:
    """The job chooses the path, and root must not open a device for it."""
    handle = os.open(path, os.O_PATH)
    try:
        is_file = stat.S_ISREG(os.fstat(handle).st_mode)
        return (is_file and read(f"/proc/self/fd/{handle}", MAX_BYTES)) or ""
    finally:
        os.close(handle)


def _lock_lines(source: str) -> frozenset[int]:
    lines = enumerate(source.split("\n"), 1)
    return frozenset(n for n, line in lines if _TAKES_LOCK.search(line.partition("#")[0]))
