"""Gives each GPU row of a Chrome trace to its process.

A GPU's events carry the GPU's number as their pid. That is enough for one process, but people also
merge the traces of several ranks into one file.
"""

from collections import defaultdict
from typing import NamedTuple

from gpumond.traces.events import Events, TracedProcess

MAX_CORRELATIONS = 1000  # kept of each process and GPU: the first
MERGED = (
    "it holds several ranks whose events cannot be told apart; name each rank's own trace, "
    "or give each rank's GPU its own pid when you merge them"
)


class GpuRow(NamedTuple):
    pid: str
    device: str


class GpuRowOwners:
    """While a file is read, events are filed under the keys that `host` and `gpu` return."""

    def __init__(self) -> None:
        self._turns: list[str] = []  # the hosts' pids, in the order of their runs of events
        self._hosts: dict[str, set[object]] = defaultdict(set)  # with their correlation ids
        self._rows: dict[GpuRow, set[object]] = defaultdict(set)
        self._keys: dict[tuple[GpuRow, str | None], str] = {}  # by the row and the host before it

    def host(self, pid: str, correlation: int | None) -> str:
        _note(self._hosts[pid], correlation)
        # The list is capped: one more turn than there are hosts proves that they are interleaved.
        if self._turns[-1:] != [pid] and len(self._turns) <= len(self._hosts):
            self._turns.append(pid)
        return f"host {pid}"

    def gpu(self, row: GpuRow, correlation: int | None) -> str:
        _note(self._rows[row], correlation)
        before = self._turns[-1] if self._turns else None
        return self._keys.setdefault((row, before), f"gpu {len(self._keys)}")

    def settle(self, events: Events) -> None:
        """Leaves `events` with one process for each rank."""
        filed = events.processes
        hosts = {pid: filed[f"host {pid}"] for pid in self._hosts}
        if not (ranks := _ranks_among(hosts)):
            whole = TracedProcess()
            for each in hosts.values():
                whole.merge(each)
            hosts, ranks = {"": whole}, [""]
        owners = self._owners(ranks)
        events.processes = defaultdict(TracedProcess)
        names: dict[tuple[str, str], str] = {}
        for key, owner in owners.items():
            if owner not in names:
                names[owner] = f"{len(names):06} {owner[1]}"
                events.processes[names[owner]].merge(hosts.get(owner[0]) or TracedProcess())
            events.processes[names[owner]].merge(filed[key])
        if not owners:
            events.processes.update({f"{n:06} {pid}": hosts[pid] for n, pid in enumerate(ranks)})
        if events.launches:
            events.launches = [
                e._replace(process=names[owners[e.process]]) for e in events.launches
            ]

    def _owners(self, ranks: list[str]) -> dict[str, tuple[str, str]]:
        """For each key of a GPU: its host's pid, and a name that sets its rank apart."""
        rows = sorted(self._rows, key=lambda row: (len(row.pid), row))
        keys = self._keys.items()
        ordered = sorted(keys, key=lambda item: rows.index(item[0][0]))
        if len(ranks) == 1:
            shared = len({row.device for row in rows}) < len(rows)  # each rank saw its GPU as 0
            return {key: (ranks[0], row.pid * shared) for (row, _), key in ordered}
        if self._turns == ranks and {before for _, before in self._keys} == set(ranks):
            return {key: (str(before), str(before)) for (_, before), key in keys}  # concatenated
        if 0 < len(rows) < len(ranks):
            raise ValueError(MERGED)
        hosts = {row: self._host_of(row, ranks) for row in rows}
        if len(rows) == len(ranks) and not any(hosts.values()):
            hosts = dict(zip(rows, sorted(ranks, key=lambda pid: (len(pid), pid)), strict=True))
        return {key: (hosts[row], row.pid) for (row, _), key in ordered}

    def _host_of(self, row: GpuRow, ranks: list[str]) -> str:
        """The one with the same pid, or the only one whose calls launched these kernels."""
        if all(each.pid in ranks for each in self._rows):
            return row.pid
        launchers = [pid for pid in ranks if self._hosts[pid] & self._rows[row]]
        return launchers[0] if len(launchers) == 1 else ""


def _note(correlations: set[object], correlation: int | None) -> None:
    if correlation is not None and len(correlations) < MAX_CORRELATIONS:
        correlations.add(correlation)


def _ranks_among(hosts: dict[str, TracedProcess]) -> list[str]:
    """Processes that each mark steps, or each launch kernels. Empty unless there are several."""
    alike: dict[str, list[str]] = defaultdict(list)
    for pid, process in hosts.items():
        signs = *process.ranges, *process.optimizers, *["launches"] * bool(process.last_launch)
        for sign in signs:
            alike[sign].append(pid)
    most = max(alike.values(), key=len, default=[])
    return most if len(most) > 1 else []
