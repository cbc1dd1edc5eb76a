"""Turns the raw CUPTI records that a traced process has saved into a Chrome trace."""

import ctypes
import json
import re
import struct
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

Json = dict[str, Any]
Span = tuple[int, int]  # nanoseconds since the epoch

_WHOLE = 0.95  # share of the launches whose kernels a trace must have

# The fields that we read of CUpti_Activity*, which have kept their places from CUDA 11 to 13.
_KIND = struct.Struct("<I")
_KERNEL = struct.Struct("<16xQQ8xI4xI3i3i16xI8xQ")
_COPY = struct.Struct("<4xBBBxQQQI4xII")
_PEER_COPY = struct.Struct("<4xBBBxQQQI4xI16xI")
_FILL = struct.Struct("<8xQQQI4xII")
_CALL = struct.Struct("<4xIQQ4xII")
_COPIES, _CALLS = {1: _COPY, 22: _PEER_COPY}, {4: "cuda_driver", 5: "cuda_runtime"}
_FILL_KIND, _KERNEL_KIND = 2, 10
_DIRECTIONS = dict(enumerate("HtoD DtoH HtoA AtoH AtoA AtoD DtoA DtoD HtoH PtoP".split(), 1))  # noqa: SIM905
_MEMORIES = dict(enumerate(("Pageable", "Pinned", "Device", "Array", "Managed"), 1))


class _Event(NamedTuple):
    category: str
    name: str
    start: int
    end: int  # 0 if it was still to finish
    correlation: int  # joins a call and the GPU's work that it launched; 0 if unknown
    args: Json  # of the GPU's work
    thread: int = 0


def chrome_trace(facts: Json, records: bytes, node: str) -> tuple[Iterator[str], int, int]:
    """The text in pieces, the number of kernels in it, and the number that it lacks."""
    events = _without_stuck_ids(list(_events(facts, records)))
    called = {e.correlation: e.start for e in events if e.correlation and not e.args}
    unfinished = (called.get(e.correlation, 0) for e in events if e.args and e.end <= 0)
    spans, steps = _spans(facts, min(filter(None, unfinished), default=facts["ended"]))
    events += [_mark("enumerate(DataLoader)#__next__", span, facts) for span in facts["loads"]]
    events = [event for event in events if 0 < event.start <= event.end]
    if spans is not None:
        events = _launched_within(spans, events, called)
    events += [_mark(f"ProfilerStep#{n}", span, facts) for n, span in enumerate(steps, 1)]
    kernels = sum(event.category == "kernel" for event in events)
    missing = _missing_kernels(events, kernels)
    return _text(events, facts | {"missing_kernels": missing}, node), kernels, missing


def _without_stuck_ids(events: list[_Event]) -> list[_Event]:
    """If CUPTI misses the end of a call, the thread keeps that call's id for good.

    Otherwise only a call and those within it share an id, and only a graph's launch does several
    things on the GPU.
    """
    outermost: dict[int, _Event] = {}
    stuck = set()
    for call in sorted((e for e in events if not e.args and e.end > 0), key=lambda e: e.start):
        if call.start > outermost.setdefault(call.correlation, call).end:
            stuck.add(call.correlation)
    graphs = {number for number, call in outermost.items() if "GraphLaunch" in call.name}
    work = Counter(event.correlation for event in events if event.args)
    stuck |= {number for number, count in work.items() if count > 1} - graphs
    return [e._replace(correlation=0) if e.correlation in stuck else e for e in events]


def _missing_kernels(events: list[_Event], kernels: int) -> int:
    """Launches with no kernel, if they are more than the edges of a stretch explain."""
    calls = [event for event in events if event.category in _CALLS.values()]
    if any("Capture" in call.name and "Begin" in call.name for call in calls):
        return 0  # a launch into a graph runs nothing
    launches = [call for call in calls if "LaunchKernel" in call.name]
    # The runtime's call and the driver's within it are one launch.
    count = len({call.correlation for call in launches} - {0})
    count += sum(not call.correlation and call.category == "cuda_runtime" for call in launches)
    return count - kernels if kernels < _WHOLE * count else 0


