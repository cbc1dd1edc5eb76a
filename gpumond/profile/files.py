"""The files that a profiled run leaves: its recording, and the stacks of each hang."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedWriter, FileIO
from pathlib import Path

from gpumond.history.recording import SUFFIX, traces_beside
from gpumond.profile.stderr import warn

PRIVATE, SHARED = 0o600, 0o666  # stacks hold the paths of their owner's code


def create(path: Path, mode: int) -> FileIO:
    return FileIO(path, "x", opener=lambda name, flags: os.open(name, flags, mode))


class RecordingFile:
    """It overwrites nothing, and a write error does not stop the run."""

    def __init__(
        self, output: str, node: str, job: str | None, pid: int, mode: int = PRIVATE
    ) -> None:
        """`output` is a folder, a file, or empty for the current folder."""
        self.path: Path | None = None
        self._file: FileIO | None = None
        try:
            for path in _candidates(output, node, job, pid):
                with suppress(FileExistsError):
                    self._file, self.path = create(path, mode), path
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
        if not traces_beside(output):  # `report` would take an earlier run's for this one's
            yield given
        folder, stem = given.parent, f"{given.name.removesuffix(SUFFIX)}-{unique}"
    yield folder / f"{stem}{SUFFIX}"
    # Containers on one host may have the same name and the same pids.
    yield folder / f"{stem}-{os.urandom(8).hex()}{SUFFIX}"


def save_stacks(recording: Path | None, number: int, text: str) -> Path | None:
    """Beside the recording, or else in the temporary folder."""
    stem = f"{recording.name.removesuffix(SUFFIX) if recording else 'gpumond'}-stacks-{number}"
    unique = f"{stem}-{os.urandom(8).hex()}.txt"
    paths = [recording.with_name(f"{stem}.txt"), recording.with_name(unique)] if recording else []
    for path in *paths, Path(os.environ.get("TMPDIR") or "/tmp", unique):
        try:
            with BufferedWriter(create(path, PRIVATE)) as file:
                file.write(text.encode())
            return path
        except OSError as error:
            problem = error.strerror
    warn(f"cannot save the stacks: {problem}")
    return None
