"""gpumond analyze: the daemon's detector, run over a file."""

import argparse
import gc
import json
import time
from typing import Any

from gpumond.analysis.run.totals import analyze
from gpumond.cli.log_options import add_log_arguments, log_options, print_notes
from gpumond.cli.progress import progress
from gpumond.cli.thresholds import ThresholdChoice
from gpumond.history.options import Remarks
from gpumond.history.reader import read_log
from gpumond.model.text import count, printable, size, span
from gpumond.wording.split import BUSY_NOTE, columns, shares
from gpumond.wording.terminal import conclusions, describe_finding, table

Json = dict[str, Any]

_HEADER = "GPU Model Samples Util Power Peak Limit Memory"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        metavar="FILE",
        help="a log of nvidia-smi, gpustat, DCGM or W&B, or a recording; - is standard input",
    )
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
        result = analyze(origin, frames, thresholds, remarks)
    print_notes(args.file, *remarks.notes())
    print(json.dumps(result, indent=2) if args.json else _text(result, remarks.guessed_gpus))
    return 0


def _text(result: Json, guessed_gpus: bool) -> str:
    title = [
        result["simulated"] and "SIMULATED",
        result["node"],
        count(len(result["gpus"]), "GPU") + " (a guess)" * guessed_gpus,
        f"{span(result['seconds'])} from {_moment(result, result['start'])}",
    ]
    findings = [describe_finding(f, _when(result, f)) for f in result["findings"]]
    sections = [
        printable(", ".join(filter(None, title))),
        _table(result["gpus"]),
        *conclusions(findings, result["unchecked"]),
    ]
    return "\n\n".join(sections)


def _table(gpus: list[Json]) -> str:
    states = columns(gpus)
    header = *_HEADER.split(), *map(str.title, states), "Dropped"
    text = table(header, (_row(gpu, states) for gpu in gpus))
    return f"{text}\n{BUSY_NOTE}" if "busy" in states else text


def _row(gpu: Json, states: list[str]) -> list[object]:
    def show(key: str, form: str) -> str | None:
        return None if gpu[key] is None else form.format(gpu[key])

    ratios = shares(gpu)
    return [
        gpu["index"],
        gpu["model"],
        gpu["samples"],
        show("mean_utilization_ratio", "{:.0%}"),
        *(show(f"{key}_watts", "{:.0f} W") for key in ("mean_power", "peak_power", "power_limit")),
        None if gpu["peak_memory_bytes"] is None else size(gpu["peak_memory_bytes"]),
        *(f"{ratios[state]:.0%}" if state in ratios else None for state in states),
        sum(gpu["rejected"].values()),
    ]


def _when(result: Json, finding: Json) -> str:
    end = "the end" if finding["end"] is None else _moment(result, finding["end"])
    return f"from {_moment(result, finding['start'])} to {end}"


def _moment(result: Json, seconds: float) -> str:
    if result["dated"]:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{second:02}"
