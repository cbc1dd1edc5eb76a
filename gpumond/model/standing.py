"""What a node tells of a job's GPU, so that it can be compared with the job's GPUs elsewhere."""

from typing import NamedTuple


class Standing(NamedTuple):
    """Means of the last minutes. Shares are of that time."""

    job_id: str
    busy: float
    watts: float
    memory: float | None
    clock: float | None
    # These three only where the GPU may be waiting.
    most_waiting: float | None = None
    floor: float | None = None
    paused: float | None = None  # in pauses that may be checkpoints
    recurring: float | None = None  # of a longer time, in pauses but the longest; only if notable
    waiting: float | None = None  # only where the GPU's own signals measured it
