"""The JSON of `gpumond report`. docs/json.md is generated from the comments on the fields."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from gpumond.analysis.figures import CallsJson, GpuIdJson, RunFigures
from gpumond.wording.findings import FindingJson
from gpumond.wording.ranks import ProcessJson
from gpumond.wording.stack_time import TimeSharesJson


class VerdictJson(TypedDict):
    state: Literal["problem", "unused", "unknown", "fine"]
    text: str
    reasons: Sequence[str]  # the likely ones, if no GPU was used


class NodeProcessJson(ProcessJson):
    node: str | None


class AdviceJson(TypedDict):
    kind: str
    title: str
    evidence: str
    action: str  # the next step
    seconds_at_stake: float  # the GPU time that was lost
    gpus: list[GpuIdJson]
    phases: Sequence[str]  # those in which it was lost
    processes: list[NodeProcessJson]


class PaceChangeJson(TypedDict):
    time: float
    before_seconds: float  # the step time until then
    after_seconds: float
    gpus: list[GpuIdJson]


class LaunchJson(TypedDict):
    """A kernel, a copy or a memset."""

    rank: int | None
    start_seconds: float  # in the trace
    seconds: float
    name: str
    grid: Sequence[int] | None
    block: Sequence[int] | None
    stream: int | None
    bytes: int | None


class CollectiveJson(TypedDict):
    """A call at the root of a hang."""

    cause: str
    operation: str
    number: int  # its place among its group's calls
    group: str  # the process group's name
    group_description: str
    location: str | None  # `FILE:LINE` of the call
    waiting_ranks: list[int]  # those that wait in it
    missing_ranks: list[int]  # those that have not joined it
    suspect_ranks: list[int]


class FlightRecorderJson(TypedDict):
    """Ranks are global. A hang that the dumps show is also the report's first finding."""

    ranks: list[int]  # those with a dump
    ranks_without_dump: list[int]
    suspect_ranks: list[int]
    collectives: list[CollectiveJson]


class OtherRunJson(TypedDict):
    run: int  # as `--run` takes it
    cluster: str | None
    user: str | None
    first_seen: float
    last_seen: float


class JobJson(TypedDict):
    job_id: str
    cluster: str | None
    user: str | None
    account: str | None
    state: str  # `ended`, `no longer seen` or `running when last scraped`
    cpu_seconds: float | None
    cpus: int | None  # allocated, on all nodes
    host_memory_peak_bytes: float | None  # on any one node
    host_memory_limit_bytes: float | None  # likewise
    name: str  # as it was asked for
    run: int  # which of the id's runs in this cluster, from 1
    other_runs: list[OtherRunJson]


class _Extras(TypedDict, total=False):
    files: list[str]  # the run's files, in a comparison or among several runs
    job_id: str | None  # likewise
    flight_recorder: FlightRecorderJson  # given Flight Recorder dumps
    job: JobJson  # from `gpumond job`


class ReportJson(RunFigures, _Extras):
    """What `gpumond report --json` prints for one run, and `gpumond job --json` for a job."""

    schema_version: int  # 1
    version: str  # gpumond's
    commands: list[str]  # the programs that `gpumond profile` ran
    verdict: VerdictJson
    advice: list[AdviceJson]  # a hang first, and then by the GPU time lost
    findings: list[FindingJson]  # of all nodes
    findings_left_out: int  # the shortest, of a run with very many
    unchecked: list[str]  # what could not be judged, and how to change that; empty if all was
    pace_changes: list[PaceChangeJson]
    time_shares: list[TimeSharesJson]  # empty without Python stacks
    operators: list[CallsJson] | None  # the host's own time, in a trace with no CUDA events
    launches: list[LaunchJson] | None  # in order, with `--launches`
