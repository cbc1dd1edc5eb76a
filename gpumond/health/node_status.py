"""Reads the node's status for `check` and `doctor`, with no call to slurmctld."""

import dataclasses
import time
from contextlib import closing
from typing import Literal, NamedTuple

from gpumond.daemon.client import ANSWER_SECONDS, ask_daemon
from gpumond.daemon.config import Config
from gpumond.daemon.pipeline import Pipeline
from gpumond.export.status import status
from gpumond.model.snapshot import Json


class NodeStatus(NamedTuple):
    status: Json | None  # None if a daemon runs but does not answer
    via: Literal["daemon", "driver"]


def read_status(config: Config, seconds: float) -> NodeStatus:
    start = time.monotonic()
    answer = ask_daemon(str(config.state_dir or ""), "status")
    # A silent daemon may be paused for a reset, which we must neither block nor take for a fault.
    if answer or time.monotonic() - start >= ANSWER_SECONDS:
        return NodeStatus(answer, "daemon")
    slurm = dataclasses.replace(config.slurm, lookup=False)
    with closing(Pipeline(dataclasses.replace(config, slurm=slurm))) as pipeline:
        snapshot = pipeline.first_snapshot(start + seconds - time.monotonic())
    return NodeStatus(status(snapshot), "driver")
