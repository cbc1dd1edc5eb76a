"""Reads a recording."""

import json
from collections.abc import Iterator
from math import inf, nan
from typing import get_args

from msgspec import UNSET, convert
from msgspec.structs import astuple

from gpumond.history.lines import Line
from gpumond.history.options import MAX_GPUS, Remarks
from gpumond.history.recording import VERSION, is_recording
from gpumond.history.recording.ranks import RankReader
from gpumond.history.recording.schema import FrameChange, GpuChange, Header, known
from gpumond.model.errors import UserError
from gpumond.model.gpu import Card, Fault, Gpu, Link, MigInstance, Process, Xid
from gpumond.model.readings import highest
from gpumond.model.snapshot import Frame, Origin

_DAMAGE = ValueError, TypeError, LookupError, RecursionError


def read_recording(lines: Iterator[Line], remarks: Remarks) -> tuple[Origin, Iterator[Frame]]:
    _, first = next(lines)
    try:
        header = json.loads(first)
        if (version := header["version"]) != VERSION:
            raise UserError(
                f"this gpumond reads recordings of version {VERSION}, not {version!r:.20}; "
                "upgrade it"
            )
        h = convert(header, Header)
        thresholds = {name: _number(value) for name, value in h.thresholds.items()}
        return Origin(h.node, h.command, h.simulated, h.dated, thresholds), _frames(lines, remarks)
    except _DAMAGE:
        raise UserError("line 1 is damaged") from None


def _number(value: object) -> float:
    """A threshold of another type is then out of range, and costs only itself."""
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**64:
        return value
    return nan


def _frames(lines: Iterator[Line], remarks: Remarks) -> Iterator[Frame]:
    frame, ranks = Frame(0, ()), RankReader()
    for number, text in lines:
        if text.isspace():
            continue
        try:
            change = convert(json.loads(text), FrameChange, str_keys=True)
            frame = next_frame(change, frame, ranks)
        except _DAMAGE:
            if is_recording(text):
                raise UserError(
                    f"line {number}: another recording begins; give gpumond report each file apart"
                ) from None
            if text.endswith("\n"):  # each line builds on the last, so none can be skipped
                raise UserError(f"line {number} is damaged: {text.strip()[:60]!r}") from None
            remarks.note(f"line {number}, the last, is cut off and left out")
        else:
            if change.outage is not UNSET:
                remarks.outage = change.outage
            yield frame


def next_frame(change: FrameChange, last: Frame, ranks: RankReader) -> Frame:
    if change.time < last.time or len(change.gpus) > MAX_GPUS:
        raise ValueError(change.time)
    gpus = [
        _gpu(gpu, last.gpus[n] if gpu.card is UNSET else Gpu(Card(*astuple(gpu.card))))
        for n, gpu in enumerate(change.gpus)
    ]
    allocation = last.allocation if change.allocation is UNSET else change.allocation.to_model()
    phase = last.phase if change.phase is UNSET else change.phase
    return Frame(
        change.time,
        tuple(gpus),
        allocation,
        phase,
        ranks=ranks.read(change.ranks) if change.ranks else (),
        gpu_phases=last.gpu_phases if change.gpu_phases is UNSET else change.gpu_phases,
    )


def _gpu(new: GpuChange, last: Gpu) -> Gpu:
    values = last.values
    if new.values:
        values = dict(values)
        for name, value in new.values.items():
            if value is not None and 0 <= value <= highest(name) < inf:
                values[name] = value
            else:  # removed, impossible, or in a unit that only a later gpumond knows
                values.pop(name, None)
    processes = None if new.processes is None else last.processes
    if isinstance(new.processes, tuple):
        processes = tuple(Process(*astuple(process)) for process in new.processes)
    return Gpu(
        last.card,
        values,
        last.read_at if new.read_at is UNSET else new.read_at,
        last.rejected if new.rejected is UNSET else new.rejected,
        processes,
        last.links if new.links is UNSET else tuple(Link(*astuple(link)) for link in new.links),
        last.instances
        if new.instances is UNSET
        else tuple(MigInstance(*astuple(instance)) for instance in new.instances),
        last.xids if new.xids is UNSET else tuple(Xid(xid.code, xid.time) for xid in new.xids),
        # A fault of an unknown kind is still a fault.
        last.fault if new.fault is UNSET else known(new.fault, get_args(Fault), "failing"),
        last.fault_since if new.fault_since is UNSET else new.fault_since,
        last.link_totals if new.link_totals is UNSET else new.link_totals,
    )
