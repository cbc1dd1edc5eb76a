"""A node's samples as lines of text, which srun carries back among whatever else is printed."""

import base64
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from gpumond.model.node_samples import NodeSamples
from gpumond.model.rank import Stack, TaskSample

VERSION = 1  # of NodeSamples and all that it holds
MARK = "gpumond-why"
END = "."
PART = 700  # srun keeps a line whole only up to 1,024 bytes
MAX_BYTES = 2**24  # of one node, unpacked; 8 ranks with 8 workers each send under 1 MiB


class _Packed(NamedTuple):
    look: NodeSamples  # without its stacks
    stacks: tuple[Stack, ...]  # each one once
    uses: tuple[int | None, ...]  # for each task in order, its place in `stacks`


def lines(look: NodeSamples) -> Iterator[str]:
    places: dict[Stack, int] = {}
    uses: list[int | None] = []

    def strip(task: TaskSample) -> TaskSample:
        uses.append(places.setdefault(task.stack, len(places)) if task.stack else None)
        return task._replace(stack=None)

    bare = look.with_tasks(strip)
    packed = msgspec.json.encode(_Packed(bare, tuple(places), tuple(uses)))
    text = base64.b64encode(zlib.compress(packed)).decode()
    for part in (*(text[at : at + PART] for at in range(0, len(text), PART)), END):
        yield f"{MARK} {VERSION} {look.node} {part}"


class Receiver:
    """Takes the lines of many nodes, in any mix."""

    def __init__(self) -> None:
        self._parts: defaultdict[str, list[str]] = defaultdict(list)
        self.looks: dict[str, NodeSamples] = {}
        self.unread: dict[str, str] = {}  # by node, why its answer is of no use

    def take(self, line: str) -> bool:
        """False if the line is someone else's."""
        words = line[max(0, line.find(MARK)) :].split()
        if len(words) != 4 or words[0] != MARK:
            return False
        _, version, node, part = words
        if version != str(VERSION):
            self.unread[node] = "it runs another release of gpumond"
        elif part != END:
            self._parts[node].append(part)
        else:
            try:
                self.looks[node] = _unpack("".join(self._parts.pop(node, ())))
            except (ValueError, IndexError, zlib.error, msgspec.DecodeError):
                self.unread[node] = "its answer was damaged or too large"
        return True


def _unpack(text: str) -> NodeSamples:
    data = zlib.decompressobj().decompress(base64.b64decode(text), MAX_BYTES)
    look, stacks, uses = msgspec.json.decode(data, type=_Packed)
    left = list(reversed(uses))
    return look.with_tasks(
        lambda task: task if (use := left.pop()) is None else task._replace(stack=stacks[use])
    )
