"""Who holds which GPU under Slurm: from mapping files, else scontrol, else the GPUs in use."""

import math
from collections import deque
from collections.abc import Mapping, Sequence

from gpumond.host.timeout import call_with_timeout
from gpumond.jobs.owners import Owners
from gpumond.jobs.settings import JobSettings, SlurmSettings
from gpumond.jobs.slurm import gres
from gpumond.jobs.slurm.cgroups import own_job
from gpumond.jobs.slurm.controller import Controller
from gpumond.jobs.slurm.local import CONFIG_SECONDS, JobRun, LocalJobs
from gpumond.jobs.slurm.lookups import Lookups
from gpumond.jobs.slurm.mapping import read_mapping, unmatched_files
from gpumond.model.gpu import Gpu
from gpumond.model.job import Allocation, Hold, Job, Mismatch

# After this long without scontrol's answer, a new job gets the GPUs that it has open.
LOOKUP_WAIT_SECONDS = 6.0
VERSION_RETRY_SECONDS = 30.0
MAX_MISMATCHES = 16  # of each kind
MISMATCH_SECONDS = 86400.0  # so that `doctor` can still tell of a job that has ended


class SlurmTracker:
    def __init__(self, settings: SlurmSettings, node_hint: str) -> None:
        self._node_hint = node_hint
        self._start(settings)

    def update(self, gpus: Sequence[Gpu], now: float, settings: JobSettings) -> Allocation | None:
        if settings.slurm is not self._settings:
            self._reconfigure(settings.slurm)
        local, owners, folder = self._local, self._owners, self._settings.mapping_dir
        self.settling = False
        local.scan(now)
        self._update_numbering(gpus, now)
        if not (local.has_slurm or self._own_job or folder):
            return None
        owners.update(gpus, now, self._settings, frozenset(local.steps_by_job))

        mapping = read_mapping(folder, self._devices) if folder else None
        # Inside a job, the files of other jobs' GPUs match none that we see.
        unmatched = unmatched_files(folder, self._devices) if folder and not self._own_job else {}
        misfiled = {job_id for job_ids in unmatched.values() for job_id in job_ids}
        swept = self._lookups.swept()
        reported = {*owners.jobs, *(mapping or ()), *(swept or ())}
        runs = self._runs(reported, now)
        self._request_lookups(runs)

        complete = mapping is not None or (local.sees_all and not folder)
        complete &= swept is not None or not self._settings.sweep_interval
        jobs, cpus = [], {}
        for job_id, run in sorted(runs.items()):
            job, known = self._job(job_id, run, mapping, job_id in misfiled, now)
            if job.holds:
                job = job._replace(suspended=local.is_suspended(job_id, run, now))
            if (record := self._lookups.answers.get((job_id, run.token))) and record.cpus:
                cpus[job_id] = record.cpus
            jobs.append(job)
            complete &= known
        allocation = Allocation(
            tuple(jobs),
            owners.by_pid,
            "slurm",
            cgroups=local.cgroups.paths(),
            cpus=cpus,
            private=local.hides_jobs,
        )
        if not self._own_job:
            mismatches = [one for seen, one in self._mismatches if now - seen < MISMATCH_SECONDS]
            for name in sorted(unmatched)[:MAX_MISMATCHES]:
                mismatches.append(Mismatch(f"no GPU matches the mapping file {name!a}", "file"))
            return allocation._replace(complete=complete, mismatches=tuple(mismatches))
        scope = frozenset(hold.gpu for job in jobs if job.id == self._own_job for hold in job.holds)
        return allocation._replace(own_job=self._own_job, scope=scope)

    def close(self) -> None:
        self._lookups.close()

    def _start(self, settings: SlurmSettings) -> None:
        self._settings, self._lookups = settings, Lookups(settings)
        self._local = LocalJobs(settings, self._node_hint)
        self._owners = Owners(lambda lineage, _: self._local.job_of(lineage))
        self._own_job = own_job(settings)
        self._own_job_ended = False
        self._in_step = False  # under salloc, only SLURM_JOB_ID ties us to the job
        self._mig_layouts: dict[str, Gpu] = {}
        self._numbering_inputs: object = None
        self._devices: list[gres.Device] = []
        self._numbering = gres.Numbering("", ())
        self._version: gres.Version | None = None
        self._version_due = -math.inf
        self._mismatches: deque[tuple[float, Mismatch]] = deque(maxlen=MAX_MISMATCHES)
        self.settling = False

    def _reconfigure(self, new: SlurmSettings) -> None:
        """Keeps the known jobs and Slurm's answers, unless the paths or the node name changed."""
        old, self._settings = self._settings, new
        if (old.procfs, old.cgroupfs, old.node_name) != (new.procfs, new.cgroupfs, new.node_name):
            self.close()
            self._start(new)
        elif old != new:
            self.close()
            answers, self._lookups = self._lookups.answers, Lookups(new)
            self._lookups.answers = answers

    def _update_numbering(self, gpus: Sequence[Gpu], now: float) -> None:
        """A GPU that does not answer keeps its MIG instances, or later indexes would shift."""
        kept = [
            gpu._replace(instances=self._mig_layouts[gpu.card.key].instances)
            if gpu.read_at is None and not gpu.instances and gpu.card.key in self._mig_layouts
            else gpu
            for gpu in gpus
        ]
        shape = [(gpu.card, gpu.fault == "denied", [m.uuid for m in gpu.instances]) for gpu in kept]
        config = self._local.config
        if (config, shape) == self._numbering_inputs and now < self._version_due:
            return
        self._numbering_inputs, self._version_due = (config, shape), math.inf
        self._mig_layouts = {gpu.card.key: gpu for gpu in kept if gpu.instances}
        devices = gres.devices_of(kept)
        if gres.needs_version(config, devices):  # Slurm may be upgraded while we run
            version = call_with_timeout(1.0, Controller(config).version)
            self._version = version or self._version
            self._version_due = now + (CONFIG_SECONDS if self._version else VERSION_RETRY_SECONDS)
        numbering = gres.number(config, devices, self._settings.procfs, self._version)
        if numbering != self._numbering:  # the cause may be gone; if not, it is reported again
            self._numbering = numbering
            self._mismatches.clear()
            for run in self._local.runs.values():
                run.mismatched = False
        self._devices = gres.devices_of([gpu for gpu in kept if gpu.fault != "denied"])

    def _runs(self, reported: set[str], now: float) -> dict[str, JobRun]:
        if not self._own_job:
            return self._local.present(reported, now)
        before = self._local.runs.get(self._own_job)
        if not before:
            self._in_step = self._local.is_in_step(self._own_job)
        on_gpus, own = set(self._owners.jobs), {self._own_job}
        runs = self._local.present(on_gpus if self._in_step else on_gpus | own, now)
        self._own_job_ended |= bool(before) and runs.get(self._own_job) is not before
        visible = on_gpus - own if self._own_job_ended else on_gpus | own
        return {job_id: run for job_id, run in runs.items() if job_id in visible}

    def _can_look_up(self, job_id: str) -> bool:
        can_ask = self._settings.lookup and self._local.config.conf is not None
        return can_ask and job_id.isdecimal() and self._own_job in (None, job_id)

    def _request_lookups(self, runs: Mapping[str, JobRun]) -> None:
        if self._settings.lookup and self._local.config.conf:
            jobs = {
                (job_id, run.token): job_id in self._owners.jobs
                for job_id, run in runs.items()
                if self._can_look_up(job_id)
            }
            keep = {(job_id, run.token) for job_id, run in self._local.runs.items()}
            self._lookups.want(self._local.config, jobs, keep)

    def _job(
        self, job_id: str, run: JobRun, mapping: dict[str, Job] | None, misfiled: bool, now: float
    ) -> tuple[Job, bool]:
        """The job, and whether its list of GPUs is known to be complete."""
        answers, key = self._lookups.answers, (job_id, run.token)
        record, mapped = answers.get(key), (mapping or {}).get(job_id, Job(job_id))
        if use := self._owners.jobs.get(job_id):
            run.used = tuple(dict.fromkeys([*run.used, *use.holds]))
            run.uid = use.uid if run.uid is None else run.uid
        uid, owner = run.uid if mapped.uid is None else mapped.uid, record and record.owner
        user, uid, account = owner or (self._owners.user_names.get(uid), uid, "")
        job = Job(job_id, (), user, account, uid=uid, source="process", run=run.token)
        if record:
            job = job._replace(
                partition=record.partition, alias=record.alias, spans_nodes=record.spans_nodes
            )

        waits = self._can_look_up(job_id) and key not in answers and not self._lookups.failures
        if waits and now - run.first_seen < LOOKUP_WAIT_SECONDS:
            self.settling = True
            return job, False
        if mapped.holds:
            job, known = job._replace(holds=mapped.holds, source="file"), not misfiled
        elif record and record.gpus is not None:
            holds: Sequence[Hold | None] = self._numbering.holds(record.gpus)
            if job_id == self._own_job:
                holds = gres.granted(record.gpus, self._numbering, self._devices)
            job = job._replace(holds=tuple(filter(None, holds)), source="scontrol")
            known = None not in holds
        elif job_id == self._own_job:
            own = gres.from_environment(self._local.config, self._numbering, self._devices)
            return job._replace(holds=tuple(own)), False
        elif mapping is not None and not misfiled and not _outside(run.used, _all_holds(mapping)):
            job, known = job._replace(source="file"), True
        else:
            return job._replace(holds=run.used), False
        return self._checked(job, known, run, now)

    def _checked(self, job: Job, known: bool, run: JobRun, now: float) -> tuple[Job, bool]:
        """Compares the job's list of GPUs with those that it has opened."""
        unlisted = _outside(run.used, job.holds)
        if unlisted and not run.mismatched:
            run.mismatched = True
            opened, listed = (gres.names(one, self._devices) for one in (unlisted, job.holds))
            text = f"job {job.id} opened {opened}, but is listed with {listed}"
            self._mismatches.append((now, Mismatch(text)))
        if unlisted and self._believes_use(job, run, unlisted):
            return job._replace(holds=run.used, source="process"), False
        return job, known

    def _believes_use(self, job: Job, run: JobRun, unlisted: Sequence[Hold]) -> bool:
        """Whether the list is wrong. If not, the job has strayed onto a GPU that is not its own."""
        if self._local.config.constrains_devices:  # it can open no GPU but its own
            return True
        if not job.holds or len(unlisted) < len(run.used) or job.id == self._own_job:
            return False
        others = (other for other in self._owners.jobs.values() if other.id != job.id)
        return not any(hold in unlisted for other in others for hold in other.holds)


def _all_holds(mapping: Mapping[str, Job]) -> list[Hold]:
    return [hold for job in mapping.values() for hold in job.holds]


def _outside(used: Sequence[Hold], listed: Sequence[Hold]) -> list[Hold]:
    """Those of `used` that are not listed. A whole GPU stands for each of its MIG instances."""
    covered = {*listed, *(Hold(hold.gpu) for hold in listed)}
    return [hold for hold in used if hold not in covered and Hold(hold.gpu) not in listed]
