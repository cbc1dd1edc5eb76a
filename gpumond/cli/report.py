"""gpumond report: a summary with advice, from recordings, logs, traces and dumps."""

import argparse
import gc
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpumond.analysis.run.summary import Summary
from gpumond.cli.inputs import Inputs, sort_inputs
from gpumond.cli.log_options import add_log_arguments, log_options, print_notes
from gpumond.cli.reading import Reader
from gpumond.cli.thresholds import ThresholdChoice
from gpumond.history.runs.files import check_html_path
from gpumond.model.errors import UserError
from gpumond.views import compare, several, text
from gpumond.views.blocks import Overview
from gpumond.views.schema import ReportJson
from gpumond.views.several import Reported


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    inputs = "recordings, logs that `analyze` reads, traces, Flight Recorder dumps, or their folder"
    add("files", metavar="FILE", nargs="*", help=inputs)
    add("--json", action="store_true", help="print JSON in place of text")
    add("--html", metavar="FILE", type=Path, help="also write a page that works offline")
    trace = "a trace, even from a pipe; may be repeated"
    add("--kernels", metavar="FILE", action="append", default=[], help=trace)
    add("--launches", action="store_true", help="list the traces' launches in order")
    add("--compare", action="store_true", help="show what changed: --compare BEFORE AFTER")
    add("--merge", action="store_true", help="take all files for one run, even if they seem not")
    add_log_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if not args.files and not args.kernels:
        raise UserError("name a recording, a log, a trace or a folder (see gpumond report --help)")
    options = log_options(args)
    reader = Reader(options, ThresholdChoice(args), args.merge, args.launches, args.compare)
    sides = [sort_inputs(files, traces, options) for files, traces in _sides(args)]
    _check(args, sides)
    gc.set_threshold(50_000)  # millions of short-lived rows, with no reference cycles
    found = [reader.runs(side) for side in sides]
    for note in reader.notes:
        print_notes(*note)
    if args.compare:
        before, after = _two_runs(found)
        result = compare.comparison(before.json(), after.json())
        overview = compare.overview(result)
        _write_page(args.html, {"Before": before, "After": after}, overview)
        print(json.dumps(result, indent=2) if args.json else text.draw([overview]))
    elif (runs := found[0])[1:]:
        named = {f"Run {number}": run for number, run in enumerate(runs, 1)}
        _write_page(args.html, named, several.overview(runs))
        print(json.dumps(several.document(runs), indent=2) if args.json else several.full(runs))
    else:
        show(runs[0].summary, runs[0].report, args)
    return 0


def _sides(args: argparse.Namespace) -> list[tuple[list[str], list[str]]]:
    """Files and traces: of BEFORE and of AFTER where the two are named, and else all together."""
    files, traces = args.files, args.kernels
    if not args.compare or len(files or traces) != 2:
        return [(files, traces)]
    if len(traces) not in (0, 2):
        raise UserError("with --compare, give --kernels twice: for BEFORE, and then for AFTER")
    return [(files[n : n + 1], traces[n : n + 1]) for n in (0, 1)]


def _check(args: argparse.Namespace, sides: Sequence[Inputs]) -> None:
    if args.html:
        check_html_path(args.html, [path for side in sides for path in side.paths()])
    if args.launches and not any(side.traces or any(side.logs.values()) for side in sides):
        raise UserError("--launches needs a trace, such as `gpumond profile --trace` leaves")


def _two_runs(found: Sequence[Sequence[Reported]]) -> tuple[Reported, Reported]:
    runs = [run for side in found for run in side]
    if len(runs) == 2:
        return runs[0], runs[1]
    if len(found) == 1:
        raise UserError(
            f"--compare needs two runs, and these files hold {len(runs)}; name BEFORE and AFTER, "
            "each a file or a folder"
        )
    name, side = ("BEFORE", found[0]) if found[0][1:] else ("AFTER", found[1])
    raise UserError(
        f"{name} holds {len(side)} separate runs, such as {side[0].files[0]} and "
        f"{side[1].files[0]}; name one run's file, or a folder that holds only its files"
    )


def show(summary: Summary, report: ReportJson, args: argparse.Namespace) -> int:
    if args.html:
        from gpumond.views.html import page  # jinja2 takes a while to import

        _write(args.html, page(summary, report))
    print(json.dumps(report, indent=2) if args.json else text.full(report))
    return 0


def _write_page(path: Path | None, runs: Mapping[str, Reported], overview: Overview) -> None:
    if path:
        from gpumond.views.html import page_of_runs

        named = [(name, run.summary, run.report) for name, run in runs.items()]
        _write(path, page_of_runs(named, overview))


def _write(path: Path, page: str) -> None:
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
