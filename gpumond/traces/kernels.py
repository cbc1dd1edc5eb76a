"""Sums the files of a run into nvprof's tables, a row for each rank, and the shares for advice."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from gpumond.traces import tensor_cores
from gpumond.traces.events import MAX_LAUNCHES, CallStats, Events, Launch
from gpumond.traces.split import Rank, split
from gpumond.traces.stragglers import Stragglers, find_stragglers
from gpumond.traces.tensor_cores import TensorCores

TABLES = "kernels", "copies", "api_calls"
# cuBLAS, cuDNN and CUTLASS name a kernel after its instructions: these use plain FP32 units.
_FP32_MATRIX = re.compile(
    r"sgemm|scudnn|gemm.*(ffma|simt)|(ffma|simt).*(gemm|fprop|grad)|[dw]grad\w*_engine", re.I
)
_RANK_IN_NAME = re.compile(r"rank[-_ ]?(\d{1,9})", re.I)


class TraceSummary(NamedTuple):
    tables: Mapping[str, list[CallStats]]  # by TABLES, the longest first
    operators: list[CallStats]  # of traces with no GPU, each less the operators inside it
    ranks: Sequence[Rank]
    stragglers: Stragglers
    world_size: int | None
    numbered: bool  # whether some ranks' numbers are ours, for want of the job's
    launches: Sequence[tuple[int | None, Launch]] | None  # with the rank; the first starts at 0
    fp32_of_compute: float  # the share in matrix kernels that leave the GPU's tensor cores unused
    tensor_cores: TensorCores | None  # of the cards that have any
    steady: bool
    skipped: int  # flawed events
    notes: Sequence[tuple[str, str]]  # a file, and what is amiss with it

    @property
    def gpus(self) -> list[Rank]:
        return [rank for rank in self.ranks if rank.device is not None]

    @property
    def seconds(self) -> float:
        """Traced, on all ranks together."""
        return sum(rank.seconds for rank in self.ranks)

    def share(self, part: str) -> float:
        return sum(getattr(rank, part) for rank in self.ranks) / self.seconds if self.ranks else 0

    @property
    def upload_share(self) -> float:
        """A copy to the GPU ran, and no kernel."""
        return self.share("uploads")

    @property
    def loader_share(self) -> float | None:
        """The host waited for a DataLoader, and the GPU had nothing to do."""
        if not any(rank.has_loader for rank in self.gpus):
            return None
        return sum(rank.data_loading - rank.uploads for rank in self.gpus) / self.seconds

    @property
    def fp32_matrix_share(self) -> float:
        return self.fp32_of_compute * self.share("compute")

    @property
    def mean_kernel_seconds(self) -> float | None:
        rows = self.tables["kernels"]
        return sum(r.seconds for r in rows) / sum(r.calls for r in rows) if rows else None


def summarize(files: Iterable[Events], with_launches: bool) -> TraceSummary:
    """Holds one file's events at a time."""
    total, ranks, notes = Events("", False), [], []
    launches: list[tuple[float, str, Launch]] = []
    fp32, epoch, cards = 0.0, None, []
    for events in files:
        own = _with_numbers(list(split(events)), events.path)
        ranks += own
        notes += [(events.path, note) for note in _notes(events)]
        if (cores := _tensor_cores(events, own)) != TensorCores.NONE:
            fp32 += _fp32_matrix_seconds(events, own)
            cards.append(cores)
        total.world_size = events.world_size or total.world_size
        total.steady &= events.steady
        total.skipped += events.skipped
        _add_operators(events)
        for (table, name), row in events.rows.items():
            total.rows.setdefault((table, name), CallStats(name)).merge(row)
        epoch = events.epoch if epoch is None else epoch
        shift = (events.epoch - epoch) / 1e3
        launches += [(each.start + shift, events.path, each) for each in events.launches or ()]
        launches = sorted(launches, key=lambda each: each[0])[:MAX_LAUNCHES]
    numbered = any(rank.rank is None for rank in ranks)
    taken = {rank.rank for rank in ranks}
    free = (number for number in count() if number not in taken)
    ranks = [r._replace(rank=next(free)) if r.rank is None else r for r in ranks]
    ranks.sort(key=lambda rank: rank.rank or 0)
    numbers = {(rank.file, rank.process, rank.device): rank.rank for rank in ranks}
    listed = [
        (numbers.get((path, each.process, each.device)), each._replace(start=at - launches[0][0]))
        for at, path, each in launches
    ]
    tables: dict[str, list[CallStats]] = {table: [] for table in (*TABLES, "operators")}
    for (table, _), row in sorted(total.rows.items(), key=lambda item: -item[1].seconds):
        tables[table].append(row)
    operators = tables.pop("operators")
    return TraceSummary(
        tables,
        operators,
        ranks,
        find_stragglers(ranks),
        total.world_size,
        numbered,
        listed if with_launches else None,
        fp32 and fp32 / sum(rank.compute for rank in ranks),
        tensor_cores.least(cards),
        total.steady,
        total.skipped,
        notes,
    )


def _with_numbers(ranks: list[Rank], path: str) -> list[Rank]:
    """A merged file's own rank is that of only one of its processes, whose pids may name theirs."""
    if len({rank.process for rank in ranks}) > 1:
        return [rank._replace(rank=_rank_in(rank.process)) for rank in ranks]
    if len(ranks) == 1 and ranks[0].rank is None:
        return [ranks[0]._replace(rank=_rank_in(Path(path).name))]
    return ranks


def _rank_in(name: str) -> int | None:
    return int(named[1]) if (named := _RANK_IN_NAME.search(name)) else None


def _tensor_cores(events: Events, ranks: Sequence[Rank]) -> TensorCores | None:
    """Of the cards that ran kernels. A workstation also lists the one that drives its screen."""
    used = [events.cards[rank.device] for rank in ranks if rank.device in events.cards]
    described = tensor_cores.least(used or events.cards.values())
    return described or tensor_cores.of_kernels(name for _, name in events.rows)


def _notes(events: Events) -> Iterator[str]:
    if events.cut_off:
        yield "it is cut off, so its last events are missing and its idle time may read too high"
    if events.skipped:
        flaws = "broken text or want of a time, a name or a duration"
        yield f"flawed events skipped, for {flaws}: {events.skipped}"
    yield from events.notes


def _fp32_matrix_seconds(events: Events, ranks: Sequence[Rank]) -> float:
    """Their part of the compute in the steps, by their part of all that the file holds."""
    rows = [row for (table, _), row in events.rows.items() if table == "kernels"]
    plain = sum(row.seconds for row in rows if _FP32_MATRIX.search(row.name[:300]))
    devices = [device for each in events.processes.values() for device in each.devices.values()]
    whole = sum(end - start for device in devices for start, end in device["compute"]) / 1e6
    return whole and min(plain / whole, 1) * sum(rank.compute for rank in ranks)


def _add_operators(events: Events) -> None:
    """Counts each operator's own time, so that one inside another counts once."""
    for process in events.processes.values():
        for intervals, names in process.operators.values():
            starts, ends = intervals.starts, intervals.ends
            own = [end - start for start, end in intervals]
            enclosing: list[int] = []
            for n in sorted(range(len(names)), key=lambda n: (starts[n], -ends[n])):
                while enclosing and ends[enclosing[-1]] <= starts[n]:
                    enclosing.pop()
                if enclosing:
                    own[enclosing[-1]] -= ends[n] - starts[n]
                enclosing.append(n)
            for name, length in zip(names, own, strict=True):
                row = events.rows.setdefault(("operators", name), CallStats(name))
                row.add(max(length, 0) / 1e6)
