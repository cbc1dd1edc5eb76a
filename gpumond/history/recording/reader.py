"""Reads a recording."""

import json
from collections.abc import Iterator
from typing import Any

from gpumond.history.lines import Line
from gpumond.history.options import MAX_GPUS, Remarks
from gpumond.history.recording.schema import decoder, field_decoders
from gpumond.history.recording.writer import FORMAT, VERSION
from gpumond.model.errors import UserError
from gpumond.model.gpu import Gpu
from gpumond.model.readings import MEAN_POWER, NVLINK_RATES, READINGS
from gpumond.model.snapshot import Frame, Origin

_LATEST = 1e10  # in the year 2286
_HIGHS = {name: reading.high for name, reading in READINGS.items()}
_HIGHS |= dict.fromkeys((*NVLINK_RATES, MEAN_POWER), 2.0**64)
_DAMAGE = ValueError, TypeError, LookupError, AttributeError, RecursionError
_OF_FRAME, _OF_GPU = field_decoders(Frame), field_decoders(Gpu)


def is_recording(first: str) -> bool:
    return first.lstrip().startswith("{") and f'"{FORMAT}"' in first


def read_recording(lines: Iterator[Line], remarks: Remarks) -> tuple[Origin, Iterator[Frame]]:
    _, first = next(lines)
    try:
        header = json.loads(first)
        if (version := header["version"]) != VERSION:
            raise UserError(
                f"this gpumond reads recordings of version {VERSION}, not {str(version)[:20]}; "
                "upgrade it"
            )
        return decoder(Origin)(header), _frames(lines, remarks)
    except _DAMAGE:
        raise UserError("line 1 is damaged") from None


def _frames(lines: Iterator[Line], remarks: Remarks) -> Iterator[Frame]:
    frame = Frame(0, ())
    for number, text in lines:
        if text.isspace():
            continue
        try:
            frame = _frame(json.loads(text), frame)
        except _DAMAGE:
            if is_recording(text):
                raise UserError(
                    f"line {number}: another recording begins; give gpumond report each file apart"
                ) from None
            if text.endswith("\n"):  # each line builds on the last, so none can be skipped
                raise UserError(f"line {number} is damaged: {text.strip()[:60]!r}") from None
            remarks.note(f"line {number}, the last, is cut off and left out")
        else:
            yield frame


def _frame(line: dict[str, Any], last: Frame) -> Frame:
    time, changes = line["time"], line["gpus"]
    if not last.time <= time < _LATEST or len(changes) > MAX_GPUS:
        raise ValueError(time)
    gpus = [
        _gpu(change, Gpu(_OF_GPU["card"](change["card"])) if "card" in change else last.gpus[place])
        for place, change in enumerate(changes)
    ]
    return Frame(
        time,
        tuple(gpus),
        _OF_FRAME["allocation"](line["allocation"]) if "allocation" in line else last.allocation,
        _OF_FRAME["phase"](line["phase"]) if "phase" in line else last.phase,
    )


def _gpu(change: dict[str, Any], last: Gpu) -> Gpu:
    values, read_at = last.values, change.pop("read_at", last.read_at)
    if read_at is not None and not 0 <= read_at < _LATEST:
        raise ValueError(read_at)
    if changed := change.pop("values", None):
        values = {**values, **changed}
        for name, value in changed.items():
            if value is None or not 0 <= value <= _HIGHS.get(name, -1):
                del values[name]  # gone, or known only to a later gpumond
    gpu = Gpu(last.card, values, read_at, *last[3:])
    if change:
        return gpu._replace(**{k: _OF_GPU[k](v) for k, v in change.items() if k in _OF_GPU})
    return gpu
