"""What a fleet's jobs did in a window of time."""

from dataclasses import dataclass
from typing import NamedTuple

from gpumond.model.job import parse_launcher_id
from gpumond.model.split import TimeSplit

# The kind given to a suspect that only the recording rules saw, by comparing nodes.
ACROSS_NODES = "across_nodes"


class Place(NamedTuple):
    cluster: str
    node: str
    gpu: str  # NVML's index
    serial: str = ""


class Symptom(NamedTuple):
    """A finding on one node, in one slice of the window."""

    kind: str
    severity: str
    cause: str
    host_cause: str
    suspect: str  # a UUID; empty for the node's GPUs as a whole
    samples: float  # scrapes that saw it last
    time: float


@dataclass(eq=False)
class FleetJob:
    """All runs with one id, owner and cluster. A launcher's pid is a job of one node alone."""

    cluster: str
    id: str
    user: str  # empty if hidden
    account: str
    alias: str
    nodes: list[str]
    split: TimeSplit  # inside the window
    gpus: dict[str, Place]  # by UUID
    symptoms: list[Symptom]
    seen: float  # last
    unmeasured: frozenset[str] = frozenset()  # states that none of its GPUs can show

    @property
    def scheduled(self) -> bool:
        """As Job.scheduled. Prometheus has only the id to tell by."""
        return parse_launcher_id(self.id) is None


class Step(NamedTuple):
    seconds: float
    nodes: int  # that gave data


class Fleet(NamedTuple):
    start: float
    end: float
    jobs: list[FleetJob]
    nodes: set[tuple[str, str]]  # cluster and name
    coverage: list[Step]
    simulated: bool
    doubled: int  # nodes with several targets
    unaccounted: int  # nodes whose jobs had no counters
    warnings: list[str]  # the server's
    incomplete: int = 0  # nodes that lack some of their jobs' counters
    impossible: bool = False  # values such as NaN were left out
