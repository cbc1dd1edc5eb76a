"""One rank's dump, reduced to how far the rank got in each process group."""

import heapq
import json
import math
import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from gpumond.model.rank import Call, Stack

MAX_RANKS = 2**17
KEPT = 8  # of a group's last collectives, and of its first unfinished ones
KEPT_TRANSFERS = 64  # unfinished sends and receives of a group
MAX_GROUPS = 1000
DEFAULT = "0"  # the name of the group of all ranks
_MAX_TEXT = 300
# These may end on one rank before another has entered.
_ONE_WAY = re.compile("broadcast|^_?(reduce|scatter|gather)(_oop)?$|coalesced")
# These take the same number of elements, of one type, from every rank.
_UNIFORM = {
    "all_reduce",
    "broadcast",
    "reduce",
    "all_gather",
    "_all_gather_base",
    "_reduce_scatter_base",
}
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")

Raw = dict[str, Any]
Locate = Callable[[Stack], Call | None]


class Entry(NamedTuple):
    number: int  # in its group; sends and receives are counted apart from collectives
    order: int  # in the rank's buffer
    operation: str
    tensor: str  # what all ranks must agree on, such as "4 x Float"
    peer: int | None  # of a send or receive, counted within the group
    time: float
    timeout: float
    done: bool
    started: bool
    call: Call | None
    failed: bool  # it timed out, or was aborted


class Progress(NamedTuple):
    """Of a rank in a group."""

    local_id: int | None
    entered: int  # the number of its last collective
    met: int  # of the last one that proves that all members had come so far
    transferred: int  # of its last send or receive
    gloo: bool
    collectives: dict[int, Entry]
    transfers: tuple[Entry, ...]  # unfinished
    previous: int | None = None  # the last number of an earlier group of this name


class Counters(NamedTuple):
    enqueued: int
    completed: int


class Dump(NamedTuple):
    members: dict[str, Sequence[int]]  # by the group's name
    titles: dict[str, str]
    progress: dict[str, Progress]
    counters: dict[int, Counters]  # by local id. They outlast the entries
    last: Entry | None
    began: float | None  # the time of its first call, if the buffer still has that
    pause: float  # the longest time between calls that is usual for it
    written: float = 0  # the file's time


def digest(raw: Raw, locate: Locate) -> Dump:
    """Raises anything if `raw` has another shape."""
    if "version" not in raw or not raw.keys() & {"entries", "pg_config"}:
        raise ValueError("no dump")
    config, entries = raw.get("pg_config", {}), raw.get("entries", [])
    counters = {
        int(key): Counters(
            int(each["last_enqueued_collective"]), int(each["last_completed_collective"])
        )
        for key, each in raw.get("pg_status", {}).items()
    }
    titles = {_text(name): _text(each.get("desc", "")) for name, each in config.items()}
    by_group: dict[str, list[tuple[int, Raw]]] = {}
    for order, entry in enumerate(entries):
        # The oldest format has only the id, which is the same on all ranks for the first group.
        name, title = entry.get("process_group") or (f"#{int(entry['pg_id'])}", "")
        name = "0" if name == "#0" else _text(name)
        by_group.setdefault(name, []).append((order, entry))
        titles[name] = _text(title)
    if len(titles) > MAX_GROUPS:
        raise ValueError("too many groups")
    earlier = {name: _of_earlier_group(each) for name, each in by_group.items()}
    # Destroying the default group destroys all others, and their names are then used again.
    destroyed, first_id = -1, 0
    if earlier.get(DEFAULT):
        destroyed, first_id = earlier[DEFAULT][-1][0], by_group[DEFAULT][-1][1].get("pg_id", 0)
    progress = {}
    for name, each in by_group.items():
        current = [pair for pair in each[len(earlier[name]) :] if pair[0] > destroyed]
        if current and current[-1][1].get("pg_id", 0) >= first_id:
            previous = _number(earlier[name][-1][1]) if earlier[name] else None
            progress[name] = _progress(current, counters, locate)._replace(previous=previous)
    times = list(map(_time, entries))
    pauses = heapq.nlargest(3, (b - a for a, b in pairwise(times)))  # two may be of start-up
    last = entries[-1] if entries else None
    return Dump(
        {_text(name): _ranks(each["ranks"]) for name, each in config.items()},
        titles,
        progress,
        counters,
        _entry(len(entries) - 1, last, _is_done(last), locate) if last else None,
        times[0] if entries and entries[0].get("record_id") == 0 else None,
        pauses[2] if len(pauses) == 3 else 0,
    )


def _of_earlier_group(entries: list[tuple[int, Raw]]) -> list[tuple[int, Raw]]:
    """A group that is destroyed and made again keeps its name, and counts its calls from 1."""
    for n in range(len(entries) - 1, 0, -1):
        before, after = entries[n - 1][1], entries[n][1]
        if before.get("pg_id", 0) < after.get("pg_id", 0) or _number(before) > _number(after) == 1:
            return entries[:n]
    return []


