"""One look at the whole node, for `check` and `doctor`. It puts no question to slurmctld."""

import dataclasses
import time
from typing import Literal, NamedTuple

from gpumond.daemon.client import ANSWER_SECONDS, Json, ask_daemon
from gpumond.daemon.config import Config
from gpumond.daemon.pipeline import Pipeline
from gpumond.export.status import status


class Look(NamedTuple):
    status: Json | None  # None if there is a daemon, and it says nothing
    through: Literal["daemon", "driver"]


def look(config: Config, seconds: float) -> Look:
    start = time.monotonic()
    answer = ask_daemon(str(config.state_dir or ""), "status")
    # A silent daemon may be paused for a reset, which we must neither block nor take for a fault.
    if answer or time.monotonic() - start >= ANSWER_SECONDS:
        return Look(answer, "daemon")
    slurm = dataclasses.replace(config.slurm, lookup=False)
    pipeline = Pipeline(dataclasses.replace(config, slurm=slurm))
    try:
        return Look(status(pipeline.first_snapshot(start + seconds - time.monotonic())), "driver")
    finally:
        pipeline.close()
