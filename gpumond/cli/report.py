"""gpumond report: a summary with advice, from recordings, logs, traces and dumps."""

import argparse
import gc
import json
from pathlib import Path

from gpumond.cli.log_options import add_log_arguments, log_options, print_notes, thresholds
from gpumond.history.options import Remarks
from gpumond.history.reader import read_log
from gpumond.model.errors import UserError
from gpumond.report import text
from gpumond.report.document import Json, document
from gpumond.report.files import check_html_path, find_copies
from gpumond.report.flight import with_dumps
from gpumond.report.merge import summarize
from gpumond.report.nodes import InputFile
from gpumond.report.summary import Summary
from gpumond.traces.flight.folder import find_dumps
from gpumond.traces.kernels import read_kernels


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    inputs = "recordings, logs that `analyze` reads, or Flight Recorder dumps or their folder"
    add("files", metavar="FILE", nargs="*", help=inputs)
    add("--json", action="store_true", help="print JSON in place of text")
    add("--html", metavar="FILE", type=Path, help="also write a page that works offline")
    add("--kernels", metavar="FILE", help="add tables from a PyTorch profiler trace (or its .gz)")
    add_log_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if not args.files and not args.kernels:
        raise UserError("name a recording or a log (see gpumond report --help)")
    dumps, logs = find_dumps(args.files)
    copies = find_copies(logs)
    if args.html:
        check_html_path(args.html, [*logs, *dumps, *filter(None, [args.kernels])])
    trace = read_kernels(args.kernels) if args.kernels else None
    if trace and trace.skipped:
        note = f"events left out for want of a name or a duration: {trace.skipped}"
        print_notes(args.kernels, note)
    gc.set_threshold(50_000)  # millions of short-lived rows, with no reference cycles
    summary = _summary(args, logs, copies)
    report = document(summary, trace)
    if dumps:
        report = with_dumps(report, dumps)
    return show(summary, report, args)


def show(summary: Summary, report: Json, args: argparse.Namespace) -> int:
    if args.html:
        from gpumond.report.html import page  # jinja2 takes a while to import

        try:
            args.html.write_text(page(summary, report), encoding="utf-8")
        except OSError as error:
            raise UserError(f"cannot write {args.html}: {error.strerror}") from None
    print(json.dumps(report, indent=2) if args.json else text.full(report))
    return 0


def _summary(args: argparse.Namespace, logs: list[str], copies: dict[str, str]) -> Summary:
    limits = thresholds(args)
    options = log_options(args)
    for path, original in copies.items():
        print_notes(path, f"left out, as a copy of {original}")
    remarks = {path: Remarks() for path in logs if path not in copies}
    inputs = [InputFile(path, *read_log(path, options, each)) for path, each in remarks.items()]
    summary = summarize(inputs, limits)
    for path, each in remarks.items():
        print_notes(path, *each.notes())
    return summary
