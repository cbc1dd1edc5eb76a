"""gpumond report: a summary with advice, from recordings, logs, traces and dumps.

A report on one log must start quickly, so whatever else a report may need is imported on use.
"""

import argparse
import gc
import json
from collections.abc import Sequence

from gpumond.cli import saving
from gpumond.cli.files.inputs import Inputs, sort_inputs
from gpumond.cli.files.options import add_log_arguments, log_options, print_notes
from gpumond.cli.files.reading import Reader
from gpumond.history.runs.files import check_html_path
from gpumond.model.errors import UserError
from gpumond.views.blocks import draw
from gpumond.views.report import text
from gpumond.views.report.document import Named, Reported


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    inputs = "recordings, logs that `analyze` reads, traces, Flight Recorder dumps, or their folder"
    add("files", metavar="FILE", nargs="*", help=inputs)
    saving.add_output_arguments(parser)
    saving.add_speedscope_argument(parser)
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
    reader = Reader(options, args)
    sides = [sort_inputs(files, traces, options) for files, traces in _sides(args)]
    _check(args, sides)
    gc.set_threshold(50_000)  # millions of short-lived rows, with no reference cycles
    found = [reader.runs(side) for side in sides]
    for note in reader.notes:
        print_notes(*note)
    named = _compare(*_two_runs(found), args) if args.compare else _show(found[0], args)
    if args.speedscope:
        groups = [(name, group) for name, summary, _ in named for group in summary.time_groups()]
        saving.save_speedscope(args.speedscope, groups)
    return 0


def _show(runs: Sequence[Reported], args: argparse.Namespace) -> list[Named]:
    if len(runs) == 1:
        named, report = [runs[0].named(None)], runs[0].report
        saving.save_page(args.html, named)
        print(json.dumps(report, indent=2) if args.json else text.full(report))
        return named
    from gpumond.views.report import several

    named = [run.named(f"Run {number}") for number, run in enumerate(runs, 1)]
    saving.save_page(args.html, named, several.overview(runs))
    print(json.dumps(several.document(runs), indent=2) if args.json else several.full(runs))
    return named


def _compare(before: Reported, after: Reported, args: argparse.Namespace) -> list[Named]:
    from gpumond.views.report import compare

    result = compare.comparison(before.json(), after.json())
    overview = compare.overview(result)
    named = [before.named("Before"), after.named("After")]
    saving.save_page(args.html, named, overview)
    print(json.dumps(result, indent=2) if args.json else draw(overview))
    return named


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
    if args.speedscope:
        saving.check_speedscope_path(args.speedscope)
        if args.html and args.html.resolve() == args.speedscope.resolve():
            raise UserError("--html and --speedscope name the same file")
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
