"""One thread that serves every connection, so that a client which stalls holds up nobody.

Each connection is a generator that yields what it waits for.
"""

import contextlib
import errno
import math
import selectors
import socket
import time
from collections import Counter
from collections.abc import Callable, Generator

READ, WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE
SLEEP = 0

POOL_SIZE = 256
ACCEPTS_A_ROUND = 16
SEND_BUFFER_BYTES = 2**16  # or clients that never read would pin megabytes each in the kernel

# The event, and a monotonic deadline. A sleeper is woken at its deadline; any other is dropped.
Wait = tuple[int, float]
Steps = Generator[Wait, None, None]


class Client:
    steps: Steps

    def __init__(self, sock: socket.socket, host: str) -> None:
        self.sock = sock  # replaced by its TLS wrapper, on the same descriptor
        self.fd = sock.fileno()
        self.host = host
        self.served = False
        self.event, self.deadline = SLEEP, math.inf


class Loop:
    """Never refuses a newcomer: a full pool drops the stalest client of its greediest host.

    Clients that have had an answer are in a pool of their own, out of the reach of those that
    only connect.
    """

    def __init__(self, listener: socket.socket, converse: Callable[[Client], Steps]) -> None:
        self._listener, self._converse = listener, converse
        self._strangers: dict[int, Client] = {}
        self._served: dict[int, Client] = {}
        self._next_deadline = math.inf  # none is earlier
        self._stop_reader, self._stop_writer = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, READ)
        self._selector.register(self._stop_reader, READ)

    def run(self) -> None:
        while True:
            wait = self._next_deadline - time.monotonic()
            for key, _ in self._selector.select(None if wait == math.inf else wait):
                if key.fileobj is self._stop_reader:
                    return
                if key.fileobj is self._listener:
                    self._accept()
                elif key.data.event != SLEEP:  # else it was dropped earlier in this round
                    self._step(key.data)
            if time.monotonic() >= self._next_deadline:
                self._expire()

    def stop(self) -> None:
        self._stop_writer.close()

    def close(self) -> None:
        for client in self._clients():
            self._drop(client)
        for resource in self._selector, self._listener, self._stop_reader:
            resource.close()

    def _clients(self) -> list[Client]:
        return [*self._strangers.values(), *self._served.values()]

    def _accept(self) -> None:
        for _ in range(ACCEPTS_A_ROUND):
            try:
                sock, peer = self._listener.accept()
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM):
                    self._make_room()
                return
            sock.setblocking(False)
            with contextlib.suppress(OSError):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
            client = Client(sock, peer[0])
            client.steps = self._converse(client)
            self._step(client)

    def _make_room(self) -> None:
        if pool := self._strangers or self._served:
            self._evict(pool)
        else:
            time.sleep(0.1)  # the listener stays readable, and we would spin

    def _step(self, client: Client) -> None:
        wait = next(client.steps, None)
        if wait is None:
            self._drop(client)
            return
        event, client.deadline = wait
        self._next_deadline = min(self._next_deadline, client.deadline)
        self._watch(client, event)
        self._unpool(client)
        pool = self._served if client.served else self._strangers
        if len(pool) >= POOL_SIZE:
            self._evict(pool)
        pool[client.fd] = client

    def _watch(self, client: Client, event: int) -> None:
        if event != client.event:
            if client.event != SLEEP:
                self._selector.unregister(client.fd)
            if event != SLEEP:
                self._selector.register(client.fd, event, client)
            client.event = event

    def _expire(self) -> None:
        now = time.monotonic()
        for client in self._clients():
            if client.deadline <= now:
                (self._step if client.event == SLEEP else self._drop)(client)
        self._next_deadline = min((c.deadline for c in self._clients()), default=math.inf)

    def _evict(self, pool: dict[int, Client]) -> None:
        [(greediest, _)] = Counter(client.host for client in pool.values()).most_common(1)
        self._drop(next(client for client in pool.values() if client.host == greediest))

    def _unpool(self, client: Client) -> None:
        self._strangers.pop(client.fd, None)
        self._served.pop(client.fd, None)

    def _drop(self, client: Client) -> None:
        self._watch(client, SLEEP)
        self._unpool(client)
        client.deadline = math.inf
        client.steps.close()
        client.sock.close()
