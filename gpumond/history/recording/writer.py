"""Writes a recording: gzipped JSON lines, each with what has changed since the line before."""

import json
import zlib
from collections.abc import Callable
from typing import Any

from gpumond import __version__
from gpumond.history.recording.schema import encode
from gpumond.model.gpu import Gpu
from gpumond.model.snapshot import Frame, Origin

FORMAT, VERSION = "gpumond-recording", 1
SUFFIX = ".jsonl.gz"

_GZIP = 31


class Recorder:
    """All that `write` was given up to the last flush can be read, whatever happens next."""

    def __init__(self, write: Callable[[bytes], object], origin: Origin) -> None:
        self._write = write
        self._packer = zlib.compressobj(wbits=_GZIP)
        self._packed: list[bytes] = []
        self._last = Frame(0, ())
        self._line({"format": FORMAT, "version": VERSION, "gpumond": __version__, **encode(origin)})
        self.flush()

    def add(self, frame: Frame) -> None:
        last, self._last = self._last, frame
        known = dict(enumerate(last.gpus))
        line = {
            "time": frame.time,
            "gpus": [_changes(gpu, known.get(place)) for place, gpu in enumerate(frame.gpus)],
        }
        self._line(line | _differing(frame, last, ("allocation", "phase")))

    def flush(self, mode: int = zlib.Z_SYNC_FLUSH) -> None:
        packed, self._packed = [*self._packed, self._packer.flush(mode)], []
        self._write(b"".join(packed))

    def close(self) -> None:
        self.flush(zlib.Z_FINISH)

    def _line(self, line: dict[str, Any]) -> None:
        text = json.dumps(line, separators=(",", ":")) + "\n"
        self._packed.append(self._packer.compress(text.encode()))


def _changes(gpu: Gpu, last: Gpu | None) -> dict[str, Any]:
    if last is None or last.card != gpu.card:
        return encode(gpu)  # type: ignore[no-any-return]
    values: dict[str, float | None] = {
        name: value for name, value in gpu.values.items() if last.values.get(name) != value
    }
    values |= {name: None for name in last.values if name not in gpu.values}
    return ({"values": values} if values else {}) | _differing(gpu, last, Gpu._fields[2:])


def _differing(new: object, old: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {n: encode(getattr(new, n)) for n in names if getattr(new, n) != getattr(old, n)}
