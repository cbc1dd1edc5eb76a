"""What `status` and `nvlink` say on standard error about the node's status."""

import argparse
import sys
import time
from collections.abc import Generator

from gpumond.daemon.statuses import node_statuses
from gpumond.model.snapshot import Json


def statuses_for(args: argparse.Namespace) -> Generator[Json, None, None]:
    return node_statuses(args.state_dir, lambda text: print(f"gpumond: {text}", file=sys.stderr))


def warn_if_unread(status: Json) -> int:
    """Returns the exit code."""
    if status["paused_until"] is not None:
        until = time.strftime("%H:%M:%S", time.localtime(status["paused_until"]))
        print(f"gpumond is paused until {until}; `gpumond resume` ends that", file=sys.stderr)
    elif not status["nvml"]["up"]:
        problem = status["nvml"]["problem"] or "the NVIDIA driver has not answered yet"
        print(f"gpumond: no readings: {problem}", file=sys.stderr)
        return 1
    return 0
