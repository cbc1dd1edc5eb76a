"""gpumond analyze: the daemon's detector, run over a file."""

import argparse
import gc
import json

from gpumond.analysis.run.totals import MAX_FINDINGS, analyze
from gpumond.cli.files.options import add_log_arguments, log_options, print_notes
from gpumond.cli.files.progress import progress
from gpumond.cli.files.thresholds import ThresholdChoice
from gpumond.history.options import Remarks
from gpumond.history.reader import read_log
from gpumond.views.analyze import document, text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help = "a log of nvidia-smi, gpustat, DCGM or W&B, or a recording; - is standard input"
    parser.add_argument("file", metavar="FILE", help=help)
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_log_arguments(parser)


def run(args: argparse.Namespace) -> int:
    choice = ThresholdChoice(args)
    remarks = Remarks()
    gc.set_threshold(50_000)  # rows make no reference cycles, so collections only cost time
    with progress([args.file]):
        origin, frames = read_log(args.file, log_options(args), remarks)
        thresholds = choice.of_run([origin])
        for note in choice.notes(origin, thresholds):
            remarks.note(note)
        totals = analyze(frames, thresholds)
    if totals.findings_left_out:
        remarks.note(f"of the findings that have ended, the {MAX_FINDINGS} longest are listed")
    result = document(origin, totals, remarks)
    print_notes(args.file, *remarks.notes())
    print(json.dumps(result, indent=2) if args.json else text(result, remarks.guessed_gpus))
    return 0
