"""Sorts a log's rows by node, going by whatever tells the nodes apart."""

import os
import pickle
import re
import tempfile
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby, repeat
from typing import Generic, TypeVar

from gpumond.history.logs.cells import clean, is_absent
from gpumond.history.logs.columns import place_of, recognize
from gpumond.history.logs.table import Message, Table
from gpumond.history.options import Remarks
from gpumond.model.errors import UserError

T = TypeVar("T")
Tables = Callable[[], Iterator[Table]]

MAX_NODES = 1000
NODE_TITLE = re.compile(
    r"(?i)^(?!.*(?:num|gpu|mig|compute[\W_]instance|per[\W_]))(?:.*[\W_])?"
    r"(?:host|node|machine|server|instance)(?:[\W_]?(?:name|id|rank))?$"
)
_NOT_A_NODE = re.compile(r"(?i)pid|proc|user|command|cmd|mig|gpu_i")
_FRACTION = re.compile(r"[.,]\d+\s*$")
_MIN_POLLS = 3
_UNNAMED = "unnamed"


def host_of(address: str) -> str:
    """Without the port that Prometheus's `instance` has."""
    match = re.fullmatch(r"\[(.+)\](?::\d+)?|([^:]+):\d+", address)
    return match[1] or match[2] if match else address


class Spool(Generic[T]):
    """Keeps each node's parts in a file that has no name, and holds only what `add` wrote."""

    def __init__(self) -> None:
        self.places: dict[str, list[tuple[int, int]]] = {}  # each node's offsets and sizes
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (open while any node is read)
        weakref.finalize(self, self._file.close)

    def add(self, node: str, part: T) -> None:
        if node not in self.places and len(self.places) == MAX_NODES:
            raise UserError(f"there are more nodes than the limit of {MAX_NODES}")
        packed = zlib.compress(pickle.dumps(part), 1)
        self.places.setdefault(node, []).append((self._file.tell(), len(packed)))
        try:
            self._file.write(packed)
            self._file.flush()
        except OSError as error:
            problem = f"cannot write a temporary file: {error.strerror}; set TMPDIR"
            raise UserError(problem) from None

    def read(self, node: str) -> Iterator[T]:
        for offset, size in self.places[node]:
            yield pickle.loads(zlib.decompress(os.pread(self._file.fileno(), size, offset)))


class UuidNodes:
    """Where only UUIDs differ, the nth UUID of each index is taken to be of the nth node."""

    def __init__(self, remarks: Remarks) -> None:
        self._remarks = remarks
        self._names: list[str] = []
        self._places: dict[str, dict[str, int]] = {}

    def node(self, index: str, uuid: str) -> str:
        places = self._places.setdefault(index, {})
        if uuid not in places:
            places[uuid] = len(places)
            if len(places) > len(self._names):
                self._names.append(clean(uuid))
            self._remarks.note(
                "only UUIDs tell the nodes apart, so which GPUs share a node is a guess from their "
                "order; each node is named after its first GPU"
            )
        return self._names[places[uuid]]


def by_node(tables: Iterator[Table], remarks: Remarks) -> dict[str, Tables]:
    """A log that names no node is under the empty name, and can be read only once."""
    if (first := next(tables, None)) is None:
        return {"": lambda: iter(())}
    tables, names = chain([first], tables), _Names(remarks)
    if not any(names.of(first)):
        return {"": lambda: tables}
    spool = Spool[Table]()
    for table in tables:
        nodes = names.of(table)
        rows: dict[str, list[int]] = {}
        for row, node in enumerate(nodes):
            rows.setdefault(node, []).append(row)
        messages = _messages_by_node(table, nodes, remarks) if len(rows) > 1 else {}
        for node, own in rows.items():
            part = table.select(own, messages.get(node, ())) if len(rows) > 1 else table
            spool.add(node, part)
    found: dict[str, Tables] = {node: partial(_joined, spool, node) for node in spool.places}
    only_a_label = len(found) == 1 and not names.hosts
    return {"": found.popitem()[1]} if only_a_label else found


