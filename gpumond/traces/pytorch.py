"""Reads a Chrome trace, as PyTorch's profiler writes it."""

import re
from collections.abc import Iterator
from typing import Any

from gpumond.traces.chrome import BROKEN, CUT_OFF, read_items
from gpumond.traces.events import MAX_LENGTH, Events, Launch

MAX_MICROSECONDS = 1e18
NEAR_ZERO = 60e6  # a start of 0 is true only in a trace whose other events begin this soon
MAX_AT_ZERO = 10_000  # events held until that is known
# By the event's category. Before PyTorch 1.13 they were Kernel, Memcpy, Memset and Runtime.
TABLES = {
    "kernel": "kernels",
    "gpu_memcpy": "copies",
    "gpu_memset": "copies",
    "memcpy": "copies",
    "memset": "copies",
    "cuda_runtime": "api_calls",
    "cuda_driver": "api_calls",
    "runtime": "api_calls",
}
HOST = ("cpu_op", "operator", "user_annotation", "none")  # the oldest traces have no category
# A script that rewrites a trace may turn 8 into "8" or 8.0.
_WHOLE = re.compile(r"([0-9]{1,20})(?:\.0*)?")
# Operators that compute. The rest only wrap others, or wait for a collective.
_OPERATOR = re.compile(r"(?!\w*c10d|autograd::engine)(\w+::|\w+Backward\d*$|CompiledFunction)")


def read_pytorch(chunks: Iterator[str], events: Events) -> None:
    at_zero: list[tuple[dict[str, Any], float]] = []
    earliest = float("inf")
    for key, value in read_items(chunks):
        if key != "traceEvents":
            _describe(events, key, value)
        elif not isinstance(value, dict):
            events.skipped += value is BROKEN
        elif value.get("ph", "X") == "X" and value:
            start, length = _number(value.get("ts")), _number(value.get("dur"))
            named = isinstance(value.get("name"), str)
            if start is None or length is None or length > MAX_LENGTH or not named:
                events.skipped += 1
            elif start:
                earliest = min(earliest, start)
                _add(events, value, start, length)
            elif length and len(at_zero) < MAX_AT_ZERO:
                at_zero.append((value, length))
            else:
                events.skipped += 1
    if NEAR_ZERO < earliest < float("inf"):
        events.skipped += len(at_zero)
    else:
        for value, length in at_zero:
            _add(events, value, 0, length)


def _describe(events: Events, key: str, value: Any) -> None:
    if (key, value) == CUT_OFF:
        events.cut_off = True
    elif key == "deviceProperties" and isinstance(value, list):
        majors = [each.get("computeMajor") for each in value if isinstance(each, dict)]
        events.has_tensor_cores = not any(isinstance(each, int) and each < 7 for each in majors)
    elif key == "distributedInfo" and isinstance(value, dict):
        events.rank, events.world_size = _whole(value.get("rank")), _whole(value.get("world_size"))
    elif key == "gpumond" and isinstance(value, dict):
        events.steady = value.get("stretch") == "steady"
        if missing := _whole(value.get("missing_kernels")):
            note = f"it lacks the kernels of {missing:,} launches, so its idle time reads too high"
            events.notes.append(note)
    elif key == "baseTimeNanoseconds":
        events.epoch = _whole(value) or 0


def _add(events: Events, event: dict[str, Any], start: float, length: float) -> None:
    category, name = str(event.get("cat")).lower(), event["name"]
    table = TABLES.get(category)
    if table == "api_calls":
        events.add_call("", name, start, length)
    elif table:
        args = event["args"] if isinstance(event.get("args"), dict) else {}
        launch = Launch(start, length, name, "", str(args.get("device", event.get("pid"))))
        if events.launches is not None:
            launch = launch._replace(
                stream=_whole(args.get("stream")),
                grid=_shape(args.get("grid")),
                block=_shape(args.get("block")),
                bytes=_whole(args.get("bytes")),
            )
        events.add_launch(table, launch)
    elif category in HOST and event.get("pid") != "CUDA functions":
        known = events.add_range("", name, start, length)
        if not known and _OPERATOR.match(name):
            events.add_operator("", str(event.get("tid")), name, start, length)


def _number(value: object) -> float | None:
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number <= MAX_MICROSECONDS else None


def _whole(value: object) -> int | None:
    if isinstance(value, str | float) and (digits := _WHOLE.fullmatch(str(value))):
        value = int(digits[1])
    return value if type(value) is int and 0 <= value < 2**64 else None


def _shape(value: object) -> tuple[int, ...] | None:
    whole = isinstance(value, list) and all(_whole(each) is not None for each in value)
    return tuple(value) if whole and isinstance(value, list) else None
