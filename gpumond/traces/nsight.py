"""Reads the SQLite export of Nsight Systems. It has a table only for what was recorded."""

import re
import shlex
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from gpumond.model.files import open_bytes
from gpumond.traces.chrome import check_size
from gpumond.traces.events import MAX_LENGTH, SQLITE_MAGIC, Events, Launch
from gpumond.traces.tensor_cores import of_card

CUPTI = "CUPTI_ACTIVITY_KIND_"
# CUPTI's kinds of copy and of memory, in the words of PyTorch's traces, so that rows add up.
COPIES = dict(
    enumerate(["HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP"], 1)
)
COPIES |= {11: "HtoD", 12: "DtoH", 13: "DtoD"}  # from 11, unified memory
MEMORY = dict(enumerate(["Pageable", "Pinned", "Device", "Array", "Managed", "Device", "Managed"]))
_VERSION = re.compile(r"_v\d{4,}$")  # cudaMalloc_v3020


def read_nsight(events: Events) -> None:
    try:
        with (
            _unpacked(events.path) as path,
            closing(sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable=1", uri=True)) as database,
        ):
            database.text_factory = lambda data: data.decode(errors="replace")
            _Export(database, events).read()
    except sqlite3.Error as error:
        raise ValueError(f"cannot be read: {error}; export it again with `nsys export`") from None
    except OSError as error:
        raise ValueError(f"cannot be unpacked: {error.strerror}") from None


@contextmanager
def _unpacked(path: str) -> Iterator[Path]:
    if not Path(path).is_file():
        raise ValueError("an SQLite export must be a file, not a pipe")
    with Path(path).open("rb") as file:
        plain = file.read(len(SQLITE_MAGIC)) == SQLITE_MAGIC.encode()
    if plain:
        yield Path(path).resolve()
        return
    with NamedTemporaryFile(prefix="gpumond-") as copy, open_bytes(path) as chunks:
        for chunk in chunks:
            copy.write(chunk)
            check_size(copy.tell())
        copy.flush()
        yield Path(copy.name)


def _process(global_id: object) -> str:
    """A global id holds the machine and the process id above 24 bits of thread id."""
    return f"{global_id >> 24:013}" if isinstance(global_id, int) else ""


class _Export:
    def __init__(self, database: sqlite3.Connection, events: Events) -> None:
        self._database, self._events = database, events
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        self._tables = {name for (name,) in tables}

    def read(self) -> None:
        events = self._events
        if "StringTable" in self._tables:
            name = shlex.quote(events.path)
            command = f"nvprof -i {name} --log-file nvprof.txt"
            raise ValueError(f"this is nvprof's own format; convert it with `{command}`")
        if "StringIds" not in self._tables:
            raise ValueError("this SQLite file is not an export of Nsight Systems")
        names = {key: str(value) for key, value in self._select("StringIds", "id value")}
        for (epoch,) in self._select("TARGET_INFO_SESSION_START_TIME", "utcEpochNs"):
            events.epoch = epoch if isinstance(epoch, int) else 0
        for number, model, major in self._select("TARGET_INFO_GPU", "id name computeMajor"):
            # CUDA's numbers may differ from these, so every card of the node counts.
            events.cards[f"card {number}"] = of_card(model, major)
        self._launches(names)
        has_gpu = any(process.devices for process in events.processes.values())
        for start, length, thread, key in self._timed(f"{CUPTI}RUNTIME", "globalTid nameId"):
            name = _VERSION.sub("", names.get(key, "(no name)"))
            events.add_call(_process(thread), name, start, length)
        ranges = self._select("NVTX_EVENTS", "start end globalTid text textId")
        for start, end, thread, text, key in ranges:  # a mark has no end, and is no flaw
            if _is_sound(start, end):
                name = str(text or names.get(key))
                process, when = _process(thread), (start / 1e3, (end - start) / 1e3)
                if not events.add_range(process, name, *when) and not has_gpu:
                    events.add_operator(process, str(thread), name.split(", ")[0], *when)

    def _launches(self, names: dict[int, str]) -> None:
        add = self._events.add_launch
        columns = "demangledName shortName gridX gridY gridZ blockX blockY blockZ"
        for launch, (long, short, *shape) in self._on_gpu("KERNEL", columns):
            if all(isinstance(each, int) for each in shape):
                launch = launch._replace(grid=tuple(shape[:3]), block=tuple(shape[3:]))
            add("kernels", launch._replace(name=names.get(long) or names.get(short, "(no name)")))
        for launch, (kind, *ends) in self._on_gpu("MEMCPY", "copyKind srcKind dstKind"):
            source, target = (MEMORY.get(each, "Unknown") for each in ends)
            name = f"Memcpy {COPIES.get(kind, 'Unknown')} ({source} -> {target})"
            add("copies", launch._replace(name=name))
        for launch, (kind,) in self._on_gpu("MEMSET", "memKind"):
            add("copies", launch._replace(name=f"Memset ({MEMORY.get(kind, 'Unknown')})"))
        graphs = 0
        for launch, _ in self._on_gpu("GRAPH_TRACE", ""):
            device = self._events.processes[launch.process].devices[launch.device]
            device["compute"].add(launch.start, launch.length)
            graphs += 1
        if graphs:
            self._events.notes.append(
                "CUDA graphs count as compute, but their kernels are in no table; "
                "record them with `nsys profile --cuda-graph-trace=node`"
            )

    def _on_gpu(self, kind: str, columns: str) -> Iterator[tuple[Launch, list[Any]]]:
        rows = self._timed(CUPTI + kind, f"globalPid deviceId streamId bytes {columns}")
        for start, length, process, device, stream, size, *rest in rows:
            stream, size = (each if isinstance(each, int) else None for each in (stream, size))
            launch = Launch(start, length, "", _process(process), str(device), stream, bytes=size)
            yield launch, rest

    def _timed(self, table: str, columns: str) -> Iterator[tuple[Any, ...]]:
        for start, end, *rest in self._select(table, f"start end {columns}"):
            if _is_sound(start, end):
                yield start / 1e3, (end - start) / 1e3, *rest
            else:
                self._events.skipped += 1

    def _select(self, table: str, columns: str) -> Iterator[tuple[Any, ...]]:
        """A column that this version of Nsight lacks reads as None."""
        if table in self._tables:
            present = {row[1] for row in self._database.execute(f"PRAGMA table_info({table})")}
            chosen = (f'"{name}"' if name in present else "NULL" for name in columns.split())
            yield from self._database.execute(f"SELECT {', '.join(chosen)} FROM {table}")


def _is_sound(start: object, end: object) -> bool:
    if not isinstance(start, int) or not isinstance(end, int):
        return False
    return 0 <= end - start <= MAX_LENGTH * 1e3 and (start, end) != (0, 0)
