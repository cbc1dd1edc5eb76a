"""Where a daemon's socket is."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from gpumond.model.errors import UserError

SERVICE = Path("/run/gpumond")
SOCKET = "gpumond.sock"
STACKS = Path("/run/gpumond-stacks")  # gpumond-stacks.service makes it
HANG = "hang"


def for_daemon(job: str | None, simulated: bool) -> Path:
    is_service = os.environ.get("RUNTIME_DIRECTORY") == str(SERVICE) or os.geteuid() == 0
    if is_service and job is None and not simulated:
        return SERVICE
    own = _own_folders()[-1 if job else 0]  # XDG_RUNTIME_DIR is removed at logout
    with contextlib.suppress(OSError):
        own.mkdir(mode=0o700)
    if not _is_private(own):
        raise UserError(f"{own} is not a private folder of yours; give a --state-dir")
    return own / f"job-{job}" if job else own


def for_commands(job: str | None) -> list[Path]:
    own = [folder for folder in _own_folders() if _is_private(folder)]
    return [*(folder / f"job-{job}" for folder in own if job), *own, SERVICE]


def of_own_jobs() -> dict[str, Path]:
    """The folders of this user's daemons inside jobs, by job id, the latest job first."""
    found = {
        path.name.removeprefix("job-"): path
        for folder in filter(_is_private, _own_folders())
        for path in filter(_is_private, folder.glob("job-[0-9]*"))
    }
    return {job: found[job] for job in sorted(filter(str.isdecimal, found), key=int, reverse=True)}


@contextlib.contextmanager
def socket_address(folder: Path) -> Iterator[str]:
    """A socket's path is limited to 108 bytes, and a folder's is not."""
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{SOCKET}"
    finally:
        os.close(descriptor)


def _own_folders() -> list[Path]:
    # Not TMPDIR, which many sites point at a shared file system.
    folders = [Path(f"/tmp/gpumond-{os.geteuid()}")]
    if (runtime := os.environ.get("XDG_RUNTIME_DIR")) and _is_private(Path(runtime)):
        folders.insert(0, Path(runtime, "gpumond"))
    return folders


def _is_private(folder: Path) -> bool:
    try:
        info = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(info.st_mode) and info.st_uid == os.geteuid() and not info.st_mode & 0o022


def stacks_file(folder: Path, job_id: str) -> Path:
    """An id may have a slash. deploy/slurm/gpumond-epilog removes the file by this name."""
    return folder / f"{quote(job_id, safe='')}.json"
