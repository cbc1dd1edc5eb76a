"""Knows a profiler's file by its content, and hands it to its reader."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from gpumond.model.errors import UserError
from gpumond.model.files import open_text
from gpumond.traces.kernels import TraceSummary, read_kernels

_TRACE = re.compile(r'\s*[{\[].*?"(traceEvents|schemaVersion|ph)"\s*:|SQLite format 3', re.S)


def is_trace(path: str) -> bool:
    try:
        with open_text(path) as chunks:
            return Path(path).is_file() and bool(_TRACE.match(next(chunks, "")))
    except UserError:
        return False


def read_traces(
    paths: Sequence[str], launches: bool = False, advance: Callable[[int], None] = lambda _: None
) -> TraceSummary:
    return read_kernels(paths[0])
