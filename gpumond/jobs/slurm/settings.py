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
    lookup: bool = setting("true", switch, "ask scontrol, once for each new job, for its GPUs")
    jitter: float = setting(
        "3s", duration(most="1h"), "longest random delay before a look-up; widen it on large sites"
    )
    sweep_interval: float = setting(
        "0",
        _sweep_interval,
        "ask squeue about this often for jobs that leave no trace on the node; 0 never does",
    )
    mapping_dir: Path | None = setting(
        "", optional_path, "a folder where a prolog writes dcgm-exporter's or Jobstats' job files"
    )
    node_name: str = setting("", str.strip, "Slurm's name for this node, if it cannot be found")
    procfs: str = setting("/proc", _folder, "where the host's procfs is mounted")
    cgroupfs: str = setting("/sys/fs/cgroup", _folder, "where the host's cgroups are mounted")
