"""The settings of the schedulers."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gpumond.model.settings import duration, optional_path, seconds, setting, switch


def _sweep_interval(text: str) -> float:
    return 0.0 if seconds(text) == 0 else duration("10s")(text)


def _folder(text: str) -> str:
    if not optional_path(text):
        raise ValueError("expected a path")
    return text


def _entries(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def _processes(text: str) -> tuple[str, ...]:
    if any("" in entry.split(":", 1) or entry.startswith("/") for entry in _entries(text)):
        raise ValueError("expected NAME or USER:NAME, with no folder, separated by commas")
    return _entries(text)


def _cgroups(text: str) -> tuple[str, ...]:
    if not all(entry.startswith("/") and entry.strip("/") for entry in _entries(text)):
        raise ValueError("expected paths such as /system.slice/NAME.service, separated by commas")
    return _entries(text)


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
    allowed_processes: tuple[str, ...] = setting(
        "", _processes, "processes outside jobs that are not stray: USER:NAME, or a system NAME"
    )
    allowed_cgroups: tuple[str, ...] = setting(
        "", _cgroups, "cgroups whose processes are not stray, such as /system.slice/NAME.service"
    )
    node_name: str = setting("", str.strip, "Slurm's name for this node, if it is not detected")
    procfs: str = setting("/proc", _folder, "where the host's procfs is mounted")
    cgroupfs: str = setting("/sys/fs/cgroup", _folder, "where the host's cgroups are mounted")


class JobSettings(NamedTuple):
    """What a scheduler is given of the configuration."""

    node_name: str = ""
    slurm: SlurmSettings = SlurmSettings()
