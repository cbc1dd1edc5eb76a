"""The processes outside jobs that a site lets use its GPUs."""

from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from gpumond.host.cgroups import by_controller
from gpumond.host.procfs import Procfs, Task
from gpumond.jobs.owners import FIRST_USER_UID
from gpumond.jobs.settings import SlurmSettings

NAME_LENGTH = 15  # the kernel keeps no more of a process's name


def is_allowed(settings: SlurmSettings, task: Task, user: str) -> bool:
    if any(_is_named(task, user, entry) for entry in settings.allowed_processes):
        return True
    if not settings.allowed_cgroups:
        return False
    paths = by_controller(Procfs(settings.procfs).cgroups(task.pid)).values()
    return any(_is_under(path, top) for path in paths for top in settings.allowed_cgroups)


def _is_named(task: Task, user: str, entry: str) -> bool:
    """Anyone can give a process any name, so the name counts only with its user."""
    owner, colon, name = entry.partition(":")
    if not colon:
        return task.uid < FIRST_USER_UID and _has_name(task, entry)
    return owner in (user, str(task.uid)) and _has_name(task, name)


def _has_name(task: Task, name: str) -> bool:
    return fnmatchcase(task.name, name) or task.name == name[:NAME_LENGTH]


def _is_under(path: str, top: str) -> bool:
    """From the root, and a star never spans a slash: users name their own subtree's cgroups."""
    parts, wanted = PurePosixPath(path).parts, PurePosixPath(top).parts
    return len(parts) >= len(wanted) and all(map(fnmatchcase, parts, wanted))