class _Names:
    def __init__(self, remarks: Remarks) -> None:
        self.hosts: dict[str, str] = {}  # with the label under which each came first
        self._uuids = UuidNodes(remarks)
        self._places: dict[tuple[str, ...], tuple[int | None, int | None, int | None]] = {}
        self._ports: dict[str, str] = {}

    def of(self, table: Table) -> list[str]:
        if table.titles not in self._places:
            self._places[table.titles] = _find_columns(table)
        node, index, uuid = self._places[table.titles]
        cells: Sequence[str] = [""] * len(table.lines) if node is None else table.columns[node]
        if node is None and index is not None and uuid is not None:
            cells = [*map(self._uuids.node, table.columns[index], table.columns[uuid])]
        keys = list(zip(cells, table.labels or repeat(""), strict=False))
        names = {key: self._name(*key) for key in dict.fromkeys(keys)}
        # A row that lacks the name is of the only node, if there is just one.
        default = _UNNAMED if len(self.hosts) > 1 else next(iter(self.hosts), "")
        return [names[key] or default for key in keys]

    def _name(self, cell: str, label: str) -> str:
        if not (address := "" if is_absent(cell) else clean(cell)[:100]):
            return label
        host = host_of(address)
        host = host if self._ports.setdefault(host, address) == address else address
        return host if self.hosts.setdefault(host, label) == label else f"{host}/{label}"


def _find_columns(table: Table) -> tuple[int | None, int | None, int | None]:
    """The place of the node's name, or else those of the index and the UUID that differs."""
    titles, place = table.titles, partial(place_of, table.titles)
    unknown = [p for p, t in enumerate(titles) if not recognize(t) and not _NOT_A_NODE.search(t)]
    named = [p for p in unknown if NODE_TITLE.search(titles[p])]
    if (node := place("node")) is not None or named:
        return named[0] if node is None else node, None, None
    index, uuid, time = place("index"), place("uuid", "serial"), place("time")
    gpu = place("index", "uuid", "bus")
    wide = any(column and column.gpu is not None for column in map(recognize, titles))
    if time is not None and unknown and (gpu is not None or wide):
        seconds = (_FRACTION.sub("", text) for text in table.columns[time])
        polls = list(zip(seconds, repeat("") if gpu is None else table.columns[gpu], strict=False))
        for candidate in unknown:
            if _tells_apart(polls, table.columns[candidate]):
                return candidate, None, None
    if index is not None and uuid is not None:
        pairs = zip(table.columns[index], table.columns[uuid], strict=True)
        own = [name for gpu, name in pairs if gpu == table.columns[index][0]]
        turns = [name for name, _ in groupby(name for name in own if not is_absent(name))]
        if len(turns) > len({*turns}) + 1:  # a GPU that was replaced does not come back
            return None, index, uuid
    return None, None, None


def _tells_apart(polls: Sequence[tuple[str, str]], cells: Sequence[str]) -> bool:
    """Whether a GPU has several rows in a second, and always one for each of the same few cells."""
    most = max(Counter(polls).values())
    if most < 2 or len({second for second, _ in polls}) < _MIN_POLLS:
        return False
    return len({*cells}) <= 1.5 * most and len({*zip(polls, cells, strict=True)}) == len(polls)


def _messages_by_node(
    table: Table, nodes: Sequence[str], remarks: Remarks
) -> dict[str, list[Message]]:
    """A message is of the node that it names, or of the one whose rows are around it."""
    found: dict[str, list[Message]] = {}
    for message in table.messages:
        words = {word for word in re.findall(r"[\w.-]+", message.text) if not word.isdigit()}
        row = sum(line < message.line for line in table.lines)
        around = {*nodes[row - 1 : row + 1]} if 0 < row < len(nodes) else set()
        if len(owners := words.intersection(nodes) or around) == 1:
            found.setdefault(owners.pop(), []).append(message)
        else:
            remarks.doubt(unplaced(message), topic="node")
    return found


def unplaced(message: Message) -> str:
    return f"A message names no node ({message.text!r}): look in each node's kernel log."


def _joined(spool: Spool[Table], node: str) -> Iterator[Table]:
    """Among many nodes each has few rows in a table, and units are told from the first table."""
    tables = spool.read(node)
    whole = next(tables)
    for table in tables:
        if whole.titles == table.titles and len(whole.lines) < 1000:
            whole = whole.join(table)
        else:
            yield whole
            whole = table
    yield whole
