"""Short names for files, which also stand in for the names of their nodes."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath

MAX_FILE_NAME = 24  # characters; with a GPU's number and readings, that fills a phone's line


def short_names(paths: Iterable[str]) -> dict[str, str]:
    """A short name for each path, and no two alike. What tells the paths apart is kept."""
    distinct = list(dict.fromkeys(paths))
    for names in _ever_shorter(distinct):
        if len(set(names)) == len(distinct) and all(0 < len(n) <= MAX_FILE_NAME for n in names):
            return dict(zip(distinct, names, strict=True))
    return {path: f"…{path[7 - MAX_FILE_NAME :]} #{n}" for n, path in enumerate(distinct, 1)}


def _ever_shorter(paths: Sequence[str]) -> Iterator[Sequence[str]]:
    yield paths
    files = [PurePath(path).name for path in paths]
    yield files
    folders = _unshared([PurePath(path).parts[:-1] for path in paths])
    yield ["/".join([*own, file]) for own, file in zip(folders, files, strict=True)]
    yield ["/".join(own) for own in folders]
    for texts in files, paths:
        # A number stays with the word before it, as in node-01.
        for word in r"[^\W_]+(?:[-_.]\d+(?![^\W_]))*", r"[^\W_]+":
            yield ["-".join(own) for own in _unshared([re.findall(word, text) for text in texts])]


def _unshared(lists: Sequence[Sequence[str]]) -> list[list[str]]:
    """Each list without the items that all of them have."""
    shared = set(lists[0]).intersection(*lists)
    return [[item for item in each if item not in shared] for each in lists]
