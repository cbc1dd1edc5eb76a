"""The stacks that gpumond-stacks.service keeps: a file for each hung job, for its owner alone."""

import json
import os
import struct
from pathlib import Path
from typing import NamedTuple

from gpumond.daemon.state_dir import STACKS, stacks_file
from gpumond.export.status_schema import LiveJobJson, StatusJson
from gpumond.model.job import Job
from gpumond.model.text import printable
from gpumond.wording.terminal import paragraph

FOLDER = STACKS
UNIT = "gpumond-stacks"
VERSION = 1


class Saved(NamedTuple):
    time: float
    text: str
    private: bool = False  # it has stacks, and not just why there are none


def last_hang(job: LiveJobJson) -> float | None:
    """When it was raised. A job of a launcher has no epilog, and no scheduler to vouch for it."""
    raised = [finding["raised"] for finding in job["findings"] if finding["kind"] == "hang"]
    scheduled = Job(job["job_id"], source=job["attributed_by"]).scheduled
    return max(raised) if raised and scheduled else None


def stacks_of(status: StatusJson, job_id: str) -> Saved | None:
    """For a summary: the stacks, or why this user gets none. None if the job has not hung."""
    job = next((job for job in status["jobs"] if job["job_id"] == job_id), None)
    if not job or status["source"] == "demo" or (raised := last_hang(job)) is None:
        return None
    try:
        saved = load(job_id)
    except PermissionError:
        return _missing("they are for the job's owner and root alone")
    except FileNotFoundError:
        saved = None
    except (OSError, ValueError) as error:
        return _missing(f"{_path(job_id)} cannot be read: {error}")
    if not saved or saved.time < raised:
        return _missing(
            f"{UNIT}.service has not taken them yet, or the epilog has removed them"
            if FOLDER.exists()
            else f"{UNIT}.path is not enabled on this node"
        )
    return saved._replace(text="\n".join(map(printable, saved.text.splitlines())))


def no_stacks(reason: str) -> str:
    return paragraph(f"No stacks of the hang: {reason}.").lstrip()


def exists(job_id: str) -> bool:
    return _path(job_id).exists()


def load(job_id: str) -> Saved:
    match json.loads(_path(job_id).read_bytes()):
        case {"version": version, "time": float(time), "text": str(text), "private": private} if (
            version == VERSION
        ):
            return Saved(time, text, bool(private))
    raise ValueError(f"it is not in version {VERSION} of the format")


def store(job_id: str, saved: Saved, owner: int | None) -> None:
    """The file stays ours, so that its owner can neither forge it nor fill /run through it."""
    draft = FOLDER / "draft"
    draft.unlink(missing_ok=True)
    draft.touch(0o600)
    draft.write_text(json.dumps({"version": VERSION, **saved._asdict()}))
    if not saved.private:
        draft.chmod(0o644)
    elif owner is not None:
        os.setxattr(draft, "system.posix_acl_access", _readable_by(owner))
    draft.replace(_path(job_id))


def keep_only(job_ids: set[str]) -> None:
    for path in {*FOLDER.iterdir()} - {*map(_path, job_ids)}:
        path.unlink(missing_ok=True)


def _missing(reason: str) -> Saved:
    return Saved(0.0, no_stacks(reason))


def _path(job_id: str) -> Path:
    return stacks_file(FOLDER, job_id)


def _readable_by(uid: int) -> bytes:
    """The ACL u::rw,u:UID:r,g::-,m::r,o::-, laid out as in linux/posix_acl_xattr.h."""
    entries = (0x01, 6, 0), (0x02, 4, uid), (0x04, 0, 0), (0x10, 4, 0), (0x20, 0, 0)
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
