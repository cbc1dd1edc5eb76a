"""The work of gpumond-stacks.service, which may change its user and read any process's memory.

It takes from the daemon only which job hangs and which pids to try. A child that runs as the
job's owner reads the processes, so nothing here parses a user's memory or binaries.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice

from gpumond.daemon.client import tell_daemon
from gpumond.host.procfs import Identity, Procfs
from gpumond.jobs.scheduler import Scheduler, local_scheduler
from gpumond.model.snapshot import Json
from gpumond.stacks import saved
from gpumond.stacks.saved import Saved, no_stacks

MAX_JOBS = 64  # a node has 56 MIG instances at most
MAX_RANKS = 64
MAX_BYTES = 2**16  # of a job's text; a screen has 5,000
CHILD_SECONDS = 150.0  # it looks for 2 to 75 s, but loads Python on a node that may be swapping
NO_STACKS = 3  # the child's exit code when its text only says why

Gpus = Mapping[int, int]  # a GPU's index by pid


def save_hung_jobs(state_dir: str | None) -> None:
    """Once for each hang; where that gave no stacks, again at the next start."""
    status = tell_daemon(state_dir, "status")
    hung = [(job, raised) for job in status["jobs"] if (raised := saved.last_hang(job)) is not None]
    hung = sorted(hung, key=lambda pair: -pair[1])[:MAX_JOBS]
    saved.keep_only({job["job_id"] for job, _ in hung})
    for job, raised in hung:
        job_id = job["job_id"]
        lasts = any(one["kind"] == "hang" and one["end"] is None for one in job["findings"])
        if lasts and job["end"] is None and not _is_saved(job_id, raised):
            result, owner = _take(job_id, _gpus_by_pid(status, job_id))
            saved.store(job_id, result, owner)
            print(f"job {job_id}: {'saved the stacks' if result.private else 'got no stacks'}")


def _is_saved(job_id: str, since: float) -> bool:
    with suppress(OSError, ValueError):
        found = saved.load(job_id)
        return found.private and found.time >= since
    return False


def _gpus_by_pid(status: Json, job_id: str) -> Gpus:
    """Ranks often leave a small context on GPU 0 as well, so the most memory wins."""
    held = sorted(
        (process["memory_bytes"] or 0, int(process["pid"]), int(gpu["index"]))
        for gpu in status["gpus"]
        for process in gpu["processes"] or ()
        if process["job_id"] == job_id
    )
    return dict(islice({pid: index for _, pid, index in held}.items(), MAX_RANKS))


def identity_in_job(pid: int, job_id: str, procfs: Procfs, scheduler: Scheduler) -> Identity | None:
    """None unless it is in that job, and its user could debug it but for Yama. Never root."""
    return procfs.identity(pid) if scheduler.job_of(pid) == job_id else None


def _take(job_id: str, claimed: Gpus) -> tuple[Saved, int | None]:
    procfs, scheduler = Procfs(), local_scheduler()
    found = {
        pid: one for pid in claimed if (one := identity_in_job(pid, job_id, procfs, scheduler))
    }
    if not found:
        return _failed("its GPUs had no process of this job that an ordinary user may debug")
    owner = next(iter(found.values()))
    gpus = {pid: claimed[pid] for pid, one in found.items() if one.uid == owner.uid}
    # With -I, Python loads no code from the owner's home.
    reader = sys.executable, "-I", "-m", "gpumond", "stacks", f"--job={job_id}"
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen(
            [*_as(owner), *reader, *(f"--read={pid}:{index}" for pid, index in gpus.items())],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.DEVNULL,  # ours is the journal, which is no place for a user's paths
        )
        try:
            code = child.wait(CHILD_SECONDS)
        except subprocess.TimeoutExpired:  # we may not signal it; systemd does when we exit
            return _failed(f"its processes could not be read in {CHILD_SECONDS:.0f} s")
        output.seek(0)
        text = output.read(MAX_BYTES).decode(errors="replace").rstrip()
    if code not in (0, NO_STACKS):
        return _failed(f"the program that reads them ended with status {code}")
    for pid in gpus:  # a pid may have gone to another process meanwhile
        if procfs.exists(pid) and identity_in_job(pid, job_id, procfs, scheduler) != found[pid]:
            return _failed("its processes changed while they were read")
    return Saved(time.time(), text, private=code == 0), owner.uid


def _failed(reason: str) -> tuple[Saved, None]:
    return Saved(time.time(), no_stacks(reason)), None


def _as(owner: Identity) -> list[str]:
    """As the owner it opens their interpreter, even on NFS. It keeps a capability only for Yama."""
    has_yama = Procfs().ptrace_scope() != "0"
    capabilities = "-all,+sys_ptrace" if has_yama else "-all"
    return [
        "setpriv",
        f"--reuid={owner.uid}",
        f"--regid={owner.gid}",
        f"--groups={','.join(map(str, owner.groups or [owner.gid]))}",
        f"--inh-caps={capabilities}",
        f"--ambient-caps={capabilities}",
    ]
