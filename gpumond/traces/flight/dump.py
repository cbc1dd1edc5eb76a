"""One rank's dump, reduced to how far the rank got in each process group."""

import heapq
import json
import math
import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from gpumond.model.rank import Call, Stack

MAX_RANKS = 2**17
KEPT = 8  # of a group's last collectives, and of its first unfinished ones
KEPT_TRANSFERS = 64  # unfinished sends and receives of a group
MAX_GROUPS = 1000
DEFAULT = "0"  # the name of the group of all ranks
NO_ID = -1  # for a group whose local id is not known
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
    order: int  # in the rank's buffer
    local_id: int  # of its group
    gloo: bool
    operation: str
    collectives: int  # that the rank had entered in the group, with this one
    transfers: int | None  # the same of sends and receives, where they are counted apart
    peer: int | None  # of a send or receive, counted within the group
    time: float
    timeout: float
    started: bool
    completed: bool
    done: bool  # completed or retired
    failed: bool  # it timed out, or was aborted
    tensor: str = ""  # what all ranks must agree on, such as "4 x Float"
    call: Call | None = None

    @property
    def number(self) -> int:
        return self.collectives if self.peer is None or self.transfers is None else self.transfers


class Progress(NamedTuple):
    """Of a rank in a group."""

    local_id: int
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
    config, listed = raw.get("pg_config", {}), raw.get("entries", [])
    entries = [_entry(order, each) for order, each in enumerate(listed)]
    counters = {
        int(key): Counters(
            int(each["last_enqueued_collective"]), int(each["last_completed_collective"])
        )
        for key, each in raw.get("pg_status", {}).items()
    }
    titles = {_text(name): _text(each.get("desc", "")) for name, each in config.items()}
    by_group: dict[str, list[Entry]] = {}
    for entry, each in zip(entries, listed, strict=True):
        # The oldest format has only the id, which is the same on all ranks for the first group.
        name, title = each.get("process_group") or (f"#{int(each['pg_id'])}", "")
        name = DEFAULT if name == "#0" else _text(name)
        by_group.setdefault(name, []).append(entry)
        titles[name] = _text(title)
    if len(titles) > MAX_GROUPS:
        raise ValueError("too many groups")

    def detailed(entry: Entry) -> Entry:
        """Tensors and stacks are slow to read, so only the entries that are kept get them."""
        each = listed[entry.order]
        agreed = entry.peer is not None or entry.operation in _UNIFORM
        return entry._replace(tensor=_tensor(each) if agreed else "", call=locate(_stack(each)))

    earlier = {name: _of_earlier_group(each) for name, each in by_group.items()}
    # Destroying the default group destroys all others, and their names are then used again.
    destroyed, first_id = -1, NO_ID
    if earlier.get(DEFAULT):
        destroyed, first_id = earlier[DEFAULT][-1].order, by_group[DEFAULT][-1].local_id
    progress = {}
    for name, group in by_group.items():
        current = [entry for entry in group[len(earlier[name]) :] if entry.order > destroyed]
        if current and current[-1].local_id >= first_id:
            previous = earlier[name][-1].collectives if earlier[name] else None
            progress[name] = _progress(current, counters, detailed)._replace(previous=previous)
    # Two pauses may be of start-up.
    pauses = heapq.nlargest(3, (b.time - a.time for a, b in pairwise(entries)))
    return Dump(
        {_text(name): _ranks(each["ranks"]) for name, each in config.items()},
        titles,
        progress,
        counters,
        detailed(entries[-1]) if entries else None,
        entries[0].time if entries and listed[0].get("record_id") == 0 else None,
        pauses[2] if len(pauses) == 3 else 0,
    )


def _of_earlier_group(entries: list[Entry]) -> list[Entry]:
    """A group that is destroyed and made again keeps its name, and counts its calls from 1."""
    for n in range(len(entries) - 1, 0, -1):
        before, after = entries[n - 1], entries[n]
        if before.local_id < after.local_id or before.collectives > after.collectives == 1:
            return entries[:n]
    return []


