"""Reads the node's status for `check` and `doctor`, with no call to slurmctld."""

import dataclasses
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Literal, NamedTuple

from gpumond.daemon.client import ANSWER_SECONDS, Unreachable, ask_daemon
from gpumond.daemon.config import Config
from gpumond.daemon.pipeline import Pipeline
from gpumond.detect.constants import ECC_RATE, YOUNG_BUCKET_SECONDS
from gpumond.export.status import status
from gpumond.model.readings import CORRECTED_ERRORS
from gpumond.model.snapshot import Json


class NodeStatus(NamedTuple):
    status: Json | None  # None if a daemon may run but does not answer
    via: Literal["daemon", "driver"]
    problem: str = "the daemon does not answer"  # why there is no status
    unread_state: Sequence[str] = ()  # a sentence for each state file that cannot be used
    stuck_gpus: Sequence[int] = ()  # as PollResult.stuck


def read_status(config: Config, seconds: float) -> NodeStatus:
    start = time.monotonic()
    try:
        if answer := ask_daemon(
            str(config.state_dir or ""), "status", min(seconds, ANSWER_SECONDS)
        ):
            return NodeStatus(answer, "daemon")
    except Unreachable as error:
        return NodeStatus(None, "daemon", str(error))
    slurm = dataclasses.replace(config.slurm, lookup=False)
    # Half of the time for a GPU that hangs, and half to see that the others do not.
    with closing(
        Pipeline(dataclasses.replace(config, slurm=slurm), patience=seconds / 2, host=False)
    ) as pipeline:
        unread = pipeline.recall()
        snapshot = pipeline.first_snapshot(start + seconds - time.monotonic())
        # Only a second look tells a flood of corrected errors from an old count.
        counted = any(
            gpu.values.get(CORRECTED_ERRORS, 0) >= ECC_RATE for gpu in snapshot.frame.gpus
        )
        if counted and time.monotonic() - start < seconds / 2:
            time.sleep(YOUNG_BUCKET_SECONDS)
            snapshot = pipeline.reread()
        stuck = pipeline.stuck_gpus()
    return NodeStatus(dict(status(snapshot)), "driver", unread_state=unread, stuck_gpus=stuck)
