import contextlib
import json
import os
import socket

import pytest

from gpumond.daemon import control, state_dir
from gpumond.export.web import listener
from tests.support.web import read_all


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def server(tmp_path, stack):
    return stack.enter_context(contextlib.closing(control.Control(tmp_path, lambda *_: b"{}")))


@pytest.fixture
def connect(tmp_path, stack):
    def connect():
        sock = stack.enter_context(socket.socket(socket.AF_UNIX))
        sock.settimeout(20)  # as in the client: a full backlog then fails at once
        with state_dir.socket_address(tmp_path) as address:
            sock.connect(address)
        return sock

    return connect


def test_a_burst_of_clients_waits_in_the_backlog(server, connect):
    clients = [connect() for _ in range(300)]
    for sock in clients:
        sock.sendall(b"status")
    server.start()
    assert {read_all(sock) for sock in clients} == {b"{}"}


def test_idle_clients_do_not_evict_those_of_another_user(server, connect, monkeypatch):
    uids, accept = iter([os.geteuid() + 1, *[os.geteuid() + 2] * 30]), control._UidSocket.accept
    monkeypatch.setattr(control._UidSocket, "accept", lambda s: (accept(s)[0], (str(next(uids)),)))
    monkeypatch.setattr(listener, "POOL_SIZE", 8)
    other, *idle = (connect() for _ in range(31))
    server.start()
    assert read_all(idle[20]) == b""
    other.sendall(b"pause 5")
    assert "owner or root" in json.loads(read_all(other))["error"]
