"""A real torchrun job on CPU PyTorch: four ranks over gloo, each with a loader worker.

    with TorchJob(tmp_path) as job:
        job.start("gpumond", "profile", "--")  # the wrapper is optional
        job.plant("storage")

Starting takes long, so one job can have each cause in turn. Those from `mismatch` on cannot be
undone, and `prefetch` needs TORCHJOB_PREFETCH in the environment.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

SCRIPT = Path(__file__).with_name("torchjob_train.py")
RANKS, SUSPECT = 4, 2
# What can be planted on the suspect, and the cause that gpumond should give for it.
CAUSES = {
    "healthy": None,
    "storage": "storage",
    "short_of_cpu": "short_of_cpu",
    "busy_loader": "busy_loader",
    "slow_logging": "own_code",
    "stopped": "stopped",
    "loader_lock": "lock",
    "flock": "lock",
    "download": "network",
    "prefetch": "slow_thread",
    "mismatch": "other_collective",
    "raised": "other_collective",
    "out_of_batches": "other_collective",
    "main_ended": "main_ended",
}
READ_SECONDS = 0.25
START_SECONDS = 120


def location(planted):
    """FILE:LINE of a cause, or of `waiting`, where the other ranks are."""
    for number, line in enumerate(SCRIPT.read_text().splitlines(), 1):
        if planted in line.partition("# planted:")[2].split():
            return f"{SCRIPT}:{number}"
    return None


class TorchJob:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        self.command += ["--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}"]
        self.command += [str(SCRIPT), str(self.folder)]
        self.env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        self.process, self.pids = None, []  # the pids are by rank
        self._planted, self._over = "healthy", threading.Event()

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        os.mkfifo(self.folder / "storage")
        self.plant("healthy")
        threading.Thread(target=self._serve_storage, daemon=True).start()
        return self

    def start(self, *wrapper, env=None, **options):
        """Returns when every rank has made a step. The options are Popen's."""
        command = [*map(str, wrapper), *self.command]
        self.process = subprocess.Popen(command, env=self.env | (env or {}), **options)
        return self.wait_for_ranks()

    def wait_for_ranks(self):
        files = [self.folder / f"pid{rank}" for rank in range(RANKS)]
        deadline = time.monotonic() + START_SECONDS
        while not all(file.exists() for file in files):
            assert not self.process or self.process.poll() is None, "the job ended as it started"
            assert time.monotonic() < deadline, "the job did not start"
            time.sleep(0.05)
        self.pids = [int(file.read_text()) for file in files]
        return self

    def plant(self, planted):
        """In place of the cause before. It takes hold within a step or two."""
        assert planted in CAUSES
        if "stopped" in (planted, self._planted):
            os.kill(self.pids[SUSPECT], signal.SIGSTOP if planted == "stopped" else signal.SIGCONT)
        self._planted = planted
        (self.folder / "next").write_text(planted)
        (self.folder / "next").rename(self.folder / "cause")

    def finish(self):
        """Lets a job that has not hung end well. Returns its exit status."""
        self.plant("healthy")
        (self.folder / "finish").touch()
        return self.process.wait(60)

    def kill_ranks(self):
        """torchrun then exits, and so do the loaders."""
        for pid in self.pids:
            with contextlib.suppress(OSError):
                if str(self.folder).encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
                    workers = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
                    for one in (pid, *map(int, workers)):
                        os.kill(one, signal.SIGKILL)

    def __exit__(self, *_):
        self._over.set()
        self.kill_ranks()
        if self.process:
            try:
                self.process.wait(20 if self.pids else 0)
            except subprocess.TimeoutExpired:
                self.process.terminate()
                self.process.wait(60)

    def _serve_storage(self):
        while not self._over.wait(READ_SECONDS):
            with contextlib.suppress(OSError):  # nobody reads
                storage = os.open(self.folder / "storage", os.O_WRONLY | os.O_NONBLOCK)
                os.write(storage, b"x")
                os.close(storage)
