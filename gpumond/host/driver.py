"""What NVIDIA's kernel driver says in /proc."""

import re

from gpumond.host.procfs import PROC, entries, read

_INSTANCE_ACCESS = re.compile(r"^gpu[0-9]+/gi([0-9]+)/ci([0-9]+)/access ([0-9]+)$", re.MULTILINE)


def gpu_folders(procfs: str = PROC) -> list[str]:
    return [entry.path for entry in entries(f"{procfs}/driver/nvidia/gpus") or ()]


def device_minors(procfs: str) -> list[int]:
    details = "".join(read(f"{folder}/information") or "" for folder in gpu_folders(procfs))
    return sorted(map(int, re.findall(r"Device Minor:\s*([0-9]+)", details)))


def mig_instances(procfs: str, minors: list[str]) -> set[tuple[int, int]]:
    """The GPU instance and compute instance that each of these capability files gives access to."""
    table = _INSTANCE_ACCESS.findall(read(f"{procfs}/driver/nvidia-caps/mig-minors", 2**20) or "")
    return {(int(gi), int(ci)) for gi, ci, minor in table if minor in minors}
