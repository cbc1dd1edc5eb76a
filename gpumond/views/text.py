"""A report for a terminal."""

from collections.abc import Iterator

from gpumond.analysis.run.summary import Summary
from gpumond.model.finding import HELD_UP
from gpumond.model.text import count, energy, printable, size
from gpumond.traces.kernels import TraceSummary
from gpumond.views import formatting, trace_text
from gpumond.views.document import Json, document
from gpumond.wording.split import shares
from gpumond.wording.terminal import describe_finding, not_judged, paragraph, table

BRIEF_ITEMS = 3
TRACE_ROWS, NAME_LENGTH = 15, 70
RANK_ROWS = 16  # more would push the verdict off a screen


def brief(summary: Summary, trace: TraceSummary | None = None) -> str:
    """The few lines that end a profiled run."""
    report = document(summary, trace)
    lines = [*_head(report, BRIEF_ITEMS), *_advice(report, BRIEF_ITEMS)]
    # The advice already covers hangs, imbalances and idle GPUs.
    covered = (*HELD_UP, "idle_allocation") if report["advice"] else ()
    findings = {f["kind"]: f for f in report["findings"] if f["kind"] not in covered}
    lines += [describe_finding(f, formatting.when(report, f)) for f in findings.values()]
    return "\n".join([*lines, *not_judged(report["unchecked"])])


def full(report: Json) -> str:
    sections = ["\n".join(_head(report)), *_advice(report)]
    sections += [describe_finding(f, formatting.when(report, f)) for f in report["findings"]]
    if report["findings_left_out"]:
        sections.append(f"Left out: {count(report['findings_left_out'], 'shorter finding')}.")
    sections += not_judged(report["unchecked"])
    return "\n\n".join([*sections, *_tables(report), *_ranks(report), *_trace_tables(report)])


def _head(report: Json, limit: int | None = None) -> Iterator[str]:
    if report["simulated"]:
        yield f"{formatting.SIMULATED}."
    yield printable(f"{report['verdict']['text']}.")
    yield from (paragraph(f"- {reason}") for reason in report["verdict"]["reasons"])
    if report["gpus"]:
        total = report["total"]
        yield paragraph(formatting.scope(report))
        facts = [f"{state} {share:.0%}" for state, share in shares(total).items()]
        facts += (f"{name} {value}" for name, value in formatting.total_pace(report).items())
        if total["energy_joules"] is not None:
            facts.append(f"energy {energy(total['energy_joules'])}")
        if total["peak_memory_bytes"] is not None:
            facts.append(f"peak memory {size(total['peak_memory_bytes'])}")
        if facts:
            yield paragraph(", ".join(facts))
        changes = report["pace_changes"]
        yield from (paragraph(formatting.pace_line(report, one)) for one in changes[:limit])
        if limit and len(changes) > limit:
            yield paragraph("The pace changed again later: `gpumond report` lists when.")
        yield from map(paragraph, formatting.total_notes(report))
    yield from map(paragraph, formatting.job_lines(report))


def _advice(report: Json, limit: int | None = None) -> Iterator[str]:
    for rank, advice in enumerate(report["advice"][:limit], 1):
        title = printable(f"{rank}. {advice['title']} ({formatting.stake(report, advice)})")
        action = paragraph(f"Next: {advice['action']}")
        yield "\n".join([title, paragraph(advice["evidence"]), action])


def _tables(report: Json) -> Iterator[str]:
    columns, gpus = formatting.FigureColumns(report), report["gpus"]
    header, cells = columns.header, columns.cells
    if gpus:
        rows = [
            [formatting.gpu_label(report, gpu), *cells(gpu), _mark(gpu["suspect"])] for gpu in gpus
        ]
        if len(gpus) > 1:
            rows.append(["all", *cells(report["total"]), ""])
        notes = (note for note in columns.notes if note not in formatting.total_notes(report))
        yield "\n".join([table(["GPU", *header, ""], rows), *notes])
    if report["phases"]:
        rows = [
            [formatting.phase_label(phase), label, *cells(figures)]
            for phase in report["phases"]
            for label, figures in formatting.phase_rows(report, phase)
        ]
        yield table(["Phase", "GPU", *header], rows)


def _mark(suspect: bool) -> str:
    return "<- suspect" * suspect


def _ranks(report: Json) -> Iterator[str]:
    if report.get("trace_ranks"):
        ranks = trace_text.rank_table(report, RANK_ROWS)
        rows = [[*row, _mark(n in ranks.marked)] for n, row in enumerate(ranks.rows)]
        lines = table([*ranks.header, ""], rows) if rows else ""
        yield f"{lines}\n{paragraph(ranks.note)}".strip("\n")


def _trace_tables(report: Json) -> Iterator[str]:
    titles = formatting.TRACE_TABLES | {"operators": "Host operators (own time)"}
    for name, rows in {**(report["trace"] or {}), "operators": report.get("operators")}.items():
        if rows:
            shown = (
                [*formatting.trace_cells(row), _short(row["name"])] for row in rows[:TRACE_ROWS]
            )
            text = table([*formatting.TRACE_FIGURES, titles[name]], shown)
            more = len(rows) - TRACE_ROWS
            yield text + (f"\nand {more} more, which --json lists" if more > 0 else "")
    if launches := report.get("launches"):
        cells = (
            trace_text.launch_cells(each | {"name": _short(each["name"])}) for each in launches
        )
        yield table(trace_text.LAUNCH_HEADER, cells)
    elif launches is not None:
        yield "No launches to list: that takes a trace with CUDA events."


def _short(name: str) -> str:
    name = name.removeprefix("void ").replace("at::native::", "")
    return name if len(name) <= NAME_LENGTH else name[: NAME_LENGTH - 3] + "..."
