"""gpumond's own recordings, and the kernel traces that lie beside them."""

import glob
from pathlib import Path

FORMAT, VERSION = "gpumond-recording", 1
SUFFIX = ".jsonl.gz"


def is_recording(first_line: str) -> bool:
    return first_line.lstrip().startswith("{") and f'"{FORMAT}"' in first_line


def trace_prefix(recording: Path) -> str:
    return f"{str(recording).removesuffix(SUFFIX)}-trace-"


def traces_beside(recording: str) -> list[str]:
    pattern = glob.escape(trace_prefix(Path(recording)))
    found = (glob.glob(f"{pattern}*{suffix}") for suffix in (".json.gz", ".sqlite"))  # noqa: PTH207
    return sorted(path for paths in found for path in paths)
