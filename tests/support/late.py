"""A `FollowedJob` that runs `late_train`."""

import sys
from pathlib import Path

from tests.support.followed import FollowedJob

SCRIPT = Path(__file__).with_name("late_train.py")


class LateJob(FollowedJob):
    def __init__(self, folder, kind, save_at=120):
        super().__init__(folder)
        self.command = [sys.executable, str(SCRIPT), str(folder), kind, str(save_at)]
        self.env |= {"_ANK": "0", "HF_HUB_OFFLINE": "1"}

    @property
    def why(self):
        """The arguments and the environment with which `why` looks at it."""
        launcher = Path(f"/proc/{self.pids[0]}/stat").read_text().rpartition(")")[2].split()[1]
        return ("why", "--pid", launcher), self._nvml.variables


def line(planted):
    [number] = (
        n
        for n, text in enumerate(SCRIPT.read_text().splitlines(), 1)
        if text.endswith(f"# planted: {planted}")
    )
    return f"{SCRIPT.name}:{number}"
