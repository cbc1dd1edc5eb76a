"""Sorts the files and folders that a report is given by what they hold."""

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from typing import NamedTuple

from gpumond.history.options import LogOptions, Remarks
from gpumond.history.reader import read_nodes
from gpumond.history.recording import SUFFIX, traces_beside
from gpumond.history.runs.files import MAX_FILES
from gpumond.model.errors import UserError
from gpumond.traces.flight.load import is_a, looks_like_dump
from gpumond.traces.formats import is_trace

Note = tuple[str, str]  # a path, and what is to be said of it
MAX_STRAYS_NAMED = 5
_OUR_OUTPUT = re.compile(r"-stacks-\d+(-\w+)?\.txt$|\.html?$|speedscope\.json$")


class Inputs(NamedTuple):
    logs: dict[str, list[str]]  # recordings and logs, each with the traces that belong to it
    traces: list[str]  # of no recording
    dumps: list[str]
    notes: list[Note]

    def paths(self) -> list[str]:
        own = (trace for traces in self.logs.values() for trace in traces)
        return [*self.logs, *own, *self.traces, *self.dumps]


def sort_inputs(arguments: Sequence[str], traces: Sequence[str], options: LogOptions) -> Inputs:
    """`traces` are known to be such. A pipe can be read only once, so it is taken for a log."""
    folders = [path for path in arguments if path != "-" and is_a(path, S_ISDIR)]
    files = [path for path in arguments if path not in folders]
    dumps, files = _find_dumps(files) if any(map(looks_like_dump, files)) else ([], files)
    notes: list[Note] = []
    loose: list[str] = []
    for folder in folders:
        found, readable = _in_folder(folder, options, notes)
        dumps += found
        files += readable
    for path in traces:
        inside = list(filter(_is_trace, _listed(path, "*"))) if is_a(path, S_ISDIR) else [path]
        if not inside:
            raise UserError(f"{path}: this folder holds no trace")
        loose += inside
    if len(files) > MAX_FILES:
        raise UserError(f"a report takes {MAX_FILES} files at most, not {len(files)}")
    logs: dict[str, list[str]] = {}
    for path in files:
        if _is_trace(path):
            loose.append(path)
        else:
            logs[path] = traces_beside(path)
    owned = {Path(trace).resolve() for each in logs.values() for trace in each}
    distinct = {Path(path).resolve(): path for path in loose}
    loose = [path for real, path in distinct.items() if real not in owned]
    return Inputs(logs, loose, list(dict.fromkeys(dumps)), notes)


def _find_dumps(paths: Sequence[str]) -> tuple[list[str], list[str]]:
    from gpumond.traces.flight.folder import find_dumps

    return find_dumps(paths)


def _is_trace(path: str) -> bool:
    return path != "-" and is_a(path, S_ISREG) and is_trace(path)


def _in_folder(folder: str, options: LogOptions, notes: list[Note]) -> tuple[list[str], list[str]]:
    """Its dumps, and its other files that can be read, or else those of its subfolders."""
    dumps: list[str] = []
    with suppress(UserError):  # it has none
        dumps = _find_dumps([folder])[0]
    strays: list[str] = []
    for pattern in "*", "*/*":
        files = sorted({*_listed(folder, pattern)} - {*dumps})
        readable = list(_readable(files, options, strays))
        if readable or dumps:
            break
    else:
        example = f". {strays[0]}" if strays else ""
        raise UserError(
            f"{folder}: this folder holds no Flight Recorder dump, recording, log or trace{example}"
        )
    strays.sort(key=lambda problem: SUFFIX not in problem)  # a lost recording matters most
    notes += [(folder, f"left out {problem}") for problem in strays[:MAX_STRAYS_NAMED]]
    if (more := len(strays) - MAX_STRAYS_NAMED) > 0:
        notes.append((folder, f"left out {more} more"))
    return dumps, readable


def _listed(folder: str, pattern: str) -> list[str]:
    try:
        next(Path(folder).iterdir(), None)  # glob passes over a folder that it may not read
    except OSError as error:
        raise UserError(f"{folder}: cannot be read: {error.strerror}") from None
    paths = glob.glob(str(Path(glob.escape(folder), pattern)))  # noqa: PTH207 (not hidden files)
    return sorted(path for path in paths if is_a(path, S_ISREG))


def _readable(files: Sequence[str], options: LogOptions, strays: list[str]) -> Iterator[str]:
    for path in files:
        if _OUR_OUTPUT.search(path):
            continue
        try:
            if not is_trace(path):
                next(iter(read_nodes(path, options, Remarks()).values()))(Remarks())
        except UserError as error:
            recording = path.endswith(SUFFIX)
            strays.append(str(error) if recording else f"{path}: it is no GPU log or trace")
        else:
            yield path
