"""The flags of the commands that read logs."""

import argparse
import re
import sys
from collections.abc import Callable
from dataclasses import fields
from typing import TypeVar

from gpumond.daemon import layers
from gpumond.detect.thresholds import Thresholds
from gpumond.history.options import MAX_GPUS, LogOptions
from gpumond.model.errors import UserError
from gpumond.model.settings import duration, number, whole_number
from gpumond.model.text import gpu_names, printable

T = TypeVar("T")


def add_log_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what a log does not say itself").add_argument
    help = "the columns of a log with no header, as they were given to --query-gpu"
    add("--columns", metavar="NAMES", type=_columns, default=(), help=help)
    help = "the GPUs of one job, such as 0,1 or 4-7; once for each job (default: all are one)"
    add("--group", dest="groups", metavar="GPUS", type=_flag(_group), action="append", help=help)
    parser.set_defaults(groups=[])
    help = "the GPUs' power limit in watts, where the log has none"
    add("--power-limit", metavar="W", type=_flag(_watts), help=help)
    help = "the time between two readings of a GPU, in place of the log's times"
    add("--interval", metavar="DURATION", type=_flag(duration("1ms", "1h")), help=help)
    help = "how many GPUs take turns, where no column tells them apart"
    add("--gpus", metavar="N", type=_flag(whole_number(1, MAX_GPUS)), help=help)
    add("--date-order", choices=["dmy", "mdy"], help="how to read a date such as 03/04/2026")
    add("--node", metavar="NAME", help="the node that the log is of, or to pick from several")
    layers.add_flags(parser, Thresholds, "detect.")


def log_options(args: argparse.Namespace) -> LogOptions:
    named = [index for group in args.groups for index in group]
    if twice := {index for index in named if named.count(index) > 1}:
        raise UserError(f"more than one --group has {gpu_names(twice)}")
    return LogOptions(**{field.name: getattr(args, field.name) for field in fields(LogOptions)})


def print_notes(path: str, *notes: str) -> None:
    for note in notes:
        print(printable(f"gpumond: {path}: note: {note}"), file=sys.stderr)


def _flag(parse: Callable[[str], T]) -> Callable[[str], T]:
    def checked(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}, not {text[:80]!r}") from None

    return checked


def _columns(text: str) -> tuple[str, ...]:
    return tuple(title.strip() for title in text.removeprefix("--query-gpu=").split(","))


def _group(text: str) -> frozenset[int]:
    indexes: set[int] = set()
    for item in text.split(","):
        match = re.fullmatch(r" *([0-9]{1,3})(?:-([0-9]{1,3}))? *", item)
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise ValueError("expected GPU indexes such as 0,1 or 4-7")
        indexes.update(span)
    return frozenset(indexes)


def _watts(text: str) -> float:
    return number(1, 5000)(text.rstrip("Ww "))
