"""A node's samples as lines of text, which srun carries back among whatever else is printed."""

import base64
import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from gpumond.model.job import NODE_FAILED
from gpumond.model.rank import NodeSamples, Stack, TaskSample

VERSION = 3  # of NodeSamples and all that it holds
MARK = "gpumond-why"
END = "."
PART = 700  # srun keeps a line whole only up to 1,024 bytes
MAX_BYTES = 2**24  # of one node, unpacked; 8 ranks with 8 workers each send under 1 MiB

T = TypeVar("T")


class _Packed(NamedTuple):
    look: NodeSamples  # without its stacks
    stacks: tuple[Stack, ...]  # each one once
    uses: tuple[int | None, ...]  # for each task and then its threads, the place in `stacks`


def lines(look: NodeSamples) -> Iterator[str]:
    places: dict[Stack, int] = {}
    uses: list[int | None] = []

    def strip(stack: Stack | None) -> None:
        uses.append(places.setdefault(stack, len(places)) if stack else None)

    bare = _with_stacks(look, strip)
    return encoded(MARK, look.node, _Packed(bare, tuple(places), tuple(uses)))


def encoded(mark: str, node: str, message: object) -> Iterator[str]:
    text = base64.b64encode(zlib.compress(json.dumps(message).encode())).decode()
    for part in (*(text[at : at + PART] for at in range(0, len(text), PART)), END):
        yield f"{mark} {VERSION} {node} {part}"


class Decoder(Generic[T]):
    """Takes the lines of many nodes, in any mix."""

    def __init__(self, mark: str, decode: Callable[[bytes], T]) -> None:
        self._mark, self._decode = mark, decode
        self._parts: defaultdict[str, list[str]] = defaultdict(list)
        self.received: dict[str, T] = {}  # by node, its latest message
        self.unread: dict[str, str] = {}  # by node, why its answer is of no use

    def take(self, line: str) -> bool:
        """False if the line is someone else's."""
        if line.startswith(f"{NODE_FAILED} ") and line.count(" ") > 1:
            _, node, self.unread[node] = line.split(" ", 2)
            return True
        words = line[max(0, line.find(self._mark)) :].split()
        if len(words) != 4 or words[0] != self._mark:
            return False
        _, version, node, part = words
        if version != str(VERSION):
            self.unread[node] = "it runs another release of gpumond"
        elif part != END:
            self._parts[node].append(part)
        else:
            try:
                packed = base64.b64decode("".join(self._parts.pop(node, ())))
                data = zlib.decompressobj().decompress(packed, MAX_BYTES)
                self.received[node] = self._decode(data)
            except (ValueError, IndexError, zlib.error):
                self.unread[node] = "its answer was damaged or too large"
        return True


class Receiver(Decoder[NodeSamples]):
    def __init__(self) -> None:
        super().__init__(MARK, _unpack)

    def has_heard(self, nodes: Iterable[str]) -> bool:
        return all(node in self.received or node in self.unread for node in nodes)

    def outcome(
        self, nodes: Collection[str], silence: str
    ) -> tuple[list[NodeSamples], dict[str, str]]:
        """What these nodes saw and, for each that sent nothing of use, the reason."""
        missing = {n: self.unread.get(n, silence) for n in nodes if n not in self.received}
        return [self.received[node] for node in nodes if node not in missing], missing


def _unpack(data: bytes) -> NodeSamples:
    import msgspec  # which a task in a pod lacks

    look, stacks, uses = msgspec.json.decode(data, type=_Packed)
    left = list(reversed(uses))
    return _with_stacks(look, lambda _: None if (use := left.pop()) is None else stacks[use])


def _with_stacks(look: NodeSamples, swap: Callable[[Stack | None], Stack | None]) -> NodeSamples:
    def change(task: TaskSample) -> TaskSample:
        stack = swap(task.stack)
        threads = tuple(one._replace(stack=swap(one.stack) or ()) for one in task.threads)
        return task._replace(stack=stack, threads=threads)

    return look.changed(lambda sample: sample.with_tasks(change))
