"""The files that a site's prolog writes for dcgm-exporter or for Jobstats."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpumond.host.procfs import entries, read_bytes
from gpumond.jobs.slurm.conf import decode
from gpumond.jobs.slurm.gres import Unit
from gpumond.model.job import Hold

MAX_FILE_BYTES = 4096

_LINE = re.compile(r"^[ \t]*([\w.:+-]{1,64})(?:[ \t]+([0-9]{1,10}))?[ \t]*$", re.MULTILINE)


class Claim(NamedTuple):
    holds: tuple[Hold, ...] = ()
    uid: int | None = None


def read_claims(folder: Path, units: Sequence[Unit]) -> dict[str, Claim] | None:
    """By job id. None if the folder or one of its files cannot be read."""
    found = entries(str(folder))
    if found is None:
        return None
    paths = {entry.name: entry.path for entry in found if not entry.is_dir()}
    names: dict[Hold, tuple[str, str]] = {}  # a UUID comes before a number, as in Jobstats
    for unit in units:
        names[Hold(unit.hold.gpu)] = unit.hold.gpu, str(unit.nvml_index)
        if unit.hold.mig_uuid:
            names[unit.hold] = unit.hold.mig_uuid, f"{unit.nvml_index}.{unit.gpu_instance}"
    claims: dict[str, Claim] = {}
    for hold, choices in names.items():
        if path := next((paths[name] for name in choices if name in paths), None):
            data = read_bytes(path, MAX_FILE_BYTES)
            if data is None and Path(path).exists():
                return None
            for job_id, uid in dict(_LINE.findall(decode(data or b""))).items():
                claim = claims.get(job_id, Claim())
                claims[job_id] = Claim((*claim.holds, hold), int(uid) if uid else claim.uid)
    return claims
