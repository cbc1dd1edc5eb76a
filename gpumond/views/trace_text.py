"""The tables of ranks, operators and launches, for the text and the page."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from gpumond.model.text import size
from gpumond.traces.split import PARTS
from gpumond.views.formatting import TRACE_FIGURES, Json, Table, brief_time, trace_cells

PAGE_ROWS = 1000
EXTREMES = 4  # ranks shown from each end, of more than fit on a screen
RANK_HEADER = "Compute", "Communication", "Data loading", "Idle", "In collectives"
LAUNCH_HEADER = "Start", "Duration", "Grid", "Block", "Stream", "Bytes", "Rank", "Launch"
_BARS = "compute", "communication", "loading", "idle"


def tables(report: Json) -> Iterator[Table]:
    """For the page."""
    if report.get("trace_ranks"):
        yield rank_table(report, PAGE_ROWS)
    if rows := report.get("operators"):
        cells = [[*trace_cells(row), row["name"]] for row in rows[:PAGE_ROWS]]
        header = *TRACE_FIGURES, "Operator"
        yield Table("operators", "Host operators", header, cells, _more(rows), len(TRACE_FIGURES))
    if rows := report.get("launches"):
        cells = list(map(launch_cells, rows[:PAGE_ROWS]))
        last = len(LAUNCH_HEADER) - 1
        yield Table("launches", "Launches in order", LAUNCH_HEADER, cells, _more(rows), last)


def rank_table(report: Json, limit: int) -> Table:
    """Past the limit: the ranks with least and most time in collectives, and the rest's mean."""
    ranks, late = report["trace_ranks"]["ranks"], report["trace_ranks"]["stragglers"]
    notes, rest = list(report["trace_ranks"]["notes"]), []
    if len(ranks) > limit:
        order = sorted(ranks, key=lambda r: (r["collective_seconds"] / r["seconds"], -_idle(r)))
        rest = order[EXTREMES:-EXTREMES]
        ranks = sorted(order[:EXTREMES] + order[-EXTREMES:], key=lambda rank: rank["rank"])
        notes.insert(0, "These ranks spend least and most time in collectives; --json lists all.")
    repeated = len({rank["rank"] for rank in ranks}) < len(ranks)
    rows = [[_label(rank, repeated), *_rank_cells([rank])] for rank in ranks]
    if rest:
        rows.append([f"mean of {len(rest)} more", *_rank_cells(rest)])
    if any(rank["collective_seconds"] for rank in ranks):
        notes.insert(0, "Communication is the time in collectives that no compute overlaps.")
    stepped = any(rank["steps"] for rank in ranks)
    return Table(
        "ranks",
        "Steps of each rank",
        ("Rank", "Steps", "Step time" if stepped else "Time", *RANK_HEADER),
        rows,
        " ".join(notes),
        shares=[
            {
                bar: r[f"{part}_seconds"] / r["seconds"]
                for bar, part in zip(_BARS, PARTS, strict=True)
            }
            for r in (() if rest else ranks)
        ],
        marked=[n for n, rank in enumerate(ranks) if rank["rank"] in late],
    )


def launch_cells(launch: Json) -> list[str | None]:
    return [
        f"{launch['start_seconds'] * 1e3:.3f} ms",
        brief_time(launch["seconds"]),
        *(
            f"({' '.join(map(str, launch[key]))})" if launch[key] else None
            for key in ("grid", "block")
        ),
        None if launch["stream"] is None else str(launch["stream"]),
        None if launch["bytes"] is None else size(launch["bytes"]),
        None if launch["rank"] is None else str(launch["rank"]),
        launch["name"],
    ]


def _label(rank: Json, repeated: bool) -> str:
    gpu = "" if rank["device"] is None else f", GPU {rank['device']}"
    return str(rank["rank"]) + (f" ({Path(rank['file']).name}{gpu})" if repeated else "")


def _idle(rank: Json) -> float:
    return float(rank["idle_seconds"] / rank["seconds"])


def _rank_cells(ranks: Sequence[Json]) -> list[str | None]:
    """For one step, on average."""
    whole, *parts = (
        fmean(rank[key] / (rank["steps"] or 1) for rank in ranks)
        for key in ("seconds", *(f"{part}_seconds" for part in PARTS), "collective_seconds")
    )
    steps = {rank["steps"] for rank in ranks}
    return [
        str(ranks[0]["steps"]) if len(steps) == 1 and None not in steps else None,
        brief_time(whole),
        *(f"{part / whole:<4.0%} {part * 1e3:.{1 if whole >= 0.01 else 3}f} ms" for part in parts),
    ]


def _more(rows: Sequence[Json]) -> str:
    return f"And {len(rows) - PAGE_ROWS} more, which `--json` lists." if rows[PAGE_ROWS:] else ""
