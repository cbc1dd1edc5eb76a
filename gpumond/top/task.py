"""The task on each node. It sends an update at each reading, for as long as `top` is there."""

import os
import queue
import select
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress

from gpumond.daemon.client import WATCH_SECONDS, Unreachable, node_statuses, only_gpus
from gpumond.export.status_schema import StatusJson
from gpumond.host.procfs import Procfs
from gpumond.jobs.scheduler import scheduler_for
from gpumond.model.errors import UserError
from gpumond.model.job import parse_launcher_id
from gpumond.model.rank import NodeSamples
from gpumond.model.snapshot import Json
from gpumond.stacks import wire
from gpumond.stacks.node import sample_node
from gpumond.top.demo import Demo
from gpumond.top.ranks import RankWatch
from gpumond.top.update import LOOK, MARK, PATIENCE_SECONDS, Update

_printing = threading.Lock()


def main(job_id: str, node: str, state_dir: str, demo: str) -> None:
    """With no `job_id` it shows the whole node, and with no `node` it asks the scheduler."""
    node, wanted = node or scheduler_for(job_id).node(), queue.SimpleQueue[str]()
    source = Demo(demo, node) if demo else _Node(job_id, node, state_dir or None)

    def answer() -> None:
        while True:
            _send(wire.lines(source.look(wanted.get())))

    threading.Thread(target=_listen, args=(wanted,), daemon=True).start()
    threading.Thread(target=answer, daemon=True).start()
    try:
        for update in source.updates():
            _send(wire.encoded(MARK, node, update))
    except UserError as error:
        _send(wire.encoded(MARK, node, Update(None, problem=str(error))))


def _listen(wanted: "queue.SimpleQueue[str]") -> None:
    """Ends the process once `top` is gone or silent, even if the other threads are stuck."""
    rest = b""
    with suppress(OSError):
        while select.select([0], [], [], PATIENCE_SECONDS)[0] and (chunk := os.read(0, 2**12)):
            *lines, rest = (rest + chunk).split(b"\n")
            for word, _, job_id in (line.decode().partition(" ") for line in lines):
                if word == LOOK and wanted.empty():
                    wanted.put(job_id)
    os._exit(0)


def _send(lines: Iterable[str]) -> None:
    with _printing:
        print(*lines, sep="\n", flush=True)


class _Node:
    def __init__(self, job_id: str, node: str, state_dir: str | None) -> None:
        self._job_id, self._node, self._state_dir = job_id, node, state_dir
        self._ranks = RankWatch(Procfs(), job_id)

    def updates(self) -> Iterator[Update]:
        while True:
            try:
                yield from self._follow()
            except Unreachable as error:
                yield Update(None, problem=str(error))
                time.sleep(WATCH_SECONDS)

    def look(self, job_id: str) -> NodeSamples:
        return sample_node(Procfs(), self._ranks.readable(job_id), False, self._node)

    def _follow(self) -> Iterator[Update]:
        notes: list[str] = []
        with closing(node_statuses(self._state_dir, notes.append, watching=True)) as statuses:
            start = time.monotonic()
            for status in map(self._trimmed, statuses):
                yield Update(status, self._ranks.read(status), notes=tuple(notes))
                time.sleep(WATCH_SECONDS - (time.monotonic() - start) % WATCH_SECONDS)

    def _trimmed(self, status: StatusJson) -> Json:
        gpus = [gpu | {"links": []} for gpu in status["gpus"]]
        if parse_launcher_id(self._job_id):  # in a container, no GPU is known to be its own
            gpus = [gpu for gpu in gpus if self._job_id in gpu["job_ids"]] or gpus
        return dict(only_gpus(status, gpus) if gpus else status)
