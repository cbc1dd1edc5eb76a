"""For reads that can block forever: a user's command line, a name in LDAP, a file on NFS."""

import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

MAX_STUCK = 4

_free_threads = threading.Semaphore(MAX_STUCK)


def call_with_timeout(seconds: float, read: Callable[[], T]) -> T | None:
    """What `read` returns, or None if it is late or too many earlier reads are still stuck."""
    if not _free_threads.acquire(blocking=False):
        return None
    results: list[T] = []

    def attempt() -> None:
        try:
            with contextlib.suppress(OSError, KeyError):
                results.append(read())
        finally:
            _free_threads.release()

    thread = threading.Thread(target=attempt, name="slow-read", daemon=True)
    thread.start()
    thread.join(seconds)
    return results[0] if results else None
