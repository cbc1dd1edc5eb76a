import socket
import uuid

import pytest

from gpumond.daemon.outputs import notify


@pytest.mark.parametrize("abstract", [False, True])
def test_a_message_arrives_and_a_full_socket_blocks_nothing(tmp_path, monkeypatch, abstract):
    name = f"@{uuid.uuid4()}" if abstract else str(tmp_path / "notify")
    monkeypatch.setenv("NOTIFY_SOCKET", name)
    notify("STATUS=nobody listens yet")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(name.replace("@", "\0"))
        notify("READY=1")
        for _ in range(1000):
            notify("WATCHDOG=1")
        assert [manager.recv(99), manager.recv(99)] == [b"READY=1", b"WATCHDOG=1"]