def _progress(
    entries: list[tuple[int, Raw]], counters: dict[int, Counters], locate: Locate
) -> Progress:
    last = entries[-1][1]
    local_id = int(last["pg_id"]) if "pg_id" in last else None
    gloo = last["profiling_name"].startswith("gloo")
    collectives: dict[int, tuple[int, Raw, bool]] = {}
    transfers: list[tuple[int, Raw, bool]] = []
    counted = counters.get(-1 if local_id is None else local_id)
    for order, raw, done in _with_states(entries, counted):
        if not _TRANSFER.search(raw["profiling_name"]):
            collectives.setdefault(_number(raw), (order, raw, done))
        elif not done:
            transfers.append((order, raw, done))
    numbers = sorted(collectives)
    unfinished = [number for number in numbers if not collectives[number][2]]
    proofs = (
        number
        for number, (_, raw, done) in reversed(collectives.items())
        if done and not _ONE_WAY.search(_operation(raw))
        if not gloo or _went_on(raw, collectives.get(number + 1))
    )
    return Progress(
        local_id,
        _number(last),
        next(proofs, 0),
        int(last.get("p2p_seq_id", 0)),
        gloo,
        {n: _entry(*collectives[n], locate) for n in sorted(unfinished[:KEPT] + numbers[-KEPT:])},
        tuple(_entry(*each, locate) for each in transfers[:KEPT_TRANSFERS]),
    )


def _went_on(raw: Raw, following: tuple[int, Raw, bool] | None) -> bool:
    """Gloo marks a failure as it does a success. A call that came before the timeout tells."""
    return following is not None and _time(following[1]) - _time(raw) < _timeout(raw)


def _with_states(
    entries: list[tuple[int, Raw]], counted: Counters | None
) -> list[tuple[int, Raw, bool]]:
    """A batch's parts have no state of their own. It is in the "coalesced" entry after them.

    A dump of only the active entries lacks that one once it is done, so the counters must tell.
    """
    transfers_done = _transfers_done(entries[-1][1], counted)
    all_done = bool(counted and 0 < counted.enqueued == counted.completed)
    result: list[tuple[int, Raw, bool]] = []
    batch: tuple[object, bool] | None = None
    went_on = False
    for order, raw in reversed(entries):
        key = _number(raw), raw.get("p2p_seq_id")
        failed = _has_failed(raw) and not went_on
        went_on = went_on or (raw["state"] == "completed" and not _has_failed(raw))
        done = _is_done(raw) and not failed
        if _operation(raw).lower().endswith("coalesced") and not (batch and batch[0] == key):
            batch = key, done
            if _operation(raw) == "coalesced":
                continue
        elif batch and batch[0] == key:
            done = done or batch[1]
        elif failed:
            pass  # the counters count it as completed
        elif _TRANSFER.search(raw["profiling_name"]):
            done = done or raw.get("p2p_seq_id", math.inf) <= transfers_done
        elif counted and not raw.get("p2p_seq_id") and raw["profiling_name"][:4] != "gloo":
            done = done or (all_done and _number(raw) <= counted.completed)
        result.append((order, raw, done))
    return result[::-1]


def _transfers_done(last: Raw, counted: Counters | None) -> float:
    """The counters take the number of whichever came last, a collective or a transfer."""
    if not counted or counted.completed > counted.enqueued:
        return -1
    if counted.enqueued == last.get("p2p_seq_id"):
        return -1 if counted.completed == _number(last) else counted.completed
    return math.inf if 0 < counted.enqueued == counted.completed else -1


def _entry(order: int, raw: Raw, done: bool, locate: Locate) -> Entry:
    operation, transfer = _operation(raw), _TRANSFER.search(raw["profiling_name"])
    stack = tuple(
        Call(_text(frame["name"]), _text(frame["filename"]), _small(frame["line"]))
        for frame in raw.get("frames") or ()
    )
    return Entry(
        _small(raw.get("p2p_seq_id", _number(raw))) if transfer else _number(raw),
        order,
        operation,
        _tensor(raw) if transfer or operation in _UNIFORM else "",
        int(transfer[2]) if transfer else None,
        _time(raw),
        _timeout(raw),
        done,
        raw["state"] != "scheduled",
        locate(stack),
        not done and _has_failed(raw),
    )


def _tensor(raw: Raw) -> str:
    sizes, types = raw.get("input_sizes"), raw.get("input_dtypes") or ["elements"]
    return f"{_small(math.prod(map(_small, sizes[0])))} x {_text(types[0])}" if sizes else ""


def _is_done(raw: Raw) -> bool:
    return raw["state"] == "completed" or bool(raw.get("retired"))


def _has_failed(raw: Raw) -> bool:
    """NCCL's watchdog also retires a call that timed out, and aborting one ends its kernel."""
    if not raw["profiling_name"].startswith("nccl"):
        return False
    if raw["state"] != "completed":
        return bool(raw.get("retired"))
    return _small(raw.get("time_discovered_completed_ns") or 0) / 1e9 - _time(raw) >= _timeout(raw)


def _operation(raw: Raw) -> str:
    return _without_backend(raw["profiling_name"])


@cache
def _without_backend(name: str) -> str:
    return _text(name).rpartition(":")[2].partition(" ")[0]


def _number(raw: Raw) -> int:
    return _small(raw["collective_seq_id" if "collective_seq_id" in raw else "seq_id"])


def _time(raw: Raw) -> float:
    return _small(raw["time_created_ns"]) / 1e9


def _timeout(raw: Raw) -> float:
    return _small(raw.get("timeout_ms", 600_000)) / 1e3  # NCCL's default


def _ranks(listed: str | list[int]) -> Sequence[int]:
    ranks = tuple(map(_small, json.loads(listed) if isinstance(listed, str) else listed))
    if not all(0 <= rank < MAX_RANKS for rank in ranks):
        raise ValueError("no rank")
    whole = range(len(ranks))
    return whole if ranks == tuple(whole) else ranks  # every dump lists all of the job's ranks


def _small(number: object) -> int:
    if not isinstance(number, int) or abs(number) >= 2**64:
        raise ValueError("no number")
    return number


def _text(text: object) -> str:
    if not isinstance(text, str):
        raise ValueError("no text")
    return text[-_MAX_TEXT:]
