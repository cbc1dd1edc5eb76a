"""What `doctor` finds of Slurm: how jobs are found, and what attribution cannot do here."""

import re
import time
from collections.abc import Iterator, Sequence

from gpumond.daemon.client import Json
from gpumond.daemon.config import Config
from gpumond.health.doctor.note import Note
from gpumond.health.node_status import Look
from gpumond.host.procfs import Procfs
from gpumond.jobs.slurm import gres
from gpumond.jobs.slurm.config import SlurmConfig, find_program
from gpumond.jobs.slurm.controller import Controller, NoAnswer
from gpumond.jobs.slurm.inside import own_job
from gpumond.jobs.slurm.local import LocalJobs
from gpumond.jobs.slurm.mapping import read_claims
from gpumond.jobs.slurm.settings import SlurmSettings
from gpumond.model.gpu import Card, Gpu, MigInstance
from gpumond.wording.text import gpu_names

BY_PROCESS = "a job has only the GPUs that its processes open, and no GPU counts as free"
FILES = "or have a prolog write files for slurm.mapping-dir"


def examine_slurm(seen: Look, config: Config) -> Iterator[Note]:
    settings = config.slurm
    local = LocalJobs(settings, config.node_name, Procfs(settings.procfs))
    local.scan(time.time())
    site = local.site
    gpus: Sequence[Json] = seen.status["gpus"] if seen.status else []
    units = gres.units_of([_identity(gpu) for gpu in gpus])
    if settings.mapping_dir:
        yield _mapping_files(settings, units)
    if not site.conf:
        yield _unconfigured(local)
        return
    yield Note("ok", "Slurm", f"{site.conf}; this node is {site.node}")
    yield from _discovery(local, settings)
    yield from _controller(site, settings)
    if job := own_job(settings.procfs, settings.cgroupfs):
        yield Note("limit", "Slurm", f"inside job {job}, gpumond sees only that job's GPUs")
    elif units:
        yield from _numbering(site, units, settings.procfs)
    if seen.through == "daemon":
        yield from _contradictions(gpus)


def _identity(gpu: Json) -> Gpu:
    instances = (MigInstance(m["gpu_instance"], m["uuid"], m["profile"]) for m in gpu["mig"])
    card = Card(gpu["index"], gpu["uuid"], gpu["model"], gpu["minor"])
    return Gpu(card, instances=tuple(instances))


def _unconfigured(local: LocalJobs) -> Note:
    if local.has_slurm or find_program("scontrol"):
        text = f"no readable slurm.conf, so the controller is not asked; under Slurm, {BY_PROCESS}"
        return Note("limit", "Slurm", text, "Set SLURM_CONF for gpumond.")
    return Note("ok", "Slurm", "not found, so a job is the processes that share a launcher")


def _mapping_files(settings: SlurmSettings, units: Sequence[gres.Unit]) -> Note:
    assert settings.mapping_dir
    if (claims := read_claims(settings.mapping_dir, units)) is None:
        text = f"cannot read {settings.mapping_dir}, or a file in it, so no GPU counts as free"
        return Note("limit", "mapping files", text, "Create it at boot, readable by gpumond.")
    return Note("ok", "mapping files", f"jobs named in {settings.mapping_dir}: {len(claims)}")


def _discovery(local: LocalJobs, settings: SlurmSettings) -> Iterator[Note]:
    site = local.site
    if local.sees_all:
        places = " and ".join(local.evidence)
        yield Note("ok", "jobs", f"found locally, in {places}; {len(local.traces)} now")
    else:
        text = f"cannot list {site.spool}, so a job is not seen until it opens a GPU"
        yield Note("limit", "jobs", text, "Start slurmd, and give its SlurmdSpoolDir mode 755.")
    if any(place != site.spool for place in local.evidence):
        yield Note("ok", "cgroups", "they tie each process to its job")
    else:
        text = f"Slurm has none in {settings.cgroupfs}, so a process that detaches loses its job"
        fix = "Set ProctrackType=proctrack/cgroup. With cgroup v1 they appear with the first job."
        yield Note("limit", "cgroups", text, fix)
    if not (site.contains or settings.sweep_interval or settings.mapping_dir):
        text = "a job with no step on this node, as under salloc, is missed and its GPUs look free"
        fix = "Set PrologFlags=Contain in slurm.conf (it needs no script), or slurm.sweep-interval."
        yield Note("limit", "jobs", text, fix)


def _controller(site: SlurmConfig, settings: SlurmSettings) -> Iterator[Note]:
    if not settings.lookup:
        if settings.mapping_dir:
            yield Note("ok", "controller", "not asked; the mapping files name the jobs")
        else:
            fix = f"Turn slurm.lookup on, {FILES}."
            yield Note("limit", "controller", f"not asked, so {BY_PROCESS}", fix)
        return
    if site.hides_jobs:
        text = f"PrivateData=jobs: unless gpumond's user is a Slurm operator, {BY_PROCESS}"
        fix = f"sacctmgr add user gpumond account=ACCOUNT adminlevel=operator, {FILES}."
        yield Note("limit", "controller", text, fix)
    try:
        Controller(timeout=5).run(site, "scontrol", "show", "node", site.node)
    except NoAnswer as error:
        fix = "Put scontrol on gpumond's PATH, and check that munge and slurmctld run."
        if re.search(r"Node \S+ not found", str(error)):
            fix = "Set slurm.node-name to the name that `sinfo -N` shows for this node."
        yield Note("limit", "controller", f"{error}; until it answers, {BY_PROCESS}", fix)
    else:
        yield Note("ok", "controller", "answers, and is asked once for each new job")


def _numbering(site: SlurmConfig, units: Sequence[gres.Unit], procfs: str) -> Iterator[Note]:
    numbering = gres.number(site, units, procfs)
    names = " ".join(map(_name, numbering.units))
    text = f"by {numbering.rule}; Slurm's 0, 1, ... are NVML's {names}"
    configured = sum(count for _, count in gres.wanted(site.node_gres))
    if None in numbering.units or configured > len(units):
        fix = "Look for a lost GPU, or bring gres.conf and slurm.conf in line with the hardware."
        yield Note("limit", "index mapping", f"Slurm has GPUs that NVML does not show; {text}", fix)
    elif numbering.rule == gres.GUESS and units != sorted(units, key=lambda unit: unit.minor):
        fix = "Keep a readable gres.conf beside slurm.conf: device minors are in another order."
        yield Note("limit", "index mapping", text, fix)
    else:
        yield Note("ok", "index mapping", text)


def _name(unit: gres.Unit | None) -> str:
    if not unit:
        return "?"
    return f"{unit.nvml_index}.{unit.gpu_instance}" if unit.hold.mig_uuid else str(unit.nvml_index)


def _contradictions(gpus: Sequence[Json]) -> Iterator[Note]:
    astray = [
        gpu["index"]
        for gpu in gpus
        if any(p["job_id"] not in (None, *gpu["job_ids"]) for p in gpu["processes"] or ())
    ]
    if astray:
        text = f"jobs use {gpu_names(astray)} without holding them by this mapping"
        fix = (
            "If every job does, CUDA's order is not Slurm's: set AutoDetect=nvml in gres.conf. "
            "ConstrainDevices=yes in cgroup.conf keeps each job on its own GPUs."
        )
        yield Note("limit", "index mapping", text, fix)
