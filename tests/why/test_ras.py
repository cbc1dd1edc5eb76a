"""NCCL's RAS port, played by a server of ours on a free port of loopback."""

import contextlib
import os
import socket
import threading

import pytest

from gpumond.host.procfs import Procfs
from gpumond.stacks import ras

PID = os.getpid()
JSON = """{"nccl_version": "2.28.9", "communicators": [{"hash": "0xae", "size": 4, "ranks": [
  {"rank": 0, "host": "10.0.0.1", "pid": PID, "nvml_dev": 0, "collective_counts": {"AllReduce": 7}},
  {"rank": 1, "host": "10.0.0.1", "pid": 2, "nvml_dev": 1, "collective_counts": {"AllReduce": 6}}],
  "missing_ranks": [{"rank": 3, "host": "10.0.0.2", "pid": 3, "nvml_dev": 1
    "status": {"unresponsive": true, "considered_dead": false}}]}]}"""
OURS = JSON.replace("PID", str(PID))
TEXT = (
    "NCCL version 2.26.2\nCommunicators... (2s)\n====\nErrors\n======\n\n{}\nWarnings\n========\n"
)


@contextlib.contextmanager
def nccl(monkeypatch, reply):
    """Yields the commands that it gets."""
    heard = []
    knows_json = reply.startswith("{")
    answers = {"CLIENT": "SERVER PROTOCOL 2", "SET": "OK" if knows_json else "ERROR: Unknown"}

    def serve():
        with contextlib.suppress(OSError), server.accept()[0] as client:
            for line in client.makefile():
                heard.append(line.strip())
                if "STATUS" in line:
                    return client.sendall(reply.encode())
                client.sendall(f"{answers.get(line.split()[0], 'OK')}\n".encode())
        return None

    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"localhost:{server.getsockname()[1]}"
        monkeypatch.setattr(Procfs, "environment", lambda *_: {"NCCL_RAS_ADDR": address})
        threading.Thread(target=serve, daemon=True).start()
        yield heard
        server.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(
    "reply, said",
    [
        (
            OURS,
            (
                "Communicator 0xae: no answer from its rank 3 (pid 3 on 10.0.0.2).",
                "Communicator 0xae: its rank 1 (pid 2 on 10.0.0.1) launched fewer than the "
                "others' 7 AllReduce.",
            ),
        ),
        (TEXT.format("  The missing rank: 21"), ("The missing rank: 21",)),
        (TEXT.format(""), ("It reports no errors and no warnings.",)),
    ],
)
def test_it_is_asked_once(monkeypatch, reply, said):
    with nccl(monkeypatch, reply) as heard:
        assert ras.ask(Procfs("/proc"), [PID]) == said
    assert heard == ["CLIENT PROTOCOL 2", "TIMEOUT 2", "SET FORMAT json", "VERBOSE STATUS"]


@pytest.mark.parametrize(
    "reply, reason",
    [(OURS[:200], "cut short"), (TEXT[:30], "cut short"), (JSON.replace("PID", "0"), "another")],
)
def test_a_useless_answer_is_no_all_clear(monkeypatch, reply, reason):
    with nccl(monkeypatch, reply), pytest.raises(ras.NotAsked, match=reason):
        ras.ask(Procfs("/proc"), [PID])


def test_another_jobs_port_is_left_alone(monkeypatch):
    with nccl(monkeypatch, OURS) as heard, pytest.raises(ras.NotAsked, match="another program"):
        ras.ask(Procfs("/proc"), [os.getppid()])
    assert heard == []
