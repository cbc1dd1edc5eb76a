"""The files that a site's prolog writes for dcgm-exporter or for Jobstats."""

import re
from collections.abc import Sequence
from pathlib import Path

from gpumond.host.procfs import entries, read_bytes
from gpumond.jobs.slurm.config import decode
from gpumond.jobs.slurm.gres import Device
from gpumond.model.job import Hold, Job

MAX_FILE_BYTES = 4096

_LINE = re.compile(r"^[ \t]*([\w.:+-]{1,64})(?:[ \t]+([0-9]{1,10}))?[ \t]*$", re.MULTILINE)


def read_mapping(folder: Path, devices: Sequence[Device]) -> dict[str, Job] | None:
    """By job id. None if the folder or one of its files cannot be read."""
    found = entries(str(folder))
    if found is None:
        return None
    paths = {entry.name: entry.path for entry in found if not entry.is_dir()}
    jobs: dict[str, Job] = {}
    for hold, choices in _file_names(devices).items():
        if path := next((paths[name] for name in choices if name in paths), None):
            data = read_bytes(path, MAX_FILE_BYTES)
            if data is None and Path(path).exists():
                return None
            for job_id, uid in dict(_LINE.findall(decode(data or b""))).items():
                job = jobs.get(job_id, Job(job_id))
                uid = int(uid) if uid else job.uid
                jobs[job_id] = job._replace(holds=(*job.holds, hold), uid=uid)
    return jobs


def unmatched_files(folder: Path, devices: Sequence[Device]) -> dict[str, set[str]]:
    """The jobs in each file whose name is that of no GPU. A hidden file is being written."""
    known = {name for names in _file_names(devices).values() for name in names}
    unmatched = {}
    for entry in (entries(str(folder)) or ()) if devices else ():
        if entry.name not in known and not entry.name.startswith(".") and entry.is_file():
            text = decode(read_bytes(entry.path, MAX_FILE_BYTES) or b"")
            if job_ids := {job_id for job_id, _ in _LINE.findall(text)}:
                unmatched[entry.name] = job_ids
    return unmatched


def _file_names(devices: Sequence[Device]) -> dict[Hold, tuple[str, str]]:
    """A UUID comes before a number, as in Jobstats."""
    names = {}
    for device in devices:
        names[Hold(device.hold.gpu)] = device.hold.gpu, str(device.nvml_index)
        if device.hold.mig_uuid:
            names[device.hold] = device.hold.mig_uuid, device.name
    return names
