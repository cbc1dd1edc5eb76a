"""The recording's file. It overwrites nothing, and a write error does not stop the run."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path

from gpumond.history.recording.writer import SUFFIX
from gpumond.profile.launch import warn


class RecordingFile:
    def __init__(self, output: str, node: str, job: str | None, pid: int) -> None:
        """`output` is a folder, a file, or empty for the current folder."""
        self.path: Path | None = None
        self._file: FileIO | None = None
        try:
            for path in _candidates(output, node, job, pid):
                with suppress(FileExistsError):
                    self._file, self.path = FileIO(path, "x"), path
                    return
        except OSError as error:
            warn(f"cannot write {error.filename}: {error.strerror}; there will be a summary only")

    def write(self, data: bytes) -> None:
        try:
            while data and self._file:
                data = data[self._file.write(data) :]
        except OSError as error:
            self._file = None
            warn(f"cannot write {self.path}: {error.strerror}; the recording ends here")


def _candidates(output: str, node: str, job: str | None, pid: int) -> Iterator[Path]:
    given = Path(output)
    words = [job, node, time.strftime("%Y%m%d-%H%M%S"), str(pid)]
    unique = re.sub(r"[^\w.-]", "_", "-".join(filter(None, words)))
    if output.endswith(os.sep):
        given.mkdir(parents=True, exist_ok=True)
    if given.is_dir():
        folder, stem = given, f"gpumond-{unique}"
    else:
        yield given
        folder, stem = given.parent, f"{given.name.removesuffix(SUFFIX)}-{unique}"
    yield folder / f"{stem}{SUFFIX}"
    # Containers on one host may have the same name and the same pids.
    yield folder / f"{stem}-{os.urandom(8).hex()}{SUFFIX}"
