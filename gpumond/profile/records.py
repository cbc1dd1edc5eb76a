"""Cuts PyTorch's trace of a stretch down to its whole steps or its phase, and marks the steps."""

import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from gpumond.traces.chrome import CUT_OFF, Json, read_items

Span = tuple[int, int]  # nanoseconds since the epoch

_NEVER = 2**63
_WHOLE = 0.95  # share of the launches whose kernels a trace must have

_CALLS, _WORK = ("cuda_runtime", "cuda_driver"), ("kernel", "gpu_memcpy", "gpu_memset")
_ARGS = "device", "stream", "grid", "block", "bytes"


class _Event(NamedTuple):
    category: str
    name: str
    start: int
    end: int
    correlation: int  # joins a call and the GPU's work that it launched; 0 if unknown
    args: Json  # of the GPU's work
    thread: int = 0


def chrome_trace(facts: Json, chunks: Iterator[str], node: str) -> tuple[Iterator[str], int, int]:
    """The text in pieces, the number of kernels in it, and the number that it lacks."""
    events, devices = _read(chunks)
    events = _without_stuck_ids(events)
    called = {e.correlation: e.start for e in events if e.correlation and not e.args}
    spans, steps = _spans(facts, _first_unfinished(events))
    events += [_mark("enumerate(DataLoader)#__next__", span, facts) for span in facts["loads"]]
    events = _launched_within(spans, events, called)
    events += [_mark(f"ProfilerStep#{n}", span, facts) for n, span in enumerate(steps, 1)]
    kernels = sum(event.category == "kernel" for event in events)
    missing = _missing_kernels(events, kernels)
    facts = facts | {"missing_kernels": missing, "devices": devices}
    return _text(events, facts, node), kernels, missing


def _first_unfinished(events: list[_Event]) -> int:
    """When the first kernel was launched that the GPU had not reached by the trace's end."""
    done = {event.correlation for event in events if event.args}
    launches = [e for e in events if not e.args and e.correlation and "Launch" in e.name]
    last = max((call.start for call in launches if call.correlation in done), default=_NEVER)
    waiting = (call.start for call in launches if call.start > last)
    return min(waiting, default=_NEVER)


def _without_stuck_ids(events: list[_Event]) -> list[_Event]:
    """If CUPTI misses the end of a call, the thread keeps that call's id for good.

    Otherwise only a call and those within it share an id, and only a graph's launch does several
    things on the GPU.
    """
    outermost: dict[int, _Event] = {}
    stuck = set()
    for call in sorted((e for e in events if not e.args), key=lambda e: e.start):
        if call.start > outermost.setdefault(call.correlation, call).end:
            stuck.add(call.correlation)
    graphs = {number for number, call in outermost.items() if "GraphLaunch" in call.name}
    work = Counter(event.correlation for event in events if event.args)
    stuck |= {number for number, count in work.items() if count > 1} - graphs
    return [e._replace(correlation=0) if e.correlation in stuck else e for e in events]


def _missing_kernels(events: list[_Event], kernels: int) -> int:
    """Launches with no kernel, if they are more than the edges of a stretch explain."""
    calls = [event for event in events if event.category in _CALLS]
    if any("Capture" in call.name and "Begin" in call.name for call in calls):
        return 0  # a launch into a graph runs nothing
    launches = [call for call in calls if "LaunchKernel" in call.name]
    # The runtime's call and the driver's within it are one launch.
    count = len({call.correlation for call in launches} - {0})
    count += sum(not call.correlation and call.category == "cuda_runtime" for call in launches)
    return count - kernels if kernels < _WHOLE * count else 0


def _spans(facts: Json, unfinished: int) -> tuple[list[Span], list[Span]]:
    """The times whose launches count, and the whole steps."""
    until = min(unfinished, facts["ended"])
    steps = list(pairwise(at for at in facts["steps"] if at <= until))
    if facts["stretch"] != "phase":
        return steps if steps and facts["stretch"] == "steady" else [(0, unfinished)], steps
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


def _read(chunks: Iterator[str]) -> tuple[list[_Event], list[Json]]:
    """CUDA's calls, the GPU's work, and the properties of the GPUs."""
    events, head = [], {}
    for key, value in read_items(chunks):
        if (key, value) == CUT_OFF:
            raise ValueError("PyTorch wrote only a part of it")
        if key != "traceEvents":
            head[key] = value
        elif isinstance(value, dict) and value.get("cat") in _CALLS + _WORK and value["ts"] > 0:
            given, on_gpu = value.get("args", {}), value["cat"] in _WORK
            args = {name: given[name] for name in _ARGS if on_gpu and name in given}
            start, length = round(value["ts"] * 1000), round(value["dur"] * 1000)
            when = start, start + length, given.get("correlation", 0)
            events.append(_Event(value["cat"], value["name"], *when, args, value["tid"]))
    base = head.get("baseTimeNanoseconds", 0)
    events = [event._replace(start=event.start + base, end=event.end + base) for event in events]
    return events, head.get("deviceProperties", [])


def _text(events: list[_Event], facts: Json, node: str) -> Iterator[str]:
    base = min((event.start for event in events), default=0) // 10**9 * 10**9
    described = "stretch", "phase", "missing_kernels"
    head = {
        "schemaVersion": 1,
        "gpumond": {"version": 1, **{key: facts.get(key) for key in described}},
        "host_name": node,
        "baseTimeNanoseconds": base,
        "deviceProperties": facts["devices"],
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
