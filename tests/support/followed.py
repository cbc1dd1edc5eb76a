"""A `TorchJob` under `gpumond profile`, on stand-in GPUs that follow what its ranks do.

A GPU works during its rank's step, spins while the rank is in a collective, and else is idle.
"""

import json
import mmap
import subprocess
import threading
from collections import deque
from pathlib import Path

from tests.support import followed_train
from tests.support.daemon import GPUMOND, gpumond
from tests.support.followed_train import IDLE, WAITING, WORKING
from tests.support.standin import StandIn
from tests.support.torchjob import RANKS, SCRIPT, TorchJob

LOOK_SECONDS, LOOKS = 0.01, 100  # NVML's power is a mean over a second
SETTINGS = {"GPUMOND_DETECT_HANG_AFTER": "10s"}


class FollowedJob(TorchJob):
    def __init__(self, folder, *flags):
        super().__init__(folder)
        self.command[self.command.index(str(SCRIPT))] = followed_train.__file__
        self.recording, self._flags = self.folder / "run.jsonl.gz", flags

    def launch(self):
        """Without waiting for the ranks, so that several jobs can start at once."""
        self._nvml = StandIn(self.folder, RANKS, links=0, sm_activity=-1, encoder=0, decoder=0)
        (self.folder / "doing").write_bytes(bytes([IDLE] * RANKS))
        self._show([bytes([IDLE] * RANKS)])
        threading.Thread(target=self._follow, daemon=True).start()
        with (self.folder / "stderr").open("w") as stderr:
            self.process = subprocess.Popen(
                [*GPUMOND, "profile", "-o", self.recording, *self._flags, "--", *self.command],
                env=self.env | self._nvml.variables | SETTINGS,
                cwd=self.folder,
                stderr=stderr,
            )
        return self

    @property
    def said(self):
        """Its standard error so far, with the lines unwrapped."""
        return " ".join((self.folder / "stderr").read_text().split())

    def report(self):
        return json.loads(gpumond("report", "--json", self.recording, env=SETTINGS).stdout)

    def _follow(self):
        with (self.folder / "doing").open("r+b") as file:
            doing = mmap.mmap(file.fileno(), 0)
        looks, count = deque(maxlen=LOOKS), 0
        while not self._over.wait(LOOK_SECONDS):
            looks.append(doing[:])
            if (count := count + 1) % 10 == 0:
                self._show(looks)

    def _show(self, looks):
        for rank in range(RANKS):
            pids = self.pids[rank : rank + 1]
            state = _state(*pids) if pids else None
            # A rank that has stopped launches nothing more.
            own = [look[rank] for look in looks] if state not in (None, "T", "Z") else [IDLE]
            works, spins = (own.count(what) / len(own) for what in (WORKING, WAITING))
            self._nvml.set(
                rank,
                pids=pids if state else [],
                memory_mib=40960 if state else 0,
                utilization=round(100 * (works + spins)),
                memory_activity=round(55 * works),
                power_mw=round(120_000 + 480_000 * works + 12_000 * spins),
            )


def _state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return None
