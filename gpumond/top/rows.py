"""The rows of the table, with the odd nodes first."""

from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import zip_longest
from statistics import fmean, median
from typing import NamedTuple

from gpumond.model.grouping import grouped
from gpumond.model.text import count
from gpumond.top.board import Board, LiveGpu, LiveNode, Shares
from gpumond.top.update import LiveRank

NOTABLE = 0.2  # of the time; nodes that differ by less keep their order, so that rows stand still


class Row(NamedTuple):
    """One GPU with a rank, one more rank, the mean of many GPUs, or only text."""

    key: tuple[object, ...]  # the same from update to update; empty if it cannot be selected
    label: str = ""
    node: str = ""
    gpus: Sequence[LiveGpu] = ()
    ranks: Sequence[LiveRank] = ()
    text: str = ""  # in place of the figures
    is_odd: bool = False
    is_late: bool = False
    is_mean: bool = False


def rows(board: Board, room: int, opened: Container[str] = ()) -> list[Row]:
    """Where not every GPU fits into `room` rows, a node shows only its odd ones, unless opened."""
    odd = {place for alert in board.alerts for place in alert.suspects}

    def own(node: LiveNode) -> list[Row]:
        return [
            row._replace(
                is_odd=any((node.name, gpu.status["index"]) in odd for gpu in row.gpus),
                is_late=any((node.name, one.sample.main.pid) in board.late for one in row.ranks),
            )
            for row in _of_node(node)
        ]

    if len(board.nodes) == 1:
        (node,) = board.nodes.values()
        return [_summary(node)] if node.problem else list(_by_job(node, own(node), board))
    parts = [(node, own(node)) for node in _odd_first(board)]
    fits = sum(1 + len(its) for _, its in parts) <= room
    table = []
    for node, its in parts:
        marked = [row for row in its if row.is_odd or row.is_late]
        table.append(_summary(node)._replace(is_odd=bool(marked or node.problem)))
        table += its if fits or node.name in opened else marked * (len(marked) < len(node.gpus))
    return table


def rest(hidden: Sequence[Row], noun: str) -> Row:
    """One row for those below the screen."""
    nodes = [row for row in hidden if row.is_mean]
    gpus = [gpu for row in nodes or hidden for gpu in row.gpus]
    label = f"+{count(len(nodes), noun)}" if nodes else f"+{len(gpus) or len(hidden)}"
    if odd := sum(row.is_odd for row in nodes or hidden):
        return Row((), label, text=f"of which {odd} odd or silent", is_odd=True)
    return Row((), label, "", gpus, [r for row in nodes or hidden for r in row.ranks], is_mean=True)


def mean_shares(splits: Iterable[Shares]) -> Shares:
    every = list(splits)
    pairs = grouped(pair for split in every for pair in (split or {"unknown": 1}).items())
    return {state: sum(parts) / len(every) for state, parts in pairs.items()} if any(every) else {}


def mean_history(gpus: Sequence[LiveGpu], length: int) -> list[Shares]:
    latest_first = zip_longest(*(reversed(gpu.history[-length:]) for gpu in gpus))
    return [mean_shares(filter(None, each)) for each in latest_first][::-1]


def _summary(node: LiveNode) -> Row:
    ranks = [*(one for gpu in node.gpus for one in gpu.ranks), *node.others]
    text = node.problem or ("" if node.gpus else "no GPUs")
    return Row((node.name,), node.name, node.name, node.gpus, ranks, text, is_mean=True)


def _of_node(node: LiveNode) -> Iterator[Row]:
    def more(rank: LiveRank, label: str = "") -> Row:
        return Row((node.name, "pid", rank.sample.main.pid), label, node.name, (), [rank])

    for gpu in node.gpus:
        index, fault = gpu.status["index"], gpu.status["fault"]
        text = "" if gpu.status["up"] else f"no readings{f': {fault}' if fault else ''}"
        yield Row((node.name, index), f"{index:>3}", node.name, [gpu], gpu.ranks[:1], text)
        yield from map(more, gpu.ranks[1:])
    yield from (more(rank, "  -") for rank in node.others)


def _by_job(node: LiveNode, own: list[Row], board: Board) -> Iterator[Row]:
    """With a heading wherever the job changes."""
    users = {job["job_id"]: f" ({job['user']})" for job in node.status["jobs"] if job["user"]}
    last = None
    for row in own:
        if row.gpus and not board.job_id:
            gpu = row.gpus[0].status
            jobs = (f"job {job_id}{users.get(job_id, '')}" for job_id in gpu["job_ids"])
            heading = ", ".join(jobs) or ("free" if gpu["free"] else "no known job")
            if heading != last:
                yield Row((), text=(last := heading))
        yield row


def _odd_first(board: Board) -> list[LiveNode]:
    """Suspects, silent nodes, and then those whose work differs most from the usual."""
    blamed = [node for one in board.alerts for node, _ in sorted(one.suspects)]
    blamed += sorted(node for node, _ in board.late)
    places = {node: place for place, node in enumerate(dict.fromkeys(blamed))}
    named = {
        node
        for one in board.alerts
        if len(its := {node for node, _ in one.gpus}) == 1
        for node in its
    }
    work = {
        name: [gpu.shares.get("working", 0) + gpu.shares.get("busy", 0) for gpu in node.gpus]
        for name, node in board.nodes.items()
    }
    usual = median([fmean(shares) for shares in work.values() if shares] or [0])

    def order(node: LiveNode) -> tuple[float, ...]:
        apart = max((abs(share - usual) for share in work[node.name]), default=1) // NOTABLE
        return places.get(node.name, len(places)), not node.problem, node.name not in named, -apart

    return sorted(board.nodes.values(), key=order)
