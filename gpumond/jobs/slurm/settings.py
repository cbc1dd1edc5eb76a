"""The section `slurm` of the configuration."""

from dataclasses import dataclass
from pathlib import Path

from gpumond.model.settings import duration, optional_path, seconds, setting, switch


def _sweep_interval(text: str) -> float:
    return 0.0 if seconds(text) == 0 else duration("10s")(text)


def _folder(text: str) -> str:
    if not optional_path(text):
        raise ValueError("expected a path")
    return text


@dataclass(frozen=True)
class SlurmSettings:
    lookup: bool = setting("true", switch, "ask scontrol once for the GPUs of each new job")
    jitter: float = setting(
        "3s", duration(most="1h"), "longest random delay before a lookup; raise on large sites"
    )
    sweep_interval: float = setting(
        "0",
        _sweep_interval,
        "how often to run squeue to find jobs with no step on this node; 0 turns it off",
    )
    mapping_dir: Path | None = setting(
        "", optional_path, "directory of a prolog's job files for dcgm-exporter or Jobstats"
    )
    node_name: str = setting("", str.strip, "Slurm's name for this node, if it is not detected")
    procfs: str = setting("/proc", _folder, "where the host's procfs is mounted")
    cgroupfs: str = setting("/sys/fs/cgroup", _folder, "where the host's cgroups are mounted")
