"""A job whose GPUs do no work, as one node sees it."""

from typing import Literal, NamedTuple

# The signs that a job may be writing a checkpoint. `unknown` means that they could not be read.
Sign = Literal["disk_sleep", "dirty_pages", "disk_writes", "memory_growth", "network", "unknown"]
Stacks = Literal["pending", "saved", "failed"]


class Stop(NamedTuple):
    since: float  # it has been watched without a break from then on
    checked: float  # the latest look for signs of writing
    quiet_since: float  # the latest sign, or else the first look
    sign: Sign | None = None  # the latest
    stacks: Stacks | None = None  # of a hang, where the site saves them
