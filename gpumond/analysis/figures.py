"""A run's figures, under the names of the report's JSON. A comparison is made from these.

docs/json.md is generated from the comments on the fields.
"""

from typing import TypedDict

from gpumond.model.shares import SplitJson


class UsageJson(SplitJson):
    """The figures of one GPU or of several, in a run or in one of its phases."""

    seconds: float  # GPU time, which is the sum of the time split
    step_seconds: float | None  # the period at which the work repeats, so possibly a micro-batch
    flops_ratio: float | None  # the mean share of the peak tensor throughput in use
    utilization_ratio: float | None  # the mean
    power_watts: float | None  # the mean
    energy_joules: float | None
    peak_memory_bytes: float | None  # on one GPU
    nvlink_transmit_bytes: float | None
    nvlink_receive_bytes: float | None
    pcie_transmit_bytes: float | None
    pcie_receive_bytes: float | None


class PhaseJson(UsageJson):
    name: str | None  # null for the time outside any phase


class GpuIdJson(TypedDict):
    node: str | None
    index: int
    uuid: str | None


class ReportedGpuJson(GpuIdJson, UsageJson):
    model: str | None
    memory_total_bytes: float | None
    phases: list[PhaseJson]
    suspect: bool  # whether other GPUs waited for it


class CallsJson(TypedDict):
    """All calls of one kernel, copy, function or operator."""

    name: str
    time_ratio: float | None  # its share of its table's time
    seconds: float
    calls: int
    mean_seconds: float
    min_seconds: float
    max_seconds: float


class TracedRankJson(TypedDict):
    rank: int | None
    file: str
    device: int | None
    steps: int | None  # null if the trace marks none, as are the next three
    step_seconds: float | None  # the mean
    step_min_seconds: float | None
    step_max_seconds: float | None
    seconds: float  # of all steps; the next four add up to it
    compute_seconds: float
    communication_seconds: float  # in collectives that no compute overlaps
    data_loading_seconds: float
    idle_seconds: float
    collective_seconds: float  # in collectives, overlapped or not


class TracedRanksJson(TypedDict):
    ranks: list[TracedRankJson]
    stragglers: list[int | None]  # the ranks that the others wait for
    skipped_events: int  # flawed events, whose time may show as idle
    notes: list[str]


class RunFigures(TypedDict):
    simulated: bool  # whether any readings come from the demo
    nodes: list[str | None]
    dated: bool  # false if a log has no date, so that only differences of time have meaning
    start: float | None  # of the readings; null if there are none, as with traces alone
    end: float | None
    total: UsageJson  # of all GPUs
    phases: list[PhaseJson]  # of all GPUs; empty if the run marked none
    gpus: list[ReportedGpuJson]
    trace: dict[str, list[CallsJson]] | None  # `kernels`, `copies` and `api_calls`, given a trace
    trace_ranks: TracedRanksJson | None  # given a trace


def duration(run: RunFigures) -> float:
    return (run["end"] or 0) - (run["start"] or 0)


def traced_ranks(run: RunFigures) -> list[TracedRankJson]:
    return run["trace_ranks"]["ranks"] if run["trace_ranks"] else []
