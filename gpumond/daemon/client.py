"""Asks a running daemon through its socket."""

import json
import socket
import struct
import time
from pathlib import Path

from gpumond.daemon import state_dir
from gpumond.jobs.scheduler import own_job
from gpumond.model.errors import UserError
from gpumond.model.snapshot import Json

ANSWER_SECONDS = 10.0
RETRY_SECONDS = 0.1


class Unreachable(UserError):
    """A daemon may be there. It may know of a fault or be paused, so the driver is no stand-in."""


def ask_daemon(folder: str | None, request: str, timeout: float = ANSWER_SECONDS) -> Json | None:
    """None if there is no daemon: its socket is missing, or refuses the connection."""
    deadline = time.monotonic() + timeout
    for candidate in [Path(folder)] if folder else state_dir.for_commands(own_job()):
        if (answer := _ask(candidate, request, deadline)) is None:
            continue
        if "error" in answer:
            raise UserError(answer["error"])
        return answer
    return None


def tell_daemon(folder: str | None, request: str) -> Json:
    if (answer := ask_daemon(folder, request)) is None:
        raise UserError(f"no gpumond daemon answers{f' in {folder}' if folder else ''}")
    return answer


def _ask(folder: Path, request: str, deadline: float) -> Json | None:
    while True:
        try:
            answer: Json = json.loads(_exchange(folder, request, deadline))
            return answer
        except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
            return None
        except (ConnectionError, BlockingIOError, TimeoutError, ValueError):
            # A crowded daemon drops connections, before or in the middle of its answer.
            if time.monotonic() + RETRY_SECONDS >= deadline:
                raise Unreachable(f"the daemon does not answer in {folder}") from None
            time.sleep(RETRY_SECONDS)
        except OSError as error:
            raise Unreachable(f"cannot ask the daemon in {folder}: {error.strerror}") from None


def _exchange(folder: Path, request: str, deadline: float) -> bytes:
    def seconds_left() -> float:
        return max(0.001, deadline - time.monotonic())

    with socket.socket(socket.AF_UNIX) as sock:
        # With `settimeout`, a full backlog would fail at once. This way we queue for a place.
        timeval = struct.pack("ll", *divmod(int(seconds_left() * 10**6), 10**6))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
        with state_dir.socket_address(folder) as address:
            sock.connect(address)
        sock.sendall(request.encode())
        sock.settimeout(seconds_left())
        return b"".join(iter(lambda: sock.recv(2**16), b""))
