"""Knows a profiler's file by its content, and hands it to its reader."""

import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from gpumond.model.errors import UserError
from gpumond.model.files import open_text
from gpumond.traces import nvprof
from gpumond.traces.chrome import check_size
from gpumond.traces.events import SQLITE_MAGIC, Events

if TYPE_CHECKING:  # every report calls is_trace, so the readers are imported on use
    from gpumond.traces.kernels import TraceSummary

HEAD = 2**18  # characters that tell the format; PyTorch first lists the GPUs and process groups
NSIGHT_SUFFIXES, NSIGHT_MAGIC = (".nsys-rep", ".qdrep"), "NVIDIA Tegra Profiler Report"
_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])')
_CHROME = re.compile(r'"traceEvents"\s*:|"(deviceProperties|distributedInfo)"\s*:|"ph"\s*:\s*"\w"')


def is_trace(path: str) -> bool:
    """A pipe can be read only once, so it is never looked at."""
    if not Path(path).is_file():
        return False
    try:
        with open_text(path) as chunks:
            head = _head(_until_cut(chunks, Events(path, False)))
    except UserError:
        return False
    if _JSON.match(head):
        return bool(_CHROME.search(head))
    return head.startswith(SQLITE_MAGIC) or _is_report(path, head) or bool(nvprof.SIGN.search(head))


def read_traces(paths: Sequence[str], launches: bool = False) -> "TraceSummary":
    """The files of one run. `launches` also keeps each kernel and copy."""
    from gpumond.traces.kernels import summarize

    distinct = {Path(path).resolve(): path for path in sorted(paths, key=_natural)}
    return summarize((_read(path, launches) for path in distinct.values()), launches)


def _read(path: str, launches: bool) -> Events:
    from gpumond.traces.nsight import read_nsight
    from gpumond.traces.pytorch import read_pytorch

    events = Events(path, launches)
    try:
        with open_text(path) as whole:
            chunks = _until_cut(whole, events)
            head = _head(chunks)
            if head.startswith(SQLITE_MAGIC):
                read_nsight(events)
            elif _is_report(path, head):
                command = f"nsys export --type sqlite {shlex.quote(path)}"
                raise ValueError(f"this is Nsight Systems' own format; convert it with `{command}`")
            elif _JSON.match(head):
                check_size(Path(path).stat().st_size if Path(path).is_file() else 0)
                read_pytorch(chain([head], chunks), events)
            elif nvprof.SIGN.search(head):
                nvprof.read_nvprof(chain([head], chunks), events)
            else:
                raise ValueError(
                    "not a PyTorch profiler trace, an SQLite export of Nsight Systems or nvprof's "
                    "summary; `gpumond profile --trace` makes a trace"
                )
        if not events.rows and not any(each.operators for each in events.processes.values()):
            raise ValueError(_why_empty(events))
    except (UserError, ValueError) as error:
        raise UserError(f"{path}: {error}") from None
    return events


def _why_empty(events: Events) -> str:
    if events.cut_off:
        return "it is cut off before its first kernel or operator"
    flawed = f" but {events.skipped} flawed ones" if events.skipped else ""
    return (
        f"it has no CUDA events and no operators{flawed}; "
        "profile with ProfilerActivity.CUDA, or with `nsys profile --trace=cuda,nvtx`"
    )


def _until_cut(chunks: Iterator[str], events: Events) -> Iterator[str]:
    """What can be unpacked of a file that is cut off."""
    length = 0
    try:
        for chunk in chunks:
            length += len(chunk)
            yield chunk
    except UserError:
        if not length:
            raise
        events.cut_off = True


def _head(chunks: Iterator[str]) -> str:
    head = ""
    for chunk in chunks:
        if len(head := head + chunk) >= HEAD:
            break
    return head


def _is_report(path: str, head: str) -> bool:
    return head.startswith(NSIGHT_MAGIC) or path.endswith(NSIGHT_SUFFIXES)


def _natural(path: str) -> str:
    """Puts worker2 before worker10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path)
