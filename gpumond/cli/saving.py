"""Checks and writes the files that a command saves: pages, spreadsheets and stacks."""

import argparse
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from stat import S_ISREG
from typing import TYPE_CHECKING

from gpumond.analysis.stack_time.groups import TimeGroup
from gpumond.model.errors import UserError
from gpumond.views.blocks import Overview

if TYPE_CHECKING:
    from gpumond.views.report.document import Named


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print JSON in place of text")
    add("--html", metavar="FILE", type=Path, help="also write a page that works offline")


def add_speedscope_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--speedscope", metavar="FILE", type=Path, help="also save the stacks for speedscope"
    )


def check_folder(path: Path) -> None:
    if not path.parent.is_dir():
        raise UserError(f"cannot write {path}: there is no folder {path.parent}")


def check_speedscope_path(path: Path) -> None:
    """It replaces only a file of its own kind, which no input is."""
    from gpumond.views.speedscope import SCHEMA

    start = json.dumps({"$schema": SCHEMA}).removesuffix("}").encode()
    with suppress(OSError):  # writing reports the error
        check_folder(path)
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(start)) not in (start, b""):
                    raise UserError(f"--speedscope would overwrite {path}; name a new file")


def save_speedscope(path: Path, groups: Sequence[tuple[str | None, TimeGroup]]) -> None:
    from gpumond.views.speedscope import speedscope

    if not (groups := [(run, group) for run, group in groups if group.seconds]):
        raise UserError(f"{path} was not written, as there are no Python stacks")
    write(path, json.dumps(speedscope(groups)), private=True)


def save_page(path: Path | None, runs: Sequence["Named"], overview: Overview | None = None) -> None:
    if path:
        from gpumond.views.page import html  # jinja2 takes a while to import

        has_stacks = any(report["time_shares"] for _, _, report in runs)
        write(path, html.page(runs, overview), private=has_stacks)


def write(path: Path, text: str, private: bool) -> None:
    """Stacks hold the paths of their owner's code, so a file that has any is private."""
    opener = partial(os.open, mode=0o600 if private else 0o666)
    try:
        # It is emptied only once it is private, which another user's file cannot be made.
        with open(path, "a", encoding="utf-8", opener=opener) as file:
            if S_ISREG(os.fstat(file.fileno()).st_mode):
                if private:
                    os.fchmod(file.fileno(), 0o600)
                file.truncate(0)
            file.write(text)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
