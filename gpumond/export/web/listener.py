"""Accepts connections on an asyncio loop in its own thread, and caps how many stay open.

It uses sockets rather than asyncio's transports, which allocate 256 KiB for each TLS connection,
copy the response for each slow reader, and stop accepting when file descriptors run out.
"""

import asyncio
import concurrent.futures
import errno
import os
import socket
import ssl
import threading
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import structlog

T = TypeVar("T")

POOL_SIZE = 256
RESERVED_DESCRIPTORS = 40  # for the daemon's own work: its children, /proc and its files
ACCEPT_BATCH = 16  # so that a flood of new connections takes turns with the open ones
BACKLOG = 4096
SEND_BUFFER_BYTES = 2**16  # or clients that never read would pin megabytes each in the kernel
RECEIVE_BYTES = 2**14  # a whole TLS record: epoll cannot see a remainder inside OpenSSL


class Connection:
    task: "asyncio.Task[None]"

    def __init__(self, sock: socket.socket, peer: str) -> None:
        self.sock = sock  # replaced by its TLS wrapper, on the same descriptor
        self.peer = peer
        self.active_at = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None

    def set_timeout(self, seconds: float) -> None:
        """Drops the connection after this long, unless it is called again."""
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self.task.cancel)

    async def receive(self, flags: int = 0) -> bytes:
        if data := await self.retry(self.sock.recv, RECEIVE_BYTES, flags):
            return data
        raise ConnectionAbortedError

    async def send(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[await self.retry(self.sock.send, rest, write=True) :]

    async def retry(self, operation: Callable[..., T], *args: object, write: bool = False) -> T:
        """Repeats a non-blocking socket call until it completes."""
        while True:
            try:
                return operation(*args)
            except BlockingIOError:
                wants_write = write
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
                wants_write = isinstance(error, ssl.SSLWantWriteError)
            await self.wait(wants_write)

    async def wait(self, write: bool = False) -> None:
        """Until the socket is readable, or writable."""
        loop, fd, ready = asyncio.get_running_loop(), self.sock.fileno(), asyncio.Event()
        (loop.add_writer if write else loop.add_reader)(fd, ready.set)
        try:
            await ready.wait()
        finally:
            (loop.remove_writer if write else loop.remove_reader)(fd)
        self.active_at = time.monotonic()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.sock.close()


class Listener:
    """Never refuses a connection. A full pool drops the longest-idle connection of the peer
    that has the most. Those that have been served have their own pool, safe from new ones."""

    def __init__(
        self, sock: socket.socket, handle: Callable[[Connection], Coroutine[Any, Any, None]]
    ) -> None:
        self._sock, self._handle = sock, handle
        self._new: set[Connection] = set()
        self._served: set[Connection] = set()
        self._stop: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)
        sock.setblocking(False)
        sock.listen(BACKLOG)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._stop.set_result(None)
        if self._thread.is_alive():
            self._thread.join(timeout=1)
        self._sock.close()

    def mark_served(self, connection: Connection) -> None:
        if connection in self._new:
            self._new.remove(connection)
            _admit(self._served, connection)

    async def _serve(self) -> None:
        loop, fd = asyncio.get_running_loop(), self._sock.fileno()
        loop.add_reader(fd, self._accept)
        await asyncio.wrap_future(self._stop)
        loop.remove_reader(fd)

    def _accept(self) -> None:
        for _ in range(min(ACCEPT_BATCH, 1 + _pool_size() // 8)):
            try:
                sock, address = self._sock.accept()
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM):
                    self._free_descriptor()
                return
            sock.setblocking(False)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
            self._open(Connection(sock, address[0]))

    def _open(self, connection: Connection) -> None:
        def finished(task: "asyncio.Task[None]") -> None:
            self._new.discard(connection)
            self._served.discard(connection)
            connection.close()
            del connection.task  # a cycle through the traceback would keep the TLS state alive
            if not task.cancelled() and not isinstance(task.exception(), OSError | None):
                structlog.get_logger().error("a request failed", exc_info=task.exception())

        connection.task = asyncio.create_task(self._handle(connection))
        connection.task.add_done_callback(finished)
        _admit(self._new, connection)

    def _free_descriptor(self) -> None:
        if pool := self._new or self._served:
            # Accepting resumes once the descriptor is closed, or more would be evicted for it.
            loop, fd = asyncio.get_running_loop(), self._sock.fileno()
            loop.remove_reader(fd)
            _evict(pool).add_done_callback(lambda _: loop.add_reader(fd, self._accept))
        else:
            time.sleep(0.1)  # the listening socket stays readable, and we would spin


def _pool_size() -> int:
    """Three pools share the descriptors: two for HTTP and one for commands. Another half is for
    connections that were dropped and are not closed yet."""
    spare = os.sysconf("SC_OPEN_MAX") - RESERVED_DESCRIPTORS
    return min(POOL_SIZE, max(3, int(spare / 3.5)))


def _admit(pool: set[Connection], connection: Connection) -> None:
    while len(pool) >= _pool_size():
        _evict(pool)
    pool.add(connection)


def _evict(pool: set[Connection]) -> "asyncio.Task[None]":
    [(peer, _)] = Counter(one.peer for one in pool).most_common(1)
    idlest = min((one for one in pool if one.peer == peer), key=lambda one: one.active_at)
    pool.remove(idlest)
    idlest.task.cancel()
    return idlest.task
