"""For a read that recurs, is usually quick, and must never hold up the poll."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")

WAIT_SECONDS = 0.05


class Background(Generic[T]):
    """Runs one read at a time, so that one that is stuck for good costs one thread."""

    def __init__(self) -> None:
        self._future: Future[T] | None = None

    @property
    def pending(self) -> bool:
        return self._future is not None

    def call(self, read: Callable[[], T]) -> T | None:
        """None while the read is late. A later call gives its result, or raises its error."""
        if not (future := self._future):
            future = Future()
            thread = threading.Thread(target=_run, args=(read, future), name="host", daemon=True)
            thread.start()
            thread.join(WAIT_SECONDS)
        self._future = None if future.done() else future
        return None if self._future else future.result()


def _run(read: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(read())
    except Exception as error:
        future.set_exception(error)