def _progress(
    entries: list[Entry], counters: dict[int, Counters], detailed: Callable[[Entry], Entry]
) -> Progress:
    last = entries[-1]
    collectives: dict[int, Entry] = {}
    transfers = []
    for entry in _with_states(entries, counters.get(last.local_id)):
        if entry.peer is None:
            collectives.setdefault(entry.number, entry)
        elif not entry.done:
            transfers.append(entry)
    numbers = sorted(collectives)
    unfinished = [number for number in numbers if not collectives[number].done]
    proofs = (
        number
        for number, entry in reversed(collectives.items())
        if entry.done and not _ONE_WAY.search(entry.operation)
        if not last.gloo or _went_on(entry, collectives.get(number + 1))
    )
    return Progress(
        last.local_id,
        last.collectives,
        next(proofs, 0),
        last.transfers or 0,
        last.gloo,
        {n: detailed(collectives[n]) for n in sorted(unfinished[:KEPT] + numbers[-KEPT:])},
        tuple(map(detailed, transfers[:KEPT_TRANSFERS])),
    )


def _went_on(entry: Entry, following: Entry | None) -> bool:
    """Gloo marks a failure as it does a success. A call that came before the timeout tells."""
    return following is not None and following.time - entry.time < entry.timeout


def _with_states(entries: list[Entry], counted: Counters | None) -> list[Entry]:
    """A batch's parts have no state of their own. It is in the "coalesced" entry after them.

    A dump of only the active entries lacks that one once it is done, so the counters must tell.
    """
    transfers_done = _transfers_done(entries[-1], counted)
    result = []
    batch, batch_done, went_on = None, False, False
    for entry in reversed(entries):
        key = entry.collectives, entry.transfers
        failed = entry.failed and not went_on
        went_on = went_on or (entry.completed and not entry.failed)
        done = entry.done and not failed
        if key == batch:
            done = done or batch_done
        elif entry.operation.lower().endswith("coalesced"):
            batch, batch_done = key, done
            if entry.operation == "coalesced":
                continue
        elif failed:
            pass  # the counters count it as completed
        elif entry.peer is not None:
            done = done or (math.inf if entry.transfers is None else entry.number) <= transfers_done
        elif counted and not entry.transfers and not entry.gloo:
            all_done = 0 < counted.enqueued == counted.completed
            done = done or (all_done and entry.number <= counted.completed)
        result.append(entry._replace(done=done, failed=entry.failed and not done))
    return result[::-1]


def _transfers_done(last: Entry, counted: Counters | None) -> float:
    """The counters take the number of whichever came last, a collective or a transfer."""
    if not counted or counted.completed > counted.enqueued:
        return -1
    if counted.enqueued == last.transfers:
        return -1 if counted.completed == last.collectives else counted.completed
    return math.inf if 0 < counted.enqueued == counted.completed else -1


def _entry(order: int, raw: Raw) -> Entry:
    name, time = _text(raw["profiling_name"]), _small(raw["time_created_ns"]) / 1e9
    timeout = _small(raw.get("timeout_ms", 600_000)) / 1e3  # NCCL's default
    completed, retired = raw["state"] == "completed", bool(raw.get("retired"))
    # NCCL's watchdog also retires a call that timed out, and aborting one ends its kernel.
    late = _small(raw.get("time_discovered_completed_ns") or 0) / 1e9 - time >= timeout
    return Entry(
        order,
        _small(raw.get("pg_id", NO_ID)),
        name.startswith("gloo"),
        name.rpartition(":")[2].partition(" ")[0],
        _small(raw["collective_seq_id" if "collective_seq_id" in raw else "seq_id"]),
        _small(raw["p2p_seq_id"]) if "p2p_seq_id" in raw else None,
        int(transfer[2]) if (transfer := _TRANSFER.search(name)) else None,
        time,
        timeout,
        raw["state"] != "scheduled",
        completed,
        done=completed or retired,
        failed=name.startswith("nccl") and (late if completed else retired),
    )


def _stack(raw: Raw) -> Stack:
    frames = raw.get("frames") or ()
    return tuple(Call(_text(f["name"]), _text(f["filename"]), _small(f["line"])) for f in frames)


def _tensor(raw: Raw) -> str:
    sizes, types = raw.get("input_sizes"), raw.get("input_dtypes") or ["elements"]
    return f"{_small(math.prod(map(_small, sizes[0])))} x {_text(types[0])}" if sizes else ""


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
