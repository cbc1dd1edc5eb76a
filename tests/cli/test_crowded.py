"""A busy, full or silent daemon is never taken for no daemon."""

import contextlib
import errno
import os
import socket
import threading
import time
from pathlib import Path

import pytest

from gpumond.daemon import client, state_dir
from tests.support.daemon import GPUMOND, Daemon, wait_for
from tests.support.web import connect


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def listening(tmp_path, stack):
    """A daemon's socket, with room for one client in its backlog."""
    sock = stack.enter_context(socket.socket(socket.AF_UNIX))
    with state_dir.socket_address(tmp_path) as address:
        sock.bind(address)
    sock.listen(0)
    sock.settimeout(20)
    return sock


def idle_client(folder):
    sock = socket.socket(socket.AF_UNIX)
    with state_dir.socket_address(folder) as address:
        sock.connect(address)
    return sock


@pytest.mark.parametrize(("command", "code"), [("check", 3), ("status", 2), ("doctor", 1)])
@pytest.mark.parametrize("trouble", ["silent", "full", "no descriptors"])
def test_the_driver_is_left_alone(
    call, nvml, tmp_path, listening, stack, monkeypatch, trouble, command, code
):
    def no_descriptors(_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    ask = client._ask
    monkeypatch.setattr(client, "_ask", lambda *args: ask(*args[:2], time.monotonic() + 0.05))
    if trouble == "full":
        stack.enter_context(idle_client(tmp_path))
    elif trouble == "no descriptors":
        monkeypatch.setattr(state_dir, "socket_address", no_descriptors)
    done = call(command)
    why = "Too many open files" if trouble == "no descriptors" else "the daemon does not answer"
    assert done.code == code and why in " ".join((done.out + done.err).split())
    assert nvml.get(0, "calls") == 0


def test_a_socket_that_a_killed_daemon_left_is_no_daemon(tmp_path, listening):
    listening.close()
    assert client.ask_daemon(str(tmp_path), "status") is None


def test_a_client_outlasts_a_full_backlog_and_dropped_connections(tmp_path, listening, stack):
    def serve():
        listening.accept()[0].close()
        for reply in b"", b'{"rele', b'{"released": true}':
            with listening.accept()[0] as sock:
                sock.recv(99)
                sock.sendall(reply)

    stack.enter_context(idle_client(tmp_path))
    threading.Timer(0.1, serve).start()
    assert client.ask_daemon(str(tmp_path), "pause 5") == {"released": True}


def test_idle_clients_on_both_sockets_leave_descriptors_for_all_else(call, nvml, tmp_path, stack):
    command = ["prlimit", "--nofile=64", *GPUMOND]
    daemon = stack.enter_context(Daemon(tmp_path, "--interval=200ms", command=command))
    wait_for(lambda: daemon.get("/readyz")[0] == 200)
    nvml.set(1, xid=95, xids=1)
    wait_for(lambda: daemon.status()["findings"])
    for _ in range(200):
        stack.enter_context(idle_client(daemon.state_dir))
        stack.enter_context(connect(daemon))
    assert daemon.value("gpumond_nvml_up") == 1 and daemon.get("/")[0] == 200
    done = call("check", state_dir=daemon.state_dir)
    assert done.code == 2 and "XID 95" in done.out
    assert len(list(Path(f"/proc/{daemon.process.pid}/fd").iterdir())) < 50
    for request in "pause", "resume":  # a new child takes descriptors
        assert call(request, state_dir=daemon.state_dir).code == 0
    wait_for(lambda: daemon.get("/readyz")[0] == 200)
    assert not daemon.log("NVML is down; retrying")
