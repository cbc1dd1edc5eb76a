"""What `top` and its task on each node say to one another."""

from typing import NamedTuple

from gpumond.model.rank import RankSample
from gpumond.model.snapshot import Json

MARK = "gpumond-top"
LOOK = "look"  # with a job's id, asks for its stacks; any other line only says that `top` is there
PATIENCE_SECONDS = 30.0  # without a line for this long, a task ends


class LiveRank(NamedTuple):
    sample: RankSample  # without stacks
    job_id: str
    name: str | None = None
    cpu_ratio: float | None = None  # of one CPU, with its loaders
    memory_bytes: int | None = None  # resident, without its loaders, which share most of theirs


class Update(NamedTuple):
    status: Json | None  # as /api/v1/status gives it
    ranks: tuple[LiveRank, ...] = ()
    problem: str | None = None  # why there is no status
    notes: tuple[str, ...] = ()
