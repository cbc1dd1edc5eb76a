"""Where the time of a group of ranks goes, as JSON and in words."""

from collections.abc import Sequence
from math import ceil
from typing import TypedDict

from gpumond.analysis.stack_time.groups import TimeGroup
from gpumond.model.text import abridged, count, numbered, span
from gpumond.wording.ranks import location, place_text

TITLE = "Where the time goes"
_LEAST = 0.005  # a smaller share reads as 0%


class LineShareJson(TypedDict):
    where: str
    location: str | None  # `FILE:LINE` in the user's own code
    work: str  # as in `shares`
    share: float


class TimeSharesJson(TypedDict):
    """Where the time of like ranks goes, by their Python stacks."""

    name: str
    ranks: list[int]
    pids: list[int]  # of the ranks
    nodes: list[str | None]
    loaders: bool  # it is about their loader workers, and not their main threads
    samples: int  # the stacks that it rests on
    seconds: float  # that those stand for, summed over the ranks
    margin: float | None  # of a share, 19 times in 20; null if the samples are too few for shares
    shares: dict[str, float]  # by kind of work, the largest first; they add up to 1
    lines: list[LineShareJson]  # the ten largest


def shares_json(group: TimeGroup) -> TimeSharesJson:
    ranks, margin = [one.rank for one in group.members], group.margin
    return {
        "name": group_name(group),
        "ranks": sorted({one.rank for one in ranks if one.rank is not None}),
        "pids": sorted(one.pid for one in ranks),
        "nodes": sorted({one.node for one in ranks}, key=str),
        "loaders": group.in_loader,
        "samples": group.samples,
        "seconds": round(group.seconds, 3),
        "margin": margin and round(margin, 4),
        "shares": {work: round(share, 4) for work, share in group.shares()},
        "lines": [
            {
                "where": place_text(place),
                "location": location(place),
                "work": work,
                "share": round(share, 4),
            }
            for (work, place), share in group.top_lines()
        ],
    }


def group_name(group: TimeGroup) -> str:
    ranks = [one.rank for one in group.members]
    numbers = [one.rank for one in ranks if one.rank is not None]
    names = [numbered("rank", numbers)] if numbers else []
    if unnumbered := [one for one in ranks if one.rank is None]:
        nodes = abridged((one.node for one in unnumbered if one.node), 2)
        names.append(
            numbered("pid", [one.pid for one in unnumbered]) + f" on {nodes}" * bool(nodes)
        )
    return "loader workers of " * group.in_loader + " and ".join(names)


def heading(group: TimeSharesJson) -> str:
    """ranks 0-3 (212 samples in 5 min, +/-7 points)"""
    margin = group["margin"]
    worth = f"+/-{count(ceil(100 * margin), 'point')}" if margin else "too few for shares"
    time = span(group["seconds"] / len(group["pids"]))
    return f"{group['name']} ({count(group['samples'], 'sample')} in {time}, {worth})"


def shares_text(group: TimeSharesJson) -> str:
    """data 40%, collective 35%, checkpoint 10%"""
    shares = group["shares"].items()
    return ", ".join(f"{work} {share:.0%}" for work, share in shares if share >= _LEAST)


def summary_line(group: TimeSharesJson) -> str:
    return ": ".join(filter(None, (heading(group), shares_text(group))))


def lines_text(group: TimeSharesJson, most: int) -> str:
    """40% __next__, train.py:28; 35% all_reduce, train.py:31"""
    lines = top_lines(group, most)
    repeats = len({line["where"] for line in lines}) < len(lines)  # as a trainer's one line does
    return "; ".join(
        f"{line['share']:.0%} {line['where']}" + f" ({line['work']})" * repeats for line in lines
    )


def top_lines(group: TimeSharesJson, most: int) -> list[LineShareJson]:
    return [line for line in group["lines"][:most] if line["share"] >= _LEAST]


def shortened(groups: Sequence[TimeSharesJson], most: int) -> tuple[list[TimeSharesJson], str]:
    """The groups to show, and a line on the rest. The largest stays, as it shows what is usual."""
    if len(groups) <= most:
        return list(groups), ""
    usual = max(range(len(groups)), key=lambda n: len(groups[n]["pids"]))
    shown = [*groups[: most - 1], groups[max(usual, most - 1)]]
    return shown, f"... and {count(len(groups) - most, 'more group')}; the JSON has them all"
