"""Sorts the parts of a file by their node, on disk, so that each node can be read by itself."""

import os
import pickle
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from typing import Generic, TypeVar

from gpumond.model.errors import UserError

T = TypeVar("T")
MAX_NODES = 1000


class Spool(Generic[T]):
    """Its file has no name, and holds only what `add` wrote."""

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
