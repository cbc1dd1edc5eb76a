"""Reads a Chrome trace, as PyTorch's profiler writes it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from gpumond.traces.chrome import BROKEN, CUT_OFF, Json, read_items
from gpumond.traces.events import MAX_LENGTH, Events, Launch
from gpumond.traces.owners import MERGED, GpuRow, GpuRowOwners
from gpumond.traces.tensor_cores import of_card

MAX_MICROSECONDS = 1e18
NEAR_ZERO = 60e6  # a start of 0 is true only in a trace whose other events begin this soon
MAX_AT_ZERO = 10_000  # events held until that is known
MAX_OPEN = 1000  # events of a thread that have begun and not ended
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
    owners = GpuRowOwners()
    steps: dict[tuple[str, str, str], tuple[float, float]] = {}
    for event, start, length in _timed_events(chunks, events):
        category, name, pid = str(event.get("cat")).lower(), event["name"], _id(event.get("pid"))
        table, args = TABLES.get(category), _args(event)
        if table == "api_calls":
            events.add_call(owners.host(pid, _whole(args.get("correlation"))), name, start, length)
        elif table:
            row = GpuRow(pid, _id(args.get("device", pid)))
            owner = owners.gpu(row, _whole(args.get("correlation")))
            details = () if events.launches is None else _details(args)
            events.add_launch(table, Launch(start, length, name, owner, row.device, *details))
        elif category in HOST and pid != "CUDA functions":
            host = owners.host(pid, None)
            if name.startswith("ProfilerStep#"):
                # A process is in a step only once. Ranks in containers may well share a pid.
                other = steps.get((pid, category, name))
                if other and start < other[1] and other[0] < start + length:
                    raise ValueError(MERGED)
                steps[pid, category, name] = start, start + length
            if not events.add_range(host, name, start, length) and _OPERATOR.match(name):
                events.add_operator(host, f"{pid} {event.get('tid')}", name, start, length)
    owners.settle(events)


def _timed_events(chunks: Iterator[str], events: Events) -> Iterator[tuple[Json, float, float]]:
    """Each sound event, with its start and length. What else the file says goes into `events`."""
    at_zero: list[tuple[Json, float, float]] = []
    earliest = float("inf")
    for key, value in _whole_events(read_items(chunks)):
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
                yield value, start, length
            elif length and len(at_zero) < MAX_AT_ZERO:
                at_zero.append((value, 0, length))
            else:
                events.skipped += 1
    if NEAR_ZERO < earliest < float("inf"):
        events.skipped += len(at_zero)
    else:
        yield from at_zero


def _whole_events(items: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Joins each begin ("B") and end ("E") into one event. Either alone is a broken one."""
    begun: dict[str, list[Json]] = defaultdict(list)
    for key, value in items:
        if key != "traceEvents" or not isinstance(value, dict) or value.get("ph") not in ("B", "E"):
            yield key, value
            continue
        stack = begun[f"{value.get('pid')} {value.get('tid')}"]
        if value["ph"] == "B":
            stack.append(value)
            if len(stack) > MAX_OPEN:
                del stack[0]
                yield key, BROKEN
        elif stack:
            # An end need not have a name. It then ends the innermost event.
            name = value.get("name")
            named = (n for n in reversed(range(len(stack))) if stack[n].get("name") == name)
            begin = stack.pop(next(named, -1))
            start, end = _number(begin.get("ts")), _number(value.get("ts"))
            length = None if start is None or end is None else end - start
            yield key, begin | {"ph": "X", "dur": length, "args": _args(begin) | _args(value)}
        else:
            yield key, BROKEN
    yield from (("traceEvents", BROKEN) for stack in begun.values() for _ in stack)


def _describe(events: Events, key: str, value: Any) -> None:
    if (key, value) == CUT_OFF:
        events.cut_off = True
    elif key == "deviceProperties" and isinstance(value, list):
        for number, card in enumerate(value):
            if isinstance(card, dict):
                cores = of_card(card.get("name"), card.get("computeMajor"))
                events.cards[str(card.get("id", number))] = cores
    elif key == "distributedInfo" and isinstance(value, dict):
        events.rank, events.world_size = _whole(value.get("rank")), _whole(value.get("world_size"))
    elif key == "gpumond" and isinstance(value, dict):
        events.steady = value.get("stretch") == "steady"
        if missing := _whole(value.get("missing_kernels")):
            note = f"it lacks the kernels of {missing:,} launches, so its idle time reads too high"
            events.notes.append(note)
    elif key == "baseTimeNanoseconds":
        events.epoch = _whole(value) or 0


def _details(args: Json) -> tuple[Any, ...]:
    """The fields of a Launch that only its listing needs."""
    grid, block = _shape(args.get("grid")), _shape(args.get("block"))
    return _whole(args.get("stream")), grid, block, _whole(args.get("bytes"))


def _args(event: Json) -> Json:
    return event["args"] if isinstance(event.get("args"), dict) else {}


def _id(value: object) -> str:
    return str(value if (number := _whole(value)) is None else number)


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
    return tuple(value) if isinstance(value, list) and None not in map(_whole, value) else None
