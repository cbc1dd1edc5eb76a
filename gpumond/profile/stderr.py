"""Prints to the standard error that we share with the program, whose reader may have stopped."""

import io
import os
import signal
import threading
from contextlib import suppress

from gpumond.model.text import printable

PATIENCE_SECONDS = 2.0


def print_stderr(text: str) -> None:
    """What is not taken in time is written when there is room, unless we have ended by then.

    A thread writes it, because making the stream non-blocking would do so for the program too.
    """
    data = text.encode(errors="backslashreplace") + b"\n"
    writer = threading.Thread(target=_write, args=[data], daemon=True)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # it inherits this
    try:
        writer.start()
    except RuntimeError:  # the limit of processes is reached
        return
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    writer.join(PATIENCE_SECONDS)


def warn(text: str) -> None:
    print_stderr(f"gpumond: {printable(text)}")


class Stream(io.TextIOBase):
    """In place of `sys.stderr`, for what is logged."""

    def write(self, text: str) -> int:
        if text.strip():
            print_stderr(text.removesuffix("\n"))
        return len(text)


def _write(data: bytes) -> None:
    with suppress(OSError):
        os.write(2, data)  # in one call, since tasks share the stream
