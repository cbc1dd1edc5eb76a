"""Checks on the files that a report reads and writes."""

import filecmp
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpumond.model.errors import UserError

MAX_FILES = 1000  # all are open at once, and the usual limit on open files is 1024


def find_copies(paths: Sequence[str]) -> dict[str, str]:
    """Each copy's original. A log may name neither node nor GPU, so the bytes are compared."""
    by_size: dict[int | None, list[str]] = {}
    copies = {}
    for path in dict.fromkeys(paths):
        candidates = by_size.setdefault(_size(path), [])
        if original := next((other for other in candidates if _same(path, other)), None):
            copies[path] = original
        else:
            candidates.append(path)
    return copies


def check_html_path(page: Path, inputs: Sequence[str]) -> None:
    """`--html *.gz`, with the page's name forgotten, must not overwrite a recording."""
    if _size(page.parent) is None:
        raise UserError(f"cannot write {page}: there is no folder {page.parent}")
    if _size(page) and page.is_file():
        is_input = any(_same(page, path) for path in inputs)
        if is_input or page.suffix.lower() not in (".html", ".htm"):
            raise UserError(f"--html would overwrite {page}, which is no page; name a .html file")


def _size(path: str | Path) -> int | None:
    with suppress(OSError):  # the reader reports the error
        return Path(path).stat().st_size
    return None


def _same(path: str | Path, other: str) -> bool:
    with suppress(OSError):
        return filecmp.cmp(path, other, shallow=False)
    return False
