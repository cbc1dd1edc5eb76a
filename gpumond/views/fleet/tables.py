"""The fleet's report as tables, which the text and the page both show."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import groupby
from typing import Any

from gpumond.analysis.fleet.faults import FaultyCardJson, is_grave
from gpumond.analysis.fleet.suspects import is_the_machine
from gpumond.model.grouping import grouped
from gpumond.model.shares import STATES
from gpumond.model.text import abridged, count, gpu_names, moment, printable, span
from gpumond.model.workload import is_workload
from gpumond.model.xids import explain
from gpumond.views.blocks import SIMULATED, Overview, Row, Table
from gpumond.wording.figures import percent
from gpumond.wording.terminal import optional

Json = Mapping[str, Any]

_WAITING = {"turns": "ranks take turns", "port": "a network port is faulty"}
_GPUS = "GPUs"
_TERMS = (
    "Waiting: a kernel ran, but only to wait for another GPU (an estimate). Idle: no kernel ran. "
    "Unknown: not observed. Wasted: waiting or idle. A dash is a figure that was not measured."
)


def overview(report: Json, top: int) -> Overview:
    """`top` is the number of rows in each table."""
    clusters = ", ".join(report["clusters"])
    title = f"{count(report['nodes'], 'node')}{clusters and f' of {clusters}'}, {_period(report)}"
    sentences = [f"{SIMULATED}."] * report["simulated"] + report["notes"]
    tables = [_totals(report)]
    if report["total"]["jobs"]:
        labels = ("account",) if _only_workloads(report) else ("partition", "account", "user")
        tables += [_groups(report, label, top) for label in labels]
        tables += [_jobs(report, top), _suspects(report, top)]
    else:
        sentences.append("No job's time was recorded, so waste cannot be judged.")
    return Overview(title, sentences, [*tables, _cards(report, top)])


def _only_workloads(report: Json) -> bool:
    """Those have a namespace for an account, and neither a user nor a partition."""
    named = (row[label] for label in ("user", "partition") for row in report[f"{label}s"])
    return not any(named) and {is_workload(job["job_id"]) for job in report["jobs"]} == {True}


def _period(period: Json) -> str:
    start, end = period["start"], period["end"]
    return f"{span(end - start)} from {moment(start)} to {moment(end)}"


def _totals(report: Json) -> Table:
    previous = report["previous"]
    columns = [_figures(period) for period in (report, previous) if period]
    rows = []
    for own in zip(*columns, strict=True):
        (title, now, words), values = own[0], [value for _, value, _ in own]
        cells = [title, *(optional(words, value) for value in values)]
        if previous and words is percent:
            cells.append(_points(now, values[1]))
        elif previous:
            cells.append(_change(now, values[1], 1 if title == _GPUS else _length_ratio(report)))
        rows.append(cells)
    header = ["Capacity and use", "This period", *["Before", "Change"] * bool(previous)]
    notes = [f"Before: {_period(previous)}."] if previous else []
    if previous and _length_ratio(report) != 1:
        notes.append("The periods differ in length, so hours, energy and jobs change per day.")
    return Table("totals", "Capacity and use", header, rows, [*notes, _TERMS])


def _figures(period: Json) -> Iterator[tuple[str, float | None, Callable[[float], str]]]:
    whole, total = period["capacity"], period["total"]
    counted = total["jobs"] or whole["allocated_ratio"] is not None
    held = total["allocated_seconds"] if counted else None
    wasted = total["wasted_seconds"]
    share = wasted / held if held and wasted is not None else None
    yield _GPUS, whole["gpus"], str
    yield "Capacity, GPU-hours", whole["capacity_seconds"], _hours
    yield "Down or no data, GPU-hours", whole["unseen_seconds"], _hours
    yield "Held by jobs, GPU-hours", held, _hours
    yield "Held, of the capacity", whole["allocated_ratio"], percent
    yield "Wasted, GPU-hours", wasted, _hours
    yield "Wasted, of the time held", share, percent
    yield "FLOP utilization while held", total["flops_ratio"], percent
    yield "Energy of all GPUs, kWh", whole["gpu_energy_joules"], _kwh
    yield "Energy while held, kWh", total["energy_joules"], _kwh
    yield "Jobs", total["jobs"] if counted else None, str


def _groups(report: Json, label: str, top: int) -> Table:
    groups, previous = report[f"{label}s"], report["previous"]
    named = [(_in_cluster(report, row, row[label] or "(not given)"), row) for row in groups[:top]]
    word = "namespace" if _only_workloads(report) else label
    if word in ("user", "namespace"):
        held = previous and previous["total"]["allocated_seconds"]
        named.append(("all", report["total"] | {"previous_allocated_seconds": held}))
    header = [f"GPU-hours by {word}", "Jobs", "Held", *["Change"] * bool(previous)]
    header += [*map(str.title, STATES), "Wasted", "kWh", "FLOP"]
    rows = [[name, *_group_cells(report, row)] for name, row in named]
    return Table(f"{label}s", f"{word.title()}s", header, rows, _more(groups, top, word))


def _group_cells(report: Json, row: Json) -> Iterator[str | None]:
    held = row["allocated_seconds"]
    yield from (str(row["jobs"]), _hours(held))
    if report["previous"]:
        yield _change(held, row["previous_allocated_seconds"], _length_ratio(report))
    yield from (optional(_hours, row[f"{state}_seconds"]) for state in STATES)
    yield _waste(row)
    yield optional(_kwh, row["energy_joules"])
    yield optional(percent, row["flops_ratio"])


def _jobs(report: Json, top: int) -> Table:
    owner, title = ("account", "Namespace") if _only_workloads(report) else ("user", "User")
    rows = [
        [
            _in_cluster(report, job, job["alias"] or job["job_id"])
            + ("" if job["scheduled"] else f" on {job['nodes'][0]}"),
            job[owner] or "-",
            _hours(job["allocated_seconds"]),
            _waste(job),
            _finding(job["finding"]) or "-",
        ]
        for job in report["jobs"][:top]
    ]
    unseen = report["total"]["wasted_seconds"] is None
    none = "No job's time was observed." if unseen else "No job was seen idle or waiting."
    header = ["Jobs that wasted most", title, "Held", "Wasted", "Main finding"]
    return Table("jobs", "Jobs", header, rows, [none] * (not rows))


def _finding(finding: Json | None) -> str | None:
    if not finding:
        return None
    on_node = grouped((gpu["node"], gpu["index"]) for gpu in finding["suspects"])
    where = [f"{node} {gpu_names(indexes)}" for node, indexes in on_node.items()]
    if len(where) > 1:
        where = [f"GPUs of {len(where)} nodes"]
    cause = finding["host_cause"] or finding["cause"]
    text = ", ".join([finding["kind"] + (f" ({cause})" if cause else ""), *where])
    if finding["kind"] == "waiting":
        return f"{text}: {_WAITING.get(finding['cause'], 'no suspect')}"
    machine = is_the_machine(finding["kind"], finding["severity"], finding["cause"])
    return f"{text}: the machine" if machine else text


def _suspects(report: Json, top: int) -> Table:
    suspects, once = report["suspects"], report["one_time_suspects"]
    # A card to replace is never cut off.
    shown = suspects[: max(top, sum(gpu["verdict"] == "hardware" for gpu in suspects))]
    rows = [
        [
            _place(report, gpu),
            gpu["serial"] or gpu["uuid"],
            f"{gpu['suspect_jobs']} of {gpu['jobs']}",
            optional(str, gpu["users"]),
            gpu["verdict"],
        ]
        for gpu in shown
    ]
    notes = [
        printable(f"{abridged(_place(report, gpu) for gpu in own)}: {reason}")
        for reason, own in groupby(shown, lambda gpu: gpu["reason"])
    ] or ["No GPU was named the suspect in more than one job."]
    notes += _more(suspects, len(shown), "GPU")
    if once:
        notes.append(f"Left out: {count(once, 'GPU')} named by one job only.")
    owners = "Namespaces" if _only_workloads(report) else "Users"
    header = ["Suspect in job after job", "Serial", "Jobs", owners, "Verdict"]
    return Table("suspects", "Slow cards", header, rows, notes)


def _cards(report: Json, top: int) -> Table:
    cards = report["cards"]
    shown = cards[: max(top, sum(map(is_grave, cards)))]
    codes = sorted({one["xid"] for card in shown for one in card["xids"]})
    doubt = " A program can also raise it on a healthy card."
    notes = [f"XID {n}: {explain(n).meaning}.{doubt * explain(n).provokable}" for n in codes]
    notes += _more(cards, len(shown), "card")
    header = ["Faults by serial", "Last seen in", "Latest", "Uncorrected", "Corrected", "Remaps"]
    rows = [_card(report, card) for card in shown]
    terms = "Uncorrected and Corrected count ECC errors, and Remaps count rows of memory."
    notes.insert(0, terms if rows else "Prometheus has no fault of a card in this period.")
    return Table("cards", "Faulty cards", [*header, "Faults"], rows, notes)


def _card(report: Json, card: FaultyCardJson) -> Row:
    xids = [f"XID {one['xid']}" + f" x{one['count']}" * (one["count"] > 1) for one in card["xids"]]
    faults = ", ".join(xids + card["findings"]) or "-"
    if set(card["fault_nodes"]) - {card["node"]}:
        faults += f" (on {abridged(card['fault_nodes'])})"
    counts = card["ecc_uncorrected_errors"], card["ecc_corrected_errors"], card["remapped_rows"]
    return [
        card["serial"] or card["uuid"],
        _place(report, card) + ("" if card["present"] else ", then gone"),
        optional(lambda time: f"{datetime.fromtimestamp(time):%Y-%m-%d}", card["last_fault"]),
        *(optional(str, number) for number in counts),
        faults,
    ]


def _place(report: Json, gpu: Json) -> str:
    return _in_cluster(report, gpu, f"{gpu['node']} GPU {gpu['index']}")


def _in_cluster(report: Json, row: Json, name: str) -> str:
    return f"{name} ({row['cluster']})" if len(report["clusters"]) > 1 and row["cluster"] else name


def _amount(number: float) -> str:
    return f"{number:.2g}" if 0.001 <= number < 1 else f"{number:,.1f}"


def _hours(seconds: float) -> str:
    return _amount(seconds / 3600)


def _kwh(joules: float) -> str:
    return _amount(joules / 3.6e6)


def _length_ratio(report: Json) -> float:
    """Of this period to the one before."""
    before = report["previous"] or report
    return float((report["end"] - report["start"]) / (before["end"] - before["start"]))


def _change(now: float | None, before: float | None, length_ratio: float) -> str | None:
    if now is None or before is None:
        return None
    if not before:
        return "new" if now else "+0%"
    return f"{round(100 * (now / (before * length_ratio) - 1)):+}%"


def _points(now: float | None, before: float | None) -> str | None:
    if now is None or before is None:
        return None
    points = round(100 * (now - before))
    return f"{points:+} point{'s' * (abs(points) != 1)}"


def _waste(row: Json) -> str | None:
    seconds = row["wasted_seconds"]
    return optional(lambda n: f"{_hours(n)} ({n / row['allocated_seconds']:.0%})", seconds)


def _more(rows: Sequence[Json], shown: int, noun: str) -> list[str]:
    left = len(rows) - shown
    return [f"{count(left, f'more {noun}')}: see --top, --csv or --json"] * (left > 0)
