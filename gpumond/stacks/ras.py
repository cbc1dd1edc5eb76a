"""Asks NCCL's RAS port which ranks lag or are missing. A query can crash some releases of NCCL."""

import re
import socket
import time
from collections.abc import Collection, Iterator

import msgspec

from gpumond.host import sockets
from gpumond.host.procfs import Procfs
from gpumond.host.programs import environment_of
from gpumond.model.text import ranges

DEFAULT_PORT = 28028
COLLECT_SECONDS = 2  # how long NCCL waits for a rank
SECONDS = 3.0
MAX_BYTES = 2**24  # an answer has about 600 bytes for each rank of each communicator
MAX_LINES = 50

_MISSING_COMMA = re.compile(rb'("nvml_dev": *-?[0-9]+)(?=\s*")')  # NCCL 2.28.7 to 2.28.9


class NotAsked(Exception):
    """Or asked with no answer, for the reason given."""


class _Rank(msgspec.Struct):
    rank: int
    pid: int
    host: str = ""
    collective_counts: dict[str, int] = {}


class _Communicator(msgspec.Struct):
    hash: str
    ranks: list[_Rank] = []
    missing_ranks: list[_Rank] = []


class _Status(msgspec.Struct):
    communicators: list[_Communicator] = []


def ask(procfs: Procfs, pids: Collection[int]) -> tuple[str, ...]:
    """NCCL's view of the job of these ranks, in sentences."""
    host, port = _own_address(procfs, pids)
    try:
        return sentences(_query(host, port), pids)[:MAX_LINES]
    except OSError as error:
        raise NotAsked(f"port {port} gave no answer ({error.strerror or error})") from None


def sentences(reply: bytes, pids: Collection[int]) -> tuple[str, ...]:
    if not reply.lstrip().startswith(b"{"):
        return _from_text(reply.decode(errors="replace"))
    try:
        found = msgspec.json.decode(_MISSING_COMMA.sub(rb"\1,", reply), type=_Status).communicators
    except ValueError:
        raise NotAsked("its answer was damaged or cut short") from None
    if not found:
        raise NotAsked("it knows no communicator")
    if not any(rank.pid in pids for one in found for rank in (*one.ranks, *one.missing_ranks)):
        raise NotAsked("the answer names none of this job's processes, so it may be another job's")
    said = tuple(f"Communicator {one.hash}: {text}." for one in found for text in _problems(one))
    return said or ("Every rank answers, and has launched as many collectives as its peers.",)


def _problems(communicator: _Communicator) -> Iterator[str]:
    if communicator.missing_ranks:
        yield f"no answer from {_named(communicator.missing_ranks)}"
    for name in dict.fromkeys(n for rank in communicator.ranks for n in rank.collective_counts):
        most = max(rank.collective_counts.get(name, 0) for rank in communicator.ranks)
        if late := [r for r in communicator.ranks if r.collective_counts.get(name, 0) < most]:
            yield f"{_named(late)} launched fewer than the others' {most} {name}"


def _named(ranks: list[_Rank]) -> str:
    """A communicator numbers its ranks itself, so the pid is what tells which one is meant."""
    if len(ranks) == 1:
        return f"its rank {ranks[0].rank} (pid {ranks[0].pid} on {ranks[0].host})"
    return f"its ranks {ranges(rank.rank for rank in ranks)}"


def _from_text(text: str) -> tuple[str, ...]:
    """Before 2.28.7 there is only text. Its errors and warnings are passed on as they are."""
    _, communicators, rest = text.partition("Communicators")
    if not communicators or not (start := re.search(r"^(Errors|Warnings)$", rest, re.MULTILINE)):
        raise NotAsked("its answer was damaged or cut short")
    lines = (line.strip() for line in rest[start.start() :].splitlines())
    said = tuple(line for line in lines if line.strip("=") not in ("", "Errors", "Warnings"))
    return said or ("It reports no errors and no warnings.",)


def _query(host: str, port: int) -> bytes:
    deadline = time.monotonic() + SECONDS
    commands = (
        "CLIENT PROTOCOL 2",
        f"TIMEOUT {COLLECT_SECONDS}",
        "SET FORMAT json",
        "VERBOSE STATUS",
    )
    reply = bytearray()
    with socket.create_connection((host, port), SECONDS) as connection:

        def receive() -> bytes:
            connection.settimeout(max(0.001, deadline - time.monotonic()))
            return connection.recv(2**16)

        for command in commands[:-1]:
            connection.sendall(f"{command}\n".encode())
            line = receive()  # an old release answers ERROR to the format, and goes on in text
            if command == commands[0] and not line.startswith(b"SERVER PROTOCOL"):
                raise NotAsked(f"what listens on port {port} is not NCCL")
            while line and not line.endswith(b"\n") and time.monotonic() < deadline:
                line = receive()
        connection.sendall(f"{commands[-1]}\n".encode())
        while len(reply) < MAX_BYTES and time.monotonic() < deadline and (chunk := receive()):
            reply += chunk
    return bytes(reply)


def _own_address(procfs: Procfs, pids: Collection[int]) -> tuple[str, int]:
    """Jobs share the port, and a query could crash another. So only the job may listen on it."""
    given = next(filter(None, (environment_of(procfs, p).get("NCCL_RAS_ADDR") for p in pids)), "")
    number = given.rpartition(":")[2]
    port = int(number) if re.fullmatch("[0-9]{1,5}", number) else DEFAULT_PORT
    listeners = list(sockets.listeners(procfs, port))
    if not listeners:
        raise NotAsked(f"nothing listens on port {port}; it needs NCCL 2.24 or later")
    if not {listener.inode for listener in listeners} <= sockets.inodes_held(procfs, pids):
        raise NotAsked(
            f"another program listens on port {port}, so it was not asked; "
            "give each job its own NCCL_RAS_ADDR"
        )
    return listeners[0].host, port
