"""Reads /proc without privileges. A process that has exited or is hidden gives None."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

PROC = "/proc"
MAX_DEPTH = 64
MAX_ENVIRONMENT = 2**21  # the usual limit of exec; a launcher's variables come last
_MAX_OWN_ENVIRONMENT = 2**24  # more than the kernel passes to any program
_MAX_STATUS = 2**20  # it lists up to 65,536 groups
_FORKED_WITHOUT_EXEC = 0x40  # the kernel's PF_FORKNOEXEC
_HOST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel's PROC_PID_INIT_INO
_STATUS_FIELD = re.compile(
    r"^(Name|State|PPid|Uid|Gid|Groups|NSsid|VmSize|RssAnon|RssShmem|CapEff):\t(.*)", re.MULTILINE
)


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
    forked: bool  # and has run no other program since
    cpu_ticks: int  # with those of the children that it has waited for

    @property
    def has_exited(self) -> bool:
        return self.state in ("Z", "X")


class Identity(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...]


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


def read_line(path: str) -> str:
    """Of a file with one short value. Empty if it cannot be read."""
    return (read(path, 256) or "").strip()


def read_number(path: str) -> int | None:
    """None also for "max", for "N/A (no PMA)", and for the -1 of an unknown speed."""
    return int(text) if (text := read_line(path)).isdecimal() else None


def pids_in(path: str) -> list[int]:
    return [int(word) for word in (read(path) or "").split() if word.isdecimal()]


def parse_stat(text: str | None) -> Stat | None:
    head, _, tail = (text or "").rpartition(") ")
    pid, _, name = head.partition(" (")
    fields = tail.split(" ", 20)  # from the third of proc_pid_stat(5) on
    try:
        forked, ticks = bool(int(fields[6]) & _FORKED_WITHOUT_EXEC), sum(map(int, fields[11:15]))
        return Stat(int(pid), name, fields[0], int(fields[1]), int(fields[19]), forked, ticks)
    except (IndexError, ValueError):
        return None


def _parse_environment(text: str) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in text.split("\0"))
    return {name: value for name, equals, value in pairs if name and equals}


def given_environment() -> dict[str, str]:
    """This process's, as it was started. Python adds LC_CTYPE to os.environ under the C locale."""
    block = read_bytes(f"{PROC}/self/environ", _MAX_OWN_ENVIRONMENT)
    return dict(os.environ) if block is None else _parse_environment(os.fsdecode(block))


def own_descriptors() -> list[int]:
    return [int(entry.name) for entry in entries(f"{PROC}/self/fd") or ()]


def has_fcntl_lock(descriptor: int) -> bool:
    return " POSIX " in (read(f"{PROC}/self/fdinfo/{descriptor}") or "")


class Procfs:
    def __init__(self, root: str = PROC) -> None:
        self.root = root

    def boot_id(self) -> str:
        return read_line(f"{self.root}/sys/kernel/random/boot_id")

    def ptrace_scope(self) -> str:
        """Yama's: at 0 a user may debug all their processes, and at 1 only descendants."""
        return read_line(f"{self.root}/sys/kernel/yama/ptrace_scope") or "0"

    def mount_options(self) -> str:
        lines = (read(f"{self.root}/self/mounts", 2**22) or "").splitlines()
        mounts = map(str.split, reversed(lines))
        return next((m[3] for m in mounts if m[1:3] == [self.root, "proc"] and m[3:]), "")

    def pids(self) -> list[int]:
        return [int(entry.name) for entry in entries(self.root) or () if entry.name.isdecimal()]

    def uptime(self) -> float | None:
        try:
            return float((read(f"{self.root}/uptime") or "").partition(" ")[0])
        except ValueError:
            return None

    def exists(self, pid: int) -> bool:
        return os.access(f"{self.root}/{pid}", os.F_OK)

    def shows_every_process(self) -> bool:
        """False in a container's PID namespace, and under hidepid."""
        try:
            namespace = os.stat(f"{self.root}/self/ns/pid").st_ino  # noqa: PTH116
        except OSError:
            return False
        return namespace == _HOST_PID_NAMESPACE and self.stat(1) is not None

    def _status(self, pid: int | str) -> dict[str, str]:
        return dict(_STATUS_FIELD.findall(read(f"{self.root}/{pid}/status", _MAX_STATUS) or ""))

    def memory(self, pid: int | str) -> dict[str, int]:
        """VmSize, RssAnon and RssShmem, in bytes. A process that has exited has none."""
        sizes = (item for item in self._status(pid).items() if item[0].startswith(("Vm", "Rss")))
        return {name: int(size.split()[0]) * 1024 for name, size in sizes}

    def own_capabilities(self) -> int:
        return int(self._status("self").get("CapEff", "0"), 16)

    def identity(self, pid: int) -> Identity | None:
        """None unless the process's user could debug it, Yama aside. Never root."""
        fields = self._status(pid)
        try:
            uids, gids, groups = ([*map(int, fields[n].split())] for n in ("Uid", "Gid", "Groups"))
            # A process that has made itself undumpable, as those with secrets do, shows as root's.
            debugger = os.stat(f"{self.root}/{pid}/status").st_uid  # noqa: PTH116
        except (OSError, KeyError, ValueError):
            return None
        plain = set(uids) == {debugger} and len(set(gids)) == 1
        return Identity(debugger, gids[0], tuple(groups)) if plain and debugger else None

    def task(self, pid: int) -> Task | None:
        fields = self._status(pid)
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
        return parse_stat(read(f"{self.root}/{pid}/task/{pid}/stat"))

    def process_stat(self, pid: int | str) -> Stat | None:
        """With the CPU time of all its threads."""
        return parse_stat(read(f"{self.root}/{pid}/stat"))

    def own_tasks(self) -> list[Task]:
        """The processes of the user who runs this."""
        return [task for task in map(self.task, self.pids()) if task and task.uid == os.getuid()]

    def lineage(self, pid: int) -> list[Task]:
        """The process, its parent, and so on up."""
        tasks: list[Task] = []
        while pid and len(tasks) < MAX_DEPTH and (task := self.task(pid)):
            tasks.append(task)
            pid = task.parent
        return tasks

    def named(self, *names: str) -> Iterator[Task]:
        """Root's processes of these names. This visits every process, so call it rarely."""
        for pid in self.pids():
            name = read_line(f"{self.root}/{pid}/comm")
            if name in names and (task := self.task(pid)) and task.uid == 0:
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

    def environment(self, pid: int) -> dict[str, str]:
        """Empty for another user's process. It can block, as `command` can."""
        return _parse_environment(read(f"{self.root}/{pid}/environ", MAX_ENVIRONMENT) or "")
