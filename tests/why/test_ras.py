"""NCCL's RAS port, played by a server of ours on a free port of loopback."""

import contextlib
import os
import socket
import threading
from pathlib import Path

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
def nccl(monkeypatch, reply, silent=0, delay=0.0):
    """Yields the commands that it gets. Its first `silent` connections reach a stopped rank.

    It answers as NCCL's src/ras/client_support.cc does. Text comes in two parts, before and after
    the `delay` in which the other ranks are asked, and JSON comes whole after it.
    """
    heard, over = [], threading.Event()
    answers = {"CLIENT PROTOCOL 2": "SERVER PROTOCOL 2", "TIMEOUT 2": "OK"}
    answers |= {"SET FORMAT json": "OK"} if reply.startswith("{") else {}
    head = "".join(reply.partition("Communicators...")[:2]) if reply.startswith("NCCL") else ""

    def serve():
        with contextlib.suppress(OSError), contextlib.ExitStack() as clients:
            *_, client = (clients.enter_context(server.accept()[0]) for _ in range(silent + 1))
            for command in map(str.strip, clients.enter_context(client.makefile())):
                heard.append(command)
                if command == "VERBOSE STATUS":
                    client.sendall(head.encode())
                    over.wait(delay)
                    return client.sendall(reply.removeprefix(head).encode())
                answer = answers.get(command, f"ERROR: Unknown command {command}")
                client.sendall(f"{answer}\n".encode())
        return None

    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as server:
        address = f"localhost:{server.getsockname()[1]}"
        monkeypatch.setattr(Procfs, "environment", lambda *_: {"NCCL_RAS_ADDR": address})
        threading.Thread(target=serve, daemon=True).start()
        try:
            yield heard
        finally:
            over.set()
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
    [
        (OURS[:200], "cut short"),
        (TEXT[:30], "cut short"),
        (TEXT.partition("{}")[0], "cut short"),
        (JSON.replace("PID", "0"), "another"),
    ],
)
def test_a_useless_answer_is_no_all_clear(monkeypatch, reply, reason):
    with nccl(monkeypatch, reply), pytest.raises(ras.NotAsked, match=reason):
        ras.ask(Procfs("/proc"), [PID])


def test_a_real_nccls_answers_name_the_rank_that_is_behind():
    """NCCL 2.28.9 gave these in tests/gpu/test_why.py, where rank 1 had the pid 717."""
    folder = Path(__file__).parents[1] / "data/nccl-h200"
    as_json, as_text = (
        ras.sentences((folder / name).read_bytes(), [717]) for name in ("ras.json", "ras.txt")
    )
    assert "its rank 1 (pid 717 on 127.0.0.1) launched fewer" in as_json[0]
    assert "Rank 1 has launched up to operation 1" in as_text[-1]


def test_another_jobs_port_is_left_alone(monkeypatch):
    with nccl(monkeypatch, OURS) as heard, pytest.raises(ras.NotAsked, match="another program"):
        ras.ask(Procfs("/proc"), [os.getppid()])
    assert heard == []


def test_a_silent_rank_is_passed_over_and_a_late_answer_is_awaited(monkeypatch):
    monkeypatch.setattr(ras, "SILENCE_SECONDS", 0.2)
    with nccl(monkeypatch, TEXT.format("Missing"), silent=2, delay=0.4) as heard:
        assert ras.ask(Procfs("/proc"), [PID]) == ("Missing",)
    assert heard.count("VERBOSE STATUS") == 1


def test_it_waits_as_long_as_nccl_may():
    assert ras.ANSWER_SECONDS > ras.COLLECT_SECONDS + 5  # RAS_COLLECTIVE_EXTRA_TIMEOUT_SEC


def test_it_gives_up_when_all_ranks_are_silent(monkeypatch):
    monkeypatch.setattr(ras, "SILENCE_SECONDS", 0.01)
    stopped = nccl(monkeypatch, OURS, silent=ras.ATTEMPTS)
    with stopped, pytest.raises(ras.NotAsked, match="no rank answered"):
        ras.ask(Procfs("/proc"), [PID])


def test_an_answer_that_never_ends_is_not_asked_for_again(monkeypatch):
    monkeypatch.setattr(ras, "ANSWER_SECONDS", 0.05)
    endless = nccl(monkeypatch, TEXT.format(""), delay=60)
    with endless as heard, pytest.raises(ras.NotAsked, match="timed out"):
        ras.ask(Procfs("/proc"), [PID])
    assert heard.count("CLIENT PROTOCOL 2") == 1
