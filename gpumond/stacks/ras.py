"""Asks NCCL's RAS port which ranks lag or are missing. A query can crash some releases of NCCL."""

import json
import re
import socket
import time
from collections.abc import Collection, Iterator
from typing import Any

from gpumond.host import sockets
from gpumond.host.procfs import Procfs
from gpumond.host.programs import environment_of
from gpumond.model.text import ranges

DEFAULT_PORT = 28028
COLLECT_SECONDS = 2  # how long NCCL waits for a rank
# NCCL may wait 5 s more for a rank that waits for another.
ANSWER_SECONDS = COLLECT_SECONDS + 5 + 1.0
SILENCE_SECONDS = 1.0  # after which another connection may reach another rank
ATTEMPTS = 8
SECONDS = ATTEMPTS * SILENCE_SECONDS + ANSWER_SECONDS  # the most that asking takes
MAX_BYTES = 2**24  # an answer has about 600 bytes for each rank of each communicator
MAX_LINES = 50

Json = dict[str, Any]  # a task in a pod has no msgspec to give it types

_MISSING_COMMA = re.compile(rb'("nvml_dev": *-?[0-9]+)(?=\s*")')  # NCCL 2.28.7 to 2.28.9


class NotAsked(Exception):
    """Or asked with no answer, for the reason given."""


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
        status = json.loads(_MISSING_COMMA.sub(rb"\1,", reply))
        found = status.get("communicators", ())
        ranks = [r for one in found for key in ("ranks", "missing_ranks") for r in one.get(key, ())]
        is_ours = any(int(rank["pid"]) in pids for rank in ranks)
        said = tuple(f"Communicator {c['hash']}: {text}." for c in found for text in _problems(c))
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise NotAsked("its answer was damaged or cut short") from None
    if not found:
        raise NotAsked("it knows no communicator")
    if not is_ours:
        raise NotAsked("the answer names none of this job's processes, so it may be another job's")
    return said or ("Every rank answers, and has launched as many collectives as its peers.",)


def _problems(communicator: Json) -> Iterator[str]:
    if missing := communicator.get("missing_ranks"):
        yield f"no answer from {_named(missing)}"
    counts = [(rank, rank.get("collective_counts", {})) for rank in communicator.get("ranks", ())]
    for name in dict.fromkeys(name for _, its in counts for name in its):
        most = max(int(its.get(name, 0)) for _, its in counts)
        if late := [rank for rank, its in counts if int(its.get(name, 0)) < most]:
            yield f"{_named(late)} launched fewer than the others' {most} {name}"


def _named(ranks: list[Json]) -> str:
    """A communicator numbers its ranks itself, so the pid is what tells which one is meant."""
    first, *others = ranks
    if others:
        return f"its ranks {ranges(int(one['rank']) for one in ranks)}"
    return f"its rank {first['rank']} (pid {first['pid']} on {first.get('host', '')})"


def _from_text(text: str) -> tuple[str, ...]:
    """Before 2.28.7 there is only text. Its errors and warnings are passed on as they are."""
    _, communicators, rest = text.partition("Communicators")
    start = re.search(r"^Errors$", rest, re.MULTILINE)
    if not communicators or not start or "\nWarnings\n" not in rest:  # it always has both headings
        raise NotAsked("its answer was damaged or cut short")
    lines = (line.strip() for line in rest[start.start() :].splitlines())
    said = tuple(line for line in lines if line.strip("=") not in ("", "Errors", "Warnings"))
    return said or ("It reports no errors and no warnings.",)


def _query(host: str, port: int) -> bytes:
    """All ranks listen on the port, and the kernel may pick one that is stopped.

    Only the greeting is repeated, so NCCL collects its status once.
    """
    for _ in range(ATTEMPTS):
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as connection:
            try:
                _greet(connection, host, port)
            except TimeoutError:
                continue
            connection.sendall(b"VERBOSE STATUS\n")
            return _receive(connection, time.monotonic() + ANSWER_SECONDS)
    raise NotAsked(f"no rank answered on port {port} in {ATTEMPTS} attempts; they may be stopped")


def _greet(connection: socket.socket, host: str, port: int) -> None:
    deadline = time.monotonic() + SILENCE_SECONDS
    connection.settimeout(SILENCE_SECONDS)
    connection.connect((host, port))
    connection.sendall(b"CLIENT PROTOCOL 2\n")
    if not _receive(connection, deadline, b"\n").startswith(b"SERVER PROTOCOL"):
        raise NotAsked(f"what listens on port {port} does not answer as NCCL does")
    # An old release answers ERROR to the format, and goes on in text.
    for command in f"TIMEOUT {COLLECT_SECONDS}", "SET FORMAT json":
        connection.sendall(f"{command}\n".encode())
        _receive(connection, deadline, b"\n")


def _receive(connection: socket.socket, deadline: float, ending: bytes | None = None) -> bytes:
    """Up to `ending`, or else until the connection is closed."""
    data = bytearray()
    while not (ending and data.endswith(ending)):
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        if len(data) > MAX_BYTES:
            raise NotAsked("its answer was too long")
        connection.settimeout(left)
        if not (chunk := connection.recv(2**16)):
            break
        data += chunk
    return bytes(data)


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
