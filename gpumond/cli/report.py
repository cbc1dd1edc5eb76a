"""gpumond report: a summary with advice, from recordings, logs and a PyTorch trace."""

import argparse
import filecmp
import gc
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpumond.cli.log_options import add_log_arguments, log_options, print_notes
from gpumond.daemon import layers
from gpumond.daemon.config import Config
from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from gpumond.history.options import Remarks
from gpumond.history.reader import read_log
from gpumond.model.errors import UserError
from gpumond.report import text
from gpumond.report.document import document
from gpumond.report.merge import summarize
from gpumond.report.nodes import Source
from gpumond.report.summary import Summary
from gpumond.traces.kernels import read_kernels

MAX_FILES = 1000  # all are open at once, and 1024 is the usual limit on that


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", metavar="FILE", nargs="*", help="recordings, or logs that `analyze` reads")
    add("--json", action="store_true", help="print JSON in place of text")
    add("--html", metavar="FILE", type=Path, help="also write a page that works offline")
    add("--kernels", metavar="FILE", help="add tables from a PyTorch profiler trace (or its .gz)")
    add_log_arguments(parser)
    layers.add_flags(parser, Thresholds, "detect.")


def run(args: argparse.Namespace) -> int:
    if not args.files and not args.kernels:
        raise UserError("name a recording or a log (see gpumond report --help)")
    if len(args.files) > MAX_FILES:
        raise UserError(f"a report takes {MAX_FILES} files at most, not {len(args.files)}")
    if args.html:
        _check_target(args.html, [*args.files, *filter(None, [args.kernels])])
    trace = read_kernels(args.kernels) if args.kernels else None
    if trace and trace.skipped:
        _note(args.kernels, f"events left out for want of a name or a duration: {trace.skipped}")
    gc.set_threshold(50_000)  # rows come and go by the million, and make no cycles
    summary = _summary(args)
    report = document(summary, trace)
    if args.html:
        from gpumond.report.html import page  # jinja2 takes a while to import

        try:
            args.html.write_text(page(summary, report), encoding="utf-8")
        except OSError as error:
            raise UserError(f"cannot write {args.html}: {error.strerror}") from None
    print(json.dumps(report, indent=2) if args.json else text.full(report))
    return 0


def _summary(args: argparse.Namespace) -> Summary:
    # Our --interval is not the daemon's.
    thresholds = layers.load(Config, argparse.Namespace(**vars(args) | {"interval": None})).detect
    options = log_options(args)
    remarks = {path: Remarks() for path in _distinct(args.files)}
    sources = [Source(path, *read_log(path, options, each)) for path, each in remarks.items()]
    summary = summarize(sources, lambda: Detector(thresholds))
    for path, each in remarks.items():
        print_notes(path, each)
    return summary


def _distinct(paths: Sequence[str]) -> list[str]:
    """A log may name neither node nor GPU, so that only its bytes give a copy away."""
    kept: dict[object, list[str]] = {}  # by size
    for path in dict.fromkeys(paths):
        alike = kept.setdefault(_size(path), [])
        if twin := next((other for other in alike if _same(path, other)), None):
            _note(path, f"left out, as a copy of {twin}")
        else:
            alike.append(path)
    return [path for alike in kept.values() for path in alike]


def _note(path: str, text: str) -> None:
    remarks = Remarks()
    remarks.note(text)
    print_notes(path, remarks)


def _size(path: str) -> int | None:
    with suppress(OSError):  # the reader says what is wrong
        return Path(path).stat().st_size
    return None


def _same(path: str, other: str) -> bool:
    with suppress(OSError):
        return filecmp.cmp(path, other, shallow=False)
    return False


def _check_target(page: Path, inputs: Sequence[str]) -> None:
    """`--html *.gz`, with the page's name forgotten, must not cost a recording."""
    if _size(str(page.parent)) is None:
        raise UserError(f"cannot write {page}: there is no folder {page.parent}")
    if _size(str(page)) and page.is_file():
        is_input = any(_same(str(page), path) for path in inputs)
        if is_input or page.suffix.lower() not in (".html", ".htm"):
            raise UserError(f"--html would overwrite {page}, which is no page; name a .html file")
