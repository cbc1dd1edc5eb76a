"""The settings of the schedulers."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gpumond.model.finding import OPTIONAL_DRAINS
from gpumond.model.settings import duration, optional_path, seconds, setting, some_of, switch

KUBELET_SOCKET = "/var/lib/kubelet/pod-resources/kubelet.sock"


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
    procfs: str = setting(
        "/proc", _folder, "where the host's procfs is mounted, also without Slurm"
    )
    cgroupfs: str = setting(
        "/sys/fs/cgroup", _folder, "where the host's cgroups are mounted, also without Slurm"
    )


def _server(text: str) -> str:
    if text and not re.fullmatch(r"https://([-.\w]+|\[[0-9a-fA-F:.]+\])(:[0-9]{1,5})?/?", text):
        raise ValueError("expected https://HOST:PORT")
    return text


@dataclass(frozen=True)
class KubernetesSettings:
    socket: Path | None = setting(
        KUBELET_SOCKET, optional_path, "the kubelet's pod-resources socket; empty turns it off"
    )
    api_server: str = setting(
        "", _server, "https://HOST:PORT of the API server; without it, the one that a pod is given"
    )
    service_account: Path = setting(
        "/var/run/secrets/kubernetes.io/serviceaccount",
        lambda text: Path(_folder(text)),
        "the folder with the `token` and `ca.crt` for the API server",
    )
    on_fault: frozenset[str] = setting(
        "",
        some_of("condition", "taint"),
        "what a hardware fault sets on the node: condition, taint; turning it on takes a restart",
    )
    drain_on: frozenset[str] = setting(
        "", some_of(*OPTIONAL_DRAINS), "more faults that do so, as for `check --drain-on`"
    )

    def expects_kubelet(self) -> bool:
        """Whether the site has named a socket, or has mounted the usual one in our pod."""
        if self.socket != Path(KUBELET_SOCKET):
            return self.socket is not None
        folder = Path(KUBELET_SOCKET).parent
        return "KUBERNETES_SERVICE_HOST" in os.environ and os.access(folder, os.F_OK)

    def has_kubelet(self) -> bool:
        return self.expects_kubelet() or bool(self.socket and os.access(self.socket, os.W_OK))


class JobSettings(NamedTuple):
    """What a scheduler is given of the configuration."""

    node_name: str = ""
    slurm: SlurmSettings = SlurmSettings()
    kubernetes: KubernetesSettings = KubernetesSettings()
