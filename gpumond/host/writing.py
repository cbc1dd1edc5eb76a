"""Looks for signs that another user's job is writing, in files that anyone may read.

No one sign is enough. Network file systems bypass io.stat, some also the page cache, and an upload
to an object store uses neither. /proc/PID/io would tell, but only the job's owner may read it.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from gpumond.host import cgroups
from gpumond.host.procfs import Procfs, parse_stat, read
from gpumond.model.stop import Sign

# Log lines stay far below both, and a checkpoint far above.
DIRTY_BYTES = 2**20
BYTES_A_SECOND = 2**20


class WriteSample(NamedTuple):
    """Sizes are in bytes. What could not be read is None."""

    time: float
    disk_sleep: bool | None  # of any thread
    dirty: int | None  # with what is being written back
    written: int | None  # to block devices, where the job's cgroup counts that
    memory: int | None  # it grows as a checkpoint is gathered, or fills the page cache
    sent: int | None  # by the whole node, since the kernel counts it for no cgroup


def sample(
    procfs: Procfs, folders: Collection[str], pids: Collection[int], memory: int | None, now: float
) -> WriteSample:
    """Where the job has no memory cgroup, `memory` and the whole node's dirty pages stand in."""
    pages = list(map(cgroups.pages, folders))
    dirty, with_cache = (cgroups.total(own[kind] for own in pages) for kind in (0, 1))
    threads = (parse_stat(read(f"{path}/stat")) for pid in pids for path in procfs.threads(pid))
    states = {thread.state for thread in threads if thread}
    return WriteSample(
        now,
        "D" in states if states else None,
        _dirty_on_node(procfs) if dirty is None else dirty,
        cgroups.total(map(cgroups.written_bytes, folders)),
        memory if with_cache is None else with_cache,
        _sent_by_node(procfs),
    )


def sign_of_writing(before: WriteSample, now: WriteSample) -> Sign | None:
    def grew(old: int | None, new: int | None) -> bool:
        least = BYTES_A_SECOND * (now.time - before.time)
        return old is not None and new is not None and new - old > least

    signs: dict[Sign, bool | None] = {
        "disk_sleep": now.disk_sleep,
        "dirty_pages": (now.dirty or 0) >= DIRTY_BYTES,
        "disk_writes": grew(before.written, now.written),
        "memory_growth": grew(before.memory, now.memory),
        "network": grew(before.sent, now.sent),
        "unknown": None in (now.disk_sleep, now.dirty, now.memory, now.sent),
    }
    return next((sign for sign, shows in signs.items() if shows), None)


def _dirty_on_node(procfs: Procfs) -> int | None:
    text = read(f"{procfs.root}/meminfo") or ""
    sizes = re.findall(r"^(?:Dirty|Writeback): +([0-9]+) kB", text, re.MULTILINE)
    return 1024 * sum(map(int, sizes)) if sizes else None


def _sent_by_node(procfs: Procfs) -> int | None:
    text = read(f"{procfs.root}/net/dev", 2**20) or ""
    links = re.findall(r"^ *(\S+):(?: *[0-9]+ ){8} *([0-9]+) ", text, re.MULTILINE)
    return sum(int(sent) for name, sent in links if name != "lo") if links else None
