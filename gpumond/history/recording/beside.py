"""The names of the kernel traces that lie beside a recording."""

import glob
from pathlib import Path

from gpumond.history.recording.writer import SUFFIX


def trace_prefix(recording: Path) -> str:
    return f"{str(recording).removesuffix(SUFFIX)}-trace-"


def traces_beside(recording: str) -> list[str]:
    pattern = glob.escape(trace_prefix(Path(recording)))
    found = (glob.glob(f"{pattern}*{suffix}") for suffix in (".json.gz", ".sqlite"))  # noqa: PTH207
    return sorted(path for paths in found for path in paths)
