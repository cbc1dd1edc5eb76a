"""Writes a recording: gzipped JSON lines, each with what has changed since the line before."""

import json
import zlib
from collections.abc import Callable
from itertools import chain, repeat, starmap

from msgspec import UNSET, UnsetType, to_builtins

from gpumond import __version__
from gpumond.history.recording import FORMAT, VERSION, schema
from gpumond.history.recording.ranks import RankReader, RankWriter
from gpumond.history.recording.reader import next_frame
from gpumond.model.gpu import Gpu
from gpumond.model.snapshot import Frame, Origin

_GZIP = 31  # zlib's wbits for a gzip container


class Recorder:
    """The file is readable up to the last flush, even if the process is killed."""

    def __init__(self, write: Callable[[bytes], object], origin: Origin) -> None:
        self._write = write
        self._compressor = zlib.compressobj(wbits=_GZIP)
        self._chunks: list[bytes] = []
        self._last = Frame(0, ())
        self._outage: str | None = None
        self._ranks = RankWriter()
        self._stored, self._stored_ranks = Frame(0, ()), RankReader()
        self._add_line(schema.Header(FORMAT, VERSION, __version__, *origin))
        self.flush()

    def add(self, frame: Frame, outage: str | None = None) -> Frame:
        """Returns the frame as a reader will get it: rounded, and without what is not stored."""
        last, self._last = self._last, frame
        gpus = list(map(_gpu_change, frame.gpus, chain(last.gpus, repeat(None))))
        change = schema.FrameChange(frame.time, gpus)
        if frame.allocation != last.allocation:
            change.allocation = schema.Allocation.of(frame.allocation)
        if frame.phase != last.phase:
            change.phase = frame.phase
        if frame.gpu_phases != last.gpu_phases:
            change.gpu_phases = dict(frame.gpu_phases)
        if frame.ranks:
            change.ranks = self._ranks.write(frame.ranks)
        if outage != self._outage:
            change.outage = self._outage = outage
        self._add_line(change)
        self._stored = next_frame(change, self._stored, self._stored_ranks)
        return self._stored

    def flush(self, mode: int = zlib.Z_SYNC_FLUSH) -> None:
        chunks, self._chunks = [*self._chunks, self._compressor.flush(mode)], []
        self._write(b"".join(chunks))

    def close(self) -> None:
        self.flush(zlib.Z_FINISH)

    def _add_line(self, record: object) -> None:
        # msgspec's own JSON rejects the lone surrogates of a command line that is not UTF-8.
        text = json.dumps(to_builtins(record), separators=(",", ":")) + "\n"
        self._chunks.append(self._compressor.compress(text.encode()))


def _gpu_change(gpu: Gpu, last: Gpu | None) -> schema.GpuChange:
    card: schema.Card | UnsetType = UNSET
    if last is None or last.card != gpu.card:
        card, last = schema.Card(*gpu.card), Gpu(gpu.card)
    changed = {name: value for name, value in gpu.values.items() if last.values.get(name) != value}
    removed = {name: None for name in last.values if name not in gpu.values}
    processes = None if gpu.processes is None else tuple(starmap(schema.Process, gpu.processes))
    instances = tuple(starmap(schema.MigInstance, gpu.instances))
    return schema.GpuChange(
        card,
        {**changed, **removed},
        UNSET if gpu.read_at == last.read_at else gpu.read_at,
        UNSET if gpu.rejected == last.rejected else gpu.rejected,
        UNSET if gpu.processes == last.processes else processes,
        UNSET if gpu.links == last.links else tuple(starmap(schema.Link, gpu.links)),
        UNSET if gpu.instances == last.instances else instances,
        UNSET if gpu.xids == last.xids else tuple(starmap(schema.Xid, gpu.xids)),
        UNSET if gpu.fault == last.fault else gpu.fault,
        UNSET if gpu.fault_since == last.fault_since else gpu.fault_since,
        UNSET if gpu.link_totals == last.link_totals else gpu.link_totals,
    )
