"""Finds the dumps among a report's arguments, and reads one for each rank of one run."""

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from statistics import median_high
from typing import NamedTuple

from gpumond.model.errors import UserError
from gpumond.traces.flight.dump import DEFAULT, MAX_RANKS, Dump, Locate, digest
from gpumond.traces.flight.load import is_a, load, looks_like_dump

MAX_FILES = 20_000  # in a folder
CLOCK_SLACK = 60  # seconds by which nodes' clocks may differ
MAX_UNLISTED = 1024  # where dumps list no ranks, a number this far past their count is no rank
_RANK = re.compile(r"(?<!local)(?<!local[-_])(?<!node[-_])rank[-_]?(\d+)", re.IGNORECASE)
_NO_RANK = re.compile(r"(pid|local[-_]?rank)[-_]?$", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*?)(\d+)((?:\.[a-z]\w*)*)", re.IGNORECASE | re.DOTALL)


class Run(NamedTuple):
    dumps: dict[int, Dump]  # by rank
    unread: list[str]  # each a file's name, and what is wrong with it
    superseded: list[int]  # ranks that have an older dump too
    foreign: list[int]  # ranks whose dump is of another run
    unnamed: list[str]  # files whose names do not tell their ranks


def find_dumps(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The dumps, and the other files that are named. A folder stands for the dumps in it."""
    dumps: list[str] = []
    others: list[str] = []
    for argument in arguments:
        if not is_a(argument, S_ISDIR):
            (dumps if looks_like_dump(argument) else others).append(argument)
        elif inside := _dumps_in(argument):
            dumps += inside
        else:
            raise UserError(
                f"{argument}: this folder holds no Flight Recorder dump. Recordings and logs must "
                "be named as files"
            )
    found = dict.fromkeys(dumps + _namesakes(others, dumps))
    return list(found), [path for path in others if path not in found]


def read_run(paths: Sequence[str], locate: Locate) -> Run:
    dumps: dict[int, Dump] = {}
    files: dict[int, str] = {}
    unread, unnamed, superseded, shared = [], [], set(), set()
    # A prefix such as rank0_ that all files share is not their rank.
    labels = {_labelled(path) for path in paths}
    use_labels = len(labels) > 1 or len(paths) == 1
    for path in paths:
        try:
            dump = load(path, partial(digest, locate=locate))
            rank = _rank(path, dump, use_labels, len(paths))
        except UserError as error:
            unread.append(f"{path}: {error}")
            continue
        if rank is None:
            unnamed.append(path)
            continue
        if rank in dumps and _ran_together(dumps[rank], dump):
            unnamed += [files[rank], path]
            shared.add(rank)
            continue
        files[rank] = path
        dump = dump._replace(written=Path(path).stat().st_mtime)
        known = dumps.setdefault(rank, dump)
        if _recency(known)[0] != _recency(dump)[0]:
            superseded.add(rank)
        dumps[rank] = max(known, dump, key=_recency)
    dumps = {rank: dump for rank, dump in dumps.items() if rank not in shared}
    if not dumps and not unnamed:
        raise UserError(unread[0] + ("; no other dump can be read either" * (len(unread) > 1)))
    foreign = _of_other_runs(dumps)
    kept = {rank: dumps[rank] for rank in sorted(dumps.keys() - foreign)}
    return Run(kept, unread, sorted(superseded), sorted(foreign), sorted(set(unnamed)))


def _dumps_in(folder: str) -> list[str]:
    def refuse(error: OSError) -> None:
        if error.filename == folder:
            raise UserError(f"{folder}: cannot be read: {error.strerror}")

    seen, numbered = 0, []
    for parent, _, names in os.walk(folder, onerror=refuse):
        if (seen := seen + len(names) + 1) > MAX_FILES:
            raise UserError(f"{folder}: holds more than {MAX_FILES} files; name the dumps' folder")
        numbered += [str(Path(parent, name)) for name in sorted(names) if _pattern(name)]
    dumps = list(filter(looks_like_dump, numbered))
    return dumps + _namesakes(numbered, dumps)


def _namesakes(files: list[str], dumps: list[str]) -> list[str]:
    """Files named as the dumps are. One that is empty or damaged is reported, not passed over."""
    patterns = set(map(_pattern, dumps)) - {None}
    return [path for path in files if _pattern(path) in patterns and is_a(path, S_ISREG)]


def _pattern(path: str) -> tuple[str, str] | None:
    if _labelled(path) is not None:
        return re.sub(r"\d+", "0", Path(path).name), ""
    match = _NUMBERED.fullmatch(Path(path).name)
    return (match[1], match[3]) if match else None


def _labelled(path: str) -> int | None:
    labels = _RANK.findall(Path(path).name)
    return int(labels[-1]) if labels else None


def _rank(path: str, dump: Dump, use_label: bool, files: int) -> int | None:
    """A dump does not say whose it is. PyTorch ends the file's name with the rank, but people
    who write dumps themselves may add a pid or a time.
    """
    label, last = _labelled(path), _NUMBERED.fullmatch(Path(path).name)
    if label is None and not last:
        raise UserError("its name must end in its rank, as in trace_7")
    ending = int(last[2]) if last and not _NO_RANK.search(last[1]) else None
    listed = max((max(ranks) + 1 for ranks in dump.members.values() if ranks), default=0)
    size = len(dump.members.get(DEFAULT, ())) or min(listed + files + MAX_UNLISTED, MAX_RANKS)
    numbers = (label, ending) if use_label else (ending, label)
    return next((number for number in numbers if number is not None and number < size), None)


def _ran_together(one: Dump, other: Dump) -> bool:
    """Then they are of two ranks, as when each node numbers its own from 0."""
    if one.began is None or other.began is None or not one.last or not other.last:
        return False
    end = min(one.last.time, other.last.time)
    return one.began != other.began and max(one.began, other.began) < end


def _recency(dump: Dump) -> tuple[float, bool, float]:
    last = dump.last
    return last.time if last else 0, bool(last and last.call), dump.written


def _of_other_runs(dumps: dict[int, Dump]) -> set[int]:
    """A rank that writes no dump leaves that of an earlier run in place."""
    timed = {rank: (dump.began, dump.last) for rank, dump in dumps.items() if dump.last}
    if not timed:
        return set()
    end = median_high(last.time for _, last in timed.values())
    starts = [began for began, _ in timed.values() if began is not None]
    start = median_high(starts) if 2 * len(starts) > len(timed) else 0
    # A run outlives a rank's silence by one timeout, and by a second one if it is waited for
    # through another rank.
    reach = 2 * max(last.timeout for _, last in timed.values()) + CLOCK_SLACK
    return {
        rank
        for rank, (began, last) in timed.items()
        if abs(last.time - end) > reach
        or last.time < start - CLOCK_SLACK
        or (began is not None and began > end + CLOCK_SLACK)
    }
