"""Appends to files of this user's, in folders that others may be able to write or read."""

import errno
import fcntl
import os
import stat
from contextlib import suppress
from pathlib import Path

_APPEND = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK  # opening a FIFO must not block


def is_own_file(path: Path) -> bool:
    """A plain file that exists, is ours, and may be written."""
    with suppress(OSError):
        return _is_own(path.stat()) and os.access(path, os.W_OK)
    return False


def is_private(path: Path) -> bool:
    """Whether its mode, or that of a folder above it, keeps all other users out.

    Under a POSIX ACL the group's bits are the most that any entry grants, so they cover it.
    """
    file = path.stat()
    folders = (folder.stat() for folder in path.resolve().parents)
    shut = any(one.st_uid in (0, os.geteuid()) and not one.st_mode & 0o011 for one in folders)
    return not file.st_mode & 0o044 or (shut and file.st_nlink == 1)


def append(path: Path, text: str) -> None:
    with os.fdopen(os.open(path, _APPEND), "wb") as file:
        file.write(text.encode())


def append_privately(path: Path, text: str) -> None:
    """Creates it with mode 0600. Several nodes may do this at once."""
    with os.fdopen(os.open(path, _APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb") as file:
        found = os.fstat(file.fileno())
        if not _is_own(found) or found.st_mode & 0o077:
            raise OSError(errno.EPERM, "it is not a private file of the job's owner")
        with suppress(OSError):  # Lustre has locks only if it was mounted with them
            fcntl.lockf(file, fcntl.LOCK_EX)  # NFS has no atomic append
        file.write(text.encode())


def _is_own(found: os.stat_result) -> bool:
    return stat.S_ISREG(found.st_mode) and found.st_uid == os.geteuid()
