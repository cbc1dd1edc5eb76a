"""gpumond fleet: a period's capacity, use and waste, and its slow and faulty cards."""

import argparse
import json
import time
from pathlib import Path

from gpumond.analysis.fleet.faults import faulty_cards
from gpumond.analysis.fleet.suspects import Suspects
from gpumond.cli.prometheus.options import add_prometheus_arguments, connect, since_seconds
from gpumond.cli.prometheus.period import period, start_before
from gpumond.cli.saving import add_output_arguments, check_folder, save_page, write
from gpumond.history.prometheus.fleet import Fleet
from gpumond.history.runs.files import check_html_path
from gpumond.model.errors import UserError
from gpumond.views.blocks import draw
from gpumond.views.fleet.document import document
from gpumond.views.fleet.sheet import sheet
from gpumond.views.fleet.tables import overview

SINCE, STDOUT = "7d", Path("-")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    first = "the first day, such as 2026-03-01; or a month, or a day and a time (local time)"
    add("--from", dest="first", metavar="DATE", help=first)
    add("--to", dest="last", metavar="DATE", help="the last day, which is included (default: now)")
    add_output_arguments(parser)
    csv = "print CSV in place of text, or also write it to FILE"
    add("--csv", metavar="FILE", nargs="?", type=Path, const=STDOUT, help=csv)
    add("--top", metavar="N", type=int, default=8, help="rows in each table (default: 8)")
    add_prometheus_arguments(parser, since=SINCE)
    parser.set_defaults(since=None)


def run(args: argparse.Namespace) -> int:
    _check(args)
    args.since = SINCE if args.since is None else args.since
    start, end = period(args.first, args.last, round(since_seconds(args)), int(time.time()))
    fleet = Fleet(connect(args), start, end, args.cluster)
    suspects = Suspects(fleet.jobs)
    repeated = suspects.judged(fleet.places(suspects.repeated))
    before = fleet.before(start_before(start, end))
    report = document(fleet, before, faulty_cards(fleet), repeated, suspects.once, args.top)
    tables = overview(report, args.top)
    save_page(args.html, [], tables)
    if args.csv == STDOUT:
        print(sheet(report), end="")
        return 0
    if args.csv:
        write(args.csv, sheet(report), private=False)
    print(json.dumps(report, indent=2) if args.json else draw(tables))
    return 0


def _check(args: argparse.Namespace) -> None:
    if args.top < 1:
        raise UserError("--top: expected 1 or more")
    if args.first is not None and args.since is not None:
        raise UserError("--from and --since both set the start; give one of them")
    if args.csv == STDOUT and args.json:
        raise UserError("--csv and --json would both print; give --csv a file")
    if args.html:
        check_html_path(args.html, [])
    if args.csv:
        check_folder(args.csv)
    if args.csv and args.html and args.csv.resolve() == args.html.resolve():
        raise UserError("--csv and --html name the same file")