def _spans(facts: Json, until: int) -> tuple[list[Span] | None, list[Span]]:
    """The times whose launches count, or None for all, and the whole steps."""
    steps = list(pairwise(at for at in facts["steps"] if at <= until))
    if facts["stretch"] != "phase":
        return steps if steps and facts["stretch"] == "steady" else None, steps
    spans = [(start, end or facts["ended"]) for start, end in facts["spans"]]
    if len(spans) > 1:  # each time through the phase is a step
        spans = [span for span in spans if span[1] <= until] or spans[:1]
        return spans, spans
    return spans, [step for step in steps if spans[0][0] <= step[0] and step[1] <= spans[0][1]]


def _launched_within(
    spans: list[Span], events: list[_Event], called: dict[int, int]
) -> list[_Event]:
    starts = [start for start, _ in spans]

    def counts(event: _Event) -> bool:
        at = called.get(event.correlation, event.start) if event.args else event.start
        index = bisect_right(starts, at) - 1
        return index >= 0 and at < spans[index][1]

    return list(filter(counts, events))


def _mark(name: str, span: Span, facts: Json) -> _Event:
    return _Event("user_annotation", name, span[0], span[1], 0, {}, facts["pid"])


def _events(facts: Json, records: bytes) -> Iterator[_Event]:
    sizes = {int(kind): size for kind, size in facts["sizes"].items()}
    kernels = {int(address): _demangled(name) for address, name in facts["kernels"].items()}
    calls = {key: re.sub(r"_v\d{4,}$", "", name) for key, name in facts["calls"].items()}
    at = 0
    while at < len(records):
        (kind,) = _KIND.unpack_from(records, at)
        offset, at, thread = at, at + sizes[kind], 0
        args: Json = {}
        if kind in _CALLS:
            call, start, end, thread, correlation = _CALL.unpack_from(records, offset)
            category, name = _CALLS[kind], calls[f"{kind} {call}"]
        elif kind == _KERNEL_KIND:
            start, end, device, stream, *shape, correlation, address = _KERNEL.unpack_from(
                records, offset
            )
            category, name = "kernel", kernels.get(address, "unknown")
            args = {"device": device, "stream": stream, "grid": shape[:3], "block": shape[3:]}
        elif kind in _COPIES:
            way, source, target, *rest = _COPIES[kind].unpack_from(records, offset)
            length, start, end, device, stream, correlation = rest
            ends = " -> ".join(_MEMORIES.get(each, "Unknown") for each in (source, target))
            category, name = "gpu_memcpy", f"Memcpy {_DIRECTIONS.get(way, 'Unknown')} ({ends})"
            args = {"device": device, "stream": stream, "bytes": length}
        elif kind == _FILL_KIND:
            length, start, end, device, stream, correlation = _FILL.unpack_from(records, offset)
            category, name = "gpu_memset", "Memset (Device)"
            args = {"device": device, "stream": stream, "bytes": length}
        else:
            continue
        start, end = (time and time + facts["clock"] for time in (start, end))
        yield _Event(category, name, start, end, correlation, args, thread)


def _demangled(name: str) -> str:
    if name.startswith("_Z"):
        with suppress(OSError):
            demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
            demangle.restype = ctypes.c_char_p
            return (demangle(name.encode(), None, None, None) or name.encode()).decode()
    return name


def _text(events: list[_Event], facts: Json, node: str) -> Iterator[str]:
    base = min((event.start for event in events), default=0) // 10**9 * 10**9
    described = "stretch", "phase", "missing_kernels"
    head = {
        "schemaVersion": 1,
        "gpumond": {"version": 1, **{key: facts.get(key) for key in described}},
        "host_name": node,
        "baseTimeNanoseconds": base,
        "deviceProperties": [{"computeMajor": facts["major"]}],
    }
    if facts["rank"] is not None:
        head["distributedInfo"] = {"rank": facts["rank"]}
    yield json.dumps(head)[:-1] + ', "traceEvents": ['
    for index, event in enumerate(events):
        entry = {
            "ph": "X",
            "cat": event.category,
            "name": event.name,
            "pid": event.args.get("device", facts["pid"]),
            "tid": event.args.get("stream", event.thread),
            "ts": (event.start - base) / 1000,
            "dur": (event.end - event.start) / 1000,
            "args": event.args | ({"correlation": event.correlation} if event.correlation else {}),
        }
        yield (",\n" if index else "\n") + json.dumps(entry)
    yield "\n]}\n"
