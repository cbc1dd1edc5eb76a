"""Where the GPUs listed for a job are not those that it has opened."""

from collections.abc import Iterable, Sequence

from gpumond.jobs.slurm.gres import Device
from gpumond.model.job import Hold

UNMATCHED_FILE = "no GPU matches the mapping file"
MAX_KEPT = 16
KEEP_SECONDS = 86400.0  # so that `doctor` can still tell of a job that has ended


def outside(used: Iterable[Hold], listed: Sequence[Hold]) -> list[Hold]:
    """Those of `used` that are not listed. A whole GPU stands for each of its MIG instances."""
    covered = {*listed, *(Hold(hold.gpu) for hold in listed)}
    return [hold for hold in used if hold not in covered and Hold(hold.gpu) not in listed]


class Mismatches:
    """One sentence for each run of a job, worded when it was first seen."""

    def __init__(self) -> None:
        self._noted: list[tuple[float, str]] = []

    def note(
        self,
        job_id: str,
        listed: Sequence[Hold],
        unlisted: Sequence[Hold],
        devices: Sequence[Device],
        now: float,
    ) -> None:
        names = {Hold(device.hold.gpu): str(device.nvml_index) for device in devices}
        names |= {device.hold: device.name for device in devices}

        def gpus(holds: Sequence[Hold]) -> str:
            return "GPU " + ",".join(names.get(hold, "?") for hold in holds) if holds else "no GPU"

        text = f"job {job_id} opened {gpus(unlisted)}, but is listed with {gpus(listed)}"
        self._noted = [*self._noted, (now, text)][-MAX_KEPT:]

    def recent(self, now: float) -> list[str]:
        return [text for time, text in self._noted if now - time < KEEP_SECONDS]
