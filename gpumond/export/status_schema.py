"""The JSON of a node's status. docs/json.md is generated from the comments on the fields."""

from typing import Literal, TypedDict

from gpumond.model.finding import State
from gpumond.model.gpu import Fault, Values
from gpumond.model.shares import SplitJson, TimeSplitJson
from gpumond.wording.findings import FindingJson


class DriverJson(TypedDict):
    up: bool
    problem: str | None  # why NVML cannot be used
    driver_version: str | None
    # The driver gives an error, or hangs or crashes. Null also where permission is lacking.
    fault: Literal["error", "silent"] | None
    fault_since: float | None


class RecentXidJson(TypedDict):
    code: int
    count: int
    last_at: float | None
    meaning: str
    origin: Literal["hardware", "application", "notice", "unknown"]
    is_fault: bool  # false if its action is `ignore`, by default or by the site's setting
    needs_reset: bool


class GpuProcessJson(TypedDict):
    pid: int
    kind: Literal["compute", "graphics", "mps"]
    memory_bytes: int | None
    gpu_instance: int | None  # under MIG
    compute_instance: int | None  # under MIG
    name: str | None
    user: str | None
    job_id: str | None


class NvlinkJson(TypedDict):
    number: int
    state: Literal["up", "asleep", "down"] | None
    speed_bytes_per_second: float | None
    version: str | None
    remote_type: str | None  # `gpu`, `switch` or `npu`
    remote_bus_id: str | None
    remote_link: int | None
    capabilities: dict[str, bool]
    traffic: Values  # `{transmit,receive}_{bytes_total,raw_bytes_total,bytes_per_second}`
    errors: Values  # counts by type
    bit_error_rates: Values  # of NVLink 5: `effective` and `symbol`


class MigInstanceJson(TypedDict):
    gpu_instance: int
    compute_instance: int | None
    uuid: str
    profile: str | None  # such as `1g.10gb`
    job_ids: list[str]
    readings: Values  # shared by the compute instances of one GPU instance


class CardFields(TypedDict):
    index: int  # NVML's
    uuid: str | None
    model: str | None
    minor: int | None  # the N of `/dev/nvidiaN`
    pci_bus_id: str | None
    serial: str | None


class LiveGpuJson(CardFields, TimeSplitJson):
    """Its time split counts from the daemon's start."""

    up: bool  # whether it has fresh readings
    fault: Fault | None
    fault_since: float | None
    read_at: float | None  # when it was last read
    interval_seconds: float | None  # between its readings
    state: State
    waiting_ratio: float | None  # the share of the observed time in `recent` that it waited
    recent: SplitJson  # of about the last minute; all or none of its working time is unsplit
    unchecked: list[str]  # what cannot be judged about this GPU
    links_training: bool  # its NVLinks or the fabric are still coming up, after a boot or reset
    free: bool  # no job holds it, and no user's process is on it
    job_ids: list[str]
    # Under their [metrics'](metrics.md) names without `gpumond_gpu_`, and also the rates
    # `mean_power_watts` and `nvlink_{transmit,receive}_bytes_per_second`. One that is not known
    # is absent.
    readings: Values
    xids: dict[str, int]  # counts by code, since the boot
    recent_xids: list[RecentXidJson]  # those that still matter
    xids_watched: bool  # whether an XID would be seen now
    xids_supported: bool  # whether the driver reports XIDs for it
    xid_gap_seconds: float | None  # the recent time in which an XID could have been missed
    processes: list[GpuProcessJson] | None
    links: list[NvlinkJson]
    mig: list[MigInstanceJson]


class UsageFields(TimeSplitJson):
    allocated_seconds: float  # GPU time, which is the sum of the time split
    energy_joules: float | None
    peak_memory_bytes: float | None  # on one GPU
    cpu_seconds: float | None
    cpus: int | None  # allocated
    host_memory_used_bytes: int | None  # now, without the page cache
    host_memory_peak_bytes: int | None
    host_memory_limit_bytes: int | None


class LiveJobJson(UsageFields):
    """A job on this node."""

    job_id: str
    user: str
    account: str
    partition: str
    attributed_by: str  # how gpumond knows which GPUs it holds
    suspended: bool
    gpus: list[int]
    start: float
    end: float | None  # null while it runs
    partial: bool  # it began or ended unseen, so some of its time is left out
    unsplit_seconds: float | None  # all of `working_seconds` while any of its GPUs is only busy
    host_memory_source: Literal["cgroup", "processes"] | None  # the latter errs low
    findings: list[FindingJson]  # the latest of each kind
    unchecked: list[str]  # what cannot be judged now, or could not as it ended


class StatusJson(TypedDict):
    """What `gpumond status --json` prints, and `/api/v1/status` serves.

    The node is known to be fine only when `findings` and `unchecked` are both empty.
    """

    schema_version: int  # 1
    version: str  # gpumond's
    node: str
    source: Literal["nvml", "demo"]
    time: float  # of the readings
    paused_until: float | None  # the end of a pause
    nvml: DriverJson
    reload_problem: str | None  # why the last reload was refused
    state_problem: str | None  # why the state file cannot be written
    state_lost: bool  # whether a state file was lost
    scheduler: str  # its name, or `none`
    attribution_mismatches: list[str]  # where the scheduler's lists and the node disagree
    attribution_mismatch_kinds: list[Literal["job", "file"]]  # what each of those is about
    expected_gpus: int  # the setting `expect.gpus`
    gpus: list[LiveGpuJson]
    jobs: list[LiveJobJson]
    findings: list[FindingJson]  # the active ones, the gravest first
    unchecked: list[str]  # a sentence for each thing that cannot be judged now, with its remedy
    unchecked_reasons: list[str]  # a name for each kind of those on the node, such as `held_memory`
    faults_before_pause: list[FindingJson]  # findings on hardware that a pause keeps unchecked
    failing_checks: list[str]  # the names of the detector's checks that raise an error now
