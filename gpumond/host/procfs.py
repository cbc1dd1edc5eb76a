"""Reads /proc without privileges. A process that has exited or is hidden gives None."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

MAX_DEPTH = 64
MAX_ENVIRONMENT = 2**21  # the usual limit of exec; a launcher's variables come last

_FIELD = re.compile(r"^(Name|State|PPid|Uid|NSsid):\t(.*)", re.MULTILINE)


class Task(NamedTuple):
    pid: int
    name: str
    parent: int
    uid: int
    stopped: bool
    leads_session: bool


class Stat(NamedTuple):
    pid: int
    name: str
    state: str  # the kernel's letter
    parent: int
    started: int  # in ticks since boot; with the pid, it names one process for good


# pathlib would cost more than these reads do, and they are made on every tick.
def read(path: str, limit: int = 2**16) -> str | None:
    data = read_bytes(path, limit)
    return None if data is None else data.decode(errors="replace")


def read_bytes(path: str, limit: int) -> bytes | None:
    data = b""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a FIFO must not block
        try:
            while chunk := os.read(descriptor, min(4096, limit - len(data))):
                data += chunk
        finally:
            os.close(descriptor)
    except OSError:
        return None
    return data


def entries(path: str) -> "list[os.DirEntry[str]] | None":
    try:
        with os.scandir(path) as found:
            return list(found)
    except OSError:
        return None


def pids_in(path: str) -> list[int]:
    return [int(word) for word in (read(path) or "").split() if word.isdecimal()]


class Procfs:
    def __init__(self, root: str) -> None:
        self.root = root

    def uptime(self) -> float | None:
        try:
            return float((read(f"{self.root}/uptime") or "").partition(" ")[0])
        except ValueError:
            return None

    def exists(self, pid: int) -> bool:
        return os.access(f"{self.root}/{pid}", os.F_OK)

    def task(self, pid: int) -> Task | None:
        fields = dict(_FIELD.findall(read(f"{self.root}/{pid}/status") or ""))
        try:
            return Task(
                pid,
                fields["Name"],
                int(fields["PPid"]),
                int(fields["Uid"].split()[0]),
                fields["State"].startswith("T"),
                fields.get("NSsid", "").split()[:1] == [str(pid)],
            )
        except (KeyError, IndexError, ValueError):
            return None

    def stat(self, pid: int) -> Stat | None:
        """From the main thread's file, since the process's own walks all its threads."""
        head, _, tail = (read(f"{self.root}/{pid}/task/{pid}/stat") or "").rpartition(") ")
        fields = tail.split(" ", 20)
        try:
            return Stat(pid, head.partition("(")[2], fields[0], int(fields[1]), int(fields[19]))
        except (IndexError, ValueError):
            return None

    def lineage(self, pid: int) -> list[Task]:
        """The process, its parent, and so on up."""
        tasks: list[Task] = []
        while pid and len(tasks) < MAX_DEPTH and (task := self.task(pid)):
            tasks.append(task)
            pid = task.parent
        return tasks

    def named(self, *names: str) -> Iterator[Task]:
        """Root's processes of these names. This visits every process, so call it rarely."""
        for entry in entries(self.root) or ():
            if entry.name.isdecimal() and (read(f"{entry.path}/comm") or "").rstrip() in names:
                task = self.task(int(entry.name))
                if task and task.uid == 0:
                    yield task

    def children(self, pid: int) -> list[int]:
        return pids_in(f"{self.root}/{pid}/task/{pid}/children")

    def threads(self, pid: int) -> list[str]:
        """Their folders."""
        return [entry.path for entry in entries(f"{self.root}/{pid}/task") or ()]

    def all_children(self, pid: int) -> list[int]:
        """Those of every thread."""
        return [child for path in self.threads(pid) for child in pids_in(f"{path}/children")]

    def cgroups(self, pid: int) -> str:
        return read(f"{self.root}/{pid}/cgroup") or ""

    def command(self, pid: int) -> list[str]:
        """Blocks while the process holds its mmap lock, as it can in a hung driver call."""
        return (read(f"{self.root}/{pid}/cmdline") or "").split("\0")

    def environment(self, pid: int) -> list[str]:
        """As NAME=VALUE. Empty for another user's process. It can block, as `command` can."""
        return (read(f"{self.root}/{pid}/environ", MAX_ENVIRONMENT) or "").split("\0")
