"""Reads the node's status for `check` and `doctor`, with no call to slurmctld."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Literal, NamedTuple

from gpumond.daemon.client import ANSWER_SECONDS, Unreachable, ask_status
from gpumond.daemon.config import Config
from gpumond.daemon.pipeline import Pipeline
from gpumond.detect.constants import ECC_RATE, YOUNG_BUCKET_SECONDS
from gpumond.detect.hardware.at_rest import signs
from gpumond.export.status import status
from gpumond.export.status_schema import StatusJson
from gpumond.model.readings import CORRECTED_ERRORS

SECOND_LOOK_SECONDS = 3.0


class NodeStatus(NamedTuple):
    status: StatusJson | None  # None if a daemon may run but does not answer
    via: Literal["daemon", "driver"]
    problem: str = "the daemon does not answer"  # why there is no status
    unread_state: Sequence[str] = ()  # a sentence for each state file that cannot be used
    stuck_gpus: Sequence[int] = ()  # as PollResult.stuck


def read_status(config: Config, seconds: float) -> NodeStatus:
    start, folder = time.monotonic(), str(config.state_dir or "")
    try:
        if answer := ask_status(folder, min(seconds, ANSWER_SECONDS)):
            return NodeStatus(answer, "daemon")
    except Unreachable as error:
        return NodeStatus(None, "daemon", str(error))
    config = replace(config, slurm=replace(config.slurm, lookup=False))
    # Half of the time for a GPU that hangs, and half to see that the others do not.
    with closing(Pipeline(config, patience=seconds / 2, host=False)) as pipeline:
        unread = pipeline.recall()
        snapshot = pipeline.first_snapshot(start + seconds - time.monotonic())
        # Only a second look tells a flood of corrected errors from an old count, and a card that
        # stays hot or full from one whose job has just ended.
        errors = (gpu.values.get(CORRECTED_ERRORS, 0) for gpu in snapshot.frame.gpus)
        frame = snapshot.frame
        at_rest = any(signs(gpu, frame.sees_processes) for gpu in frame.gpus)
        in_doubt = at_rest or max(errors, default=0) >= ECC_RATE
        if in_doubt and time.monotonic() - start < seconds / 2:
            time.sleep(SECOND_LOOK_SECONDS if at_rest else YOUNG_BUCKET_SECONDS)
            snapshot = pipeline.reread()
        stuck = pipeline.stuck_gpus()
    return NodeStatus(status(snapshot), "driver", unread_state=unread, stuck_gpus=stuck)
