"""`doctor` on Slurm: how jobs are found, and what attribution cannot do here."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpumond.jobs.settings import SlurmSettings
from gpumond.jobs.slurm import gres
from gpumond.jobs.slurm.cgroups import own_job
from gpumond.jobs.slurm.config import SlurmConfig, find_program
from gpumond.jobs.slurm.controller import Controller, NoAnswer
from gpumond.jobs.slurm.local import LocalJobs
from gpumond.jobs.slurm.mapping import read_mapping
from gpumond.model.checkup import Checkup
from gpumond.model.gpu import Gpu
from gpumond.model.job import Mismatch

JOBS_SHOWN = 4
OPEN_ONLY = "a job has only the GPUs that its processes open, and no GPU counts as free"
OR_FILES = "or have a prolog write files for slurm.mapping-dir"


def examine(
    local: LocalJobs, settings: SlurmSettings, gpus: Sequence[Gpu], mismatches: Sequence[Mismatch]
) -> Iterator[Checkup]:
    slurm, devices = local.config, gres.devices_of(gpus)
    if settings.mapping_dir:
        yield _mapping_files(settings.mapping_dir, devices)
    yield from _mismatches(mismatches)
    if not slurm.conf:
        yield _unconfigured(local)
        return
    yield Checkup("ok", "Slurm", f"{slurm.conf}; this node is {slurm.node}")
    yield from _discovery(local, settings)
    yield from _controller(slurm, settings)
    if job := own_job(settings):
        yield Checkup("limit", "Slurm", f"inside job {job}, gpumond sees only that job's GPUs")
    elif devices:
        yield from _numbering(slurm, devices, settings.procfs)


def _unconfigured(local: LocalJobs) -> Checkup:
    if local.has_slurm or find_program("scontrol"):
        text = f"no readable slurm.conf, so the controller is not asked; under Slurm, {OPEN_ONLY}"
        return Checkup("limit", "Slurm", text, "Set SLURM_CONF for gpumond.")
    return Checkup("ok", "Slurm", "not found, so a job is the processes that share a launcher")


def _mapping_files(folder: Path, devices: Sequence[gres.Device]) -> Checkup:
    if (mapping := read_mapping(folder, devices)) is None:
        text = f"cannot read {folder}, or a file in it, so no GPU counts as free"
        return Checkup("limit", "mapping files", text, "Create it at boot, readable by gpumond.")
    return Checkup("ok", "mapping files", f"jobs named in {folder}: {len(mapping)}")


def _discovery(local: LocalJobs, settings: SlurmSettings) -> Iterator[Checkup]:
    slurm = local.config
    if local.sees_all:
        places = " and ".join(local.directories)
        yield Checkup("ok", "jobs", f"found locally, in {places}; {len(local.steps_by_job)} now")
    else:
        text = f"cannot list {slurm.spool}, so a job is not seen until it opens a GPU"
        yield Checkup("limit", "jobs", text, "Start slurmd, and give its SlurmdSpoolDir mode 755.")
    if any(place != slurm.spool for place in local.directories):
        yield Checkup("ok", "cgroups", "they tie each process to its job")
    else:
        text = f"Slurm has none in {settings.cgroupfs}, so a process that detaches loses its job"
        fix = "Set ProctrackType=proctrack/cgroup. With cgroup v1 they appear with the first job."
        yield Checkup("limit", "cgroups", text, fix)
    if not (slurm.has_extern_step or settings.sweep_interval or settings.mapping_dir):
        text = "a job with no step on this node, as under salloc, is missed and its GPUs look free"
        fix = "Set PrologFlags=Contain in slurm.conf (it needs no script), or slurm.sweep-interval."
        yield Checkup("limit", "jobs", text, fix)


def _controller(slurm: SlurmConfig, settings: SlurmSettings) -> Iterator[Checkup]:
    if not settings.lookup:
        if settings.mapping_dir:
            yield Checkup("ok", "controller", "not asked; the mapping files name the jobs")
        else:
            fix = f"Turn slurm.lookup on, {OR_FILES}."
            yield Checkup("limit", "controller", f"not asked, so {OPEN_ONLY}", fix)
        return
    if slurm.hides_jobs:
        text = f"PrivateData=jobs: unless gpumond's user is a Slurm operator, {OPEN_ONLY}"
        fix = f"sacctmgr add user gpumond account=ACCOUNT adminlevel=operator, {OR_FILES}."
        yield Checkup("limit", "controller", text, fix)
    try:
        Controller(slurm, timeout=5).run("scontrol", "show", "node", slurm.node)
    except NoAnswer as error:
        fix = "Put scontrol on gpumond's PATH, and check that munge and slurmctld run."
        if re.search(r"Node \S+ not found", str(error)):
            fix = "Set slurm.node-name to the name that `sinfo -N` shows for this node."
        yield Checkup("limit", "controller", f"{error}; until it answers, {OPEN_ONLY}", fix)
    else:
        yield Checkup("ok", "controller", "answers, and is asked once for each new job")


def _numbering(
    slurm: SlurmConfig, devices: Sequence[gres.Device], procfs: str
) -> Iterator[Checkup]:
    needs_version = gres.needs_version(slurm, devices)
    version = Controller(slurm, timeout=5).version() if needs_version else None
    numbering = gres.number(slurm, devices, procfs, version)
    names = " ".join(device.name if device else "?" for device in numbering.devices)
    text = f"by {numbering.rule}; Slurm's 0, 1, ... are NVML's {names}"
    configured = sum(count for _, count in gres.configured_gpus(slurm.node_gres))
    minors, fix = [device.minor for device in devices], ""
    if None in numbering.devices or configured > len(devices):
        text = f"Slurm has GPUs that NVML does not show; {text}"
        fix = "Look for a lost GPU, or bring gres.conf and slurm.conf in line with the hardware."
    elif needs_version and not version:
        text = f"Slurm's version is unknown, and decides the order of MIG instances; {text}"
        fix = "Put scontrol on gpumond's PATH."
    elif numbering.rule == gres.ASSUMED_RULE and minors != sorted(minors):
        fix = "Keep a readable gres.conf beside slurm.conf: device minors are in another order."
    yield Checkup("limit" if fix else "ok", "index mapping", text, fix)


def _mismatches(mismatches: Sequence[Mismatch]) -> Iterator[Checkup]:
    if files := [one.text for one in mismatches if one.kind == "file"]:
        fix = "Name each file by a GPU's UUID, its NVML index, or INDEX.INSTANCE under MIG."
        yield Checkup("limit", "mapping files", "; ".join(files), fix)
    if jobs := [one.text for one in mismatches if one.kind == "job"]:
        fix = (
            "If every job does, the numbering is wrong: set AutoDetect=nvml in gres.conf, or name "
            "mapping files by UUID. ConstrainDevices=yes in cgroup.conf keeps a job on its GPUs."
        )
        yield Checkup("limit", "index mapping", "; ".join(jobs[-JOBS_SHOWN:]), fix)
