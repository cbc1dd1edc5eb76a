"""gpumond fleet: GPU-hours by user and account, the jobs that wasted most, and slow cards."""

import argparse
import json
import time

from gpumond.analysis.fleet.suspects import Suspects
from gpumond.cli.prometheus_options import add_prometheus_arguments, connect, since_seconds
from gpumond.history.prometheus.fleet import FleetReader
from gpumond.model.errors import UserError
from gpumond.views import fleet as fleet_text
from gpumond.views.fleet_document import document


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print JSON in place of text")
    add("--top", metavar="N", type=int, default=8, help="rows in each table (default: 8)")
    add_prometheus_arguments(parser, since="7d")


def run(args: argparse.Namespace) -> int:
    if args.top < 1:
        raise UserError("--top: expected 1 or more")
    seconds, end = round(since_seconds(args)), int(time.time())
    reader = FleetReader(connect(args), end - seconds, end, args.cluster)
    fleet = reader.read()
    suspects = Suspects(fleet.jobs)
    repeated = suspects.judged(reader.places(suspects.repeated))
    report = document(fleet, repeated, suspects.once, args.top)
    print(json.dumps(report, indent=2) if args.json else fleet_text.full(report, args.top))
    return 0
