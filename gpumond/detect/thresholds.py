"""What a site may tune. docs/detection.md gives the reason for each default."""

from dataclasses import dataclass

from gpumond.model.settings import duration, number, setting


@dataclass(frozen=True)
class Thresholds:
    waiting_share: float = setting(
        "0.3",
        number(0.1, 0.9),
        "share of its time that a GPU must wait to count as waiting, and for a finding",
    )
    peer_spread: float = setting(
        "0.15",
        number(0.02, 0.5),
        "how far the power of healthy GPUs that do the same work may differ",
    )
    pause: float = setting(
        "2m",
        duration("10s", "1h"),
        "one pause shorter than this, such as a checkpoint, is no finding",
    )
    hang_after: float = setting(
        "5m",
        duration("10s", "1d"),
        "how long a job must read busy and do no work to be hung; set it above your longest "
        "checkpoint",
    )
    idle_after: float = setting(
        "18m",
        duration("10s", "7d"),
        "how long a job may hold a GPU without using it",
    )
    clear_after: float = setting(
        "1m",
        duration("0s", "1h"),
        "how long the signs of a finding must be gone before it ends",
    )
    boot_grace: float = setting(
        "10m",
        duration("0s", "1d"),
        "how long after a boot NVLinks and the NVSwitch fabric may still be training",
    )
    error_memory: float = setting(
        "15m",
        duration("10s", "7d"),
        "how long an XID that needs no reset, or a rise in NVLink or ECC errors, stays a finding",
    )
