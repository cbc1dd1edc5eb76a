"""Puts local evidence, Slurm's answers and the GPUs' processes together: who holds which GPU."""

import time
from collections.abc import Mapping, Sequence

from gpumond.host.procfs import Procfs
from gpumond.jobs.owners import Owners
from gpumond.jobs.slurm import gres, inside
from gpumond.jobs.slurm.local import LocalJobs, Run
from gpumond.jobs.slurm.lookups import Lookups
from gpumond.jobs.slurm.mapping import Claim, read_claims
from gpumond.jobs.slurm.scontrol import Record
from gpumond.jobs.slurm.settings import SlurmSettings
from gpumond.model.gpu import Gpu
from gpumond.model.job import Allocation, Hold, Job

# How long a new job waits for Slurm's answer before its processes have to do.
PATIENCE_SECONDS = 6.0


class Attribution:
    def __init__(self, settings: SlurmSettings, node_name: str = "") -> None:
        self._settings, self._node_name = settings, node_name
        procfs = Procfs(settings.procfs)
        self._local = LocalJobs(settings, node_name, procfs)
        self._owners, self._lookups = Owners(procfs), Lookups(settings)
        self._own = inside.own_job(settings.procfs, settings.cgroupfs)
        self._own_ended = False
        self._in_step = False  # else only a variable says that we are in the job, as under salloc
        self._layouts: dict[str, Gpu] = {}
        self._numbered: object = None
        self._units: list[gres.Unit] = []
        self._numbering = gres.Numbering("", ())
        self.settling = False  # a new job still waits for Slurm's answer

    def update(self, gpus: Sequence[Gpu], now: float) -> Allocation:
        local, owners = self._local, self._owners
        local.scan(now)
        gpus = self._number(gpus)
        slurm = bool(local.has_slurm or self._own or self._settings.mapping_dir)
        owners.update(gpus, local.job_of if slurm else None, frozenset(local.traces), now)
        if not slurm:
            return Allocation(self._launched(), owners.by_pid)

        folder = self._settings.mapping_dir
        claims = read_claims(folder, self._units) if folder else None
        sweep = self._lookups.sweep
        swept = time.monotonic() < sweep.expires
        reported = {*owners.uses, *(claims or ()), *(sweep.job_ids if swept else ())}
        runs = self._runs(reported, now)
        self._ask(runs)

        self.settling = False
        complete = claims is not None or (local.sees_all and not folder)
        complete &= swept or not self._settings.sweep_interval
        jobs = []
        for job_id, run in sorted(runs.items()):
            job, known = self._job(job_id, run, claims, now)
            if job.holds:
                job = job._replace(suspended=local.is_suspended(job_id, run, now))
            jobs.append(job)
            complete &= known
        if not self._own:
            return Allocation(tuple(jobs), owners.by_pid, "slurm", complete)
        scope = frozenset(hold.gpu for job in jobs if job.id == self._own for hold in job.holds)
        return Allocation(tuple(jobs), owners.by_pid, "slurm", False, self._own, scope)

    def reconfigured(self, settings: SlurmSettings) -> "Attribution":
        """Running jobs stay the same runs, and are not asked about again, if it can be helped."""
        self.close()
        old, answers = self._settings, self._lookups.answers
        if any(
            getattr(old, n) != getattr(settings, n) for n in ("procfs", "cgroupfs", "node_name")
        ):
            return Attribution(settings, self._node_name)
        self._settings, self._lookups = settings, Lookups(settings)
        self._lookups.answers = answers
        return self

    def close(self) -> None:
        self._lookups.close()

    def _number(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        """A GPU that is not answering keeps its MIG instances, or the later ones would shift."""
        kept = [
            gpu._replace(instances=self._layouts[gpu.card.key].instances)
            if gpu.read_at is None and not gpu.instances and gpu.card.key in self._layouts
            else gpu
            for gpu in gpus
        ]
        shape = [(gpu.card, gpu.fault == "denied", [m.uuid for m in gpu.instances]) for gpu in kept]
        if (self._local.site, shape) != self._numbered:
            self._numbered = self._local.site, shape
            self._layouts = {gpu.card.key: gpu for gpu in kept if gpu.instances}
            units = gres.units_of(kept)
            self._numbering = gres.number(self._local.site, units, self._settings.procfs)
            self._units = gres.units_of([gpu for gpu in kept if gpu.fault != "denied"])
        return kept

    def _launched(self) -> tuple[Job, ...]:
        return tuple(
            Job(job_id, use.holds, self._owners.name_of(use.uid), uid=use.uid, source="launcher")
            for job_id, use in sorted(self._owners.uses.items())
        )

    def _runs(self, reported: set[str], now: float) -> dict[str, Run]:
        if not self._own:
            return self._local.present(reported, now)
        before = self._local.runs.get(self._own)
        if not before:
            self._in_step = self._local.is_in_step(self._own)
        runs = self._local.present({*self._owners.uses, *[self._own] * (not self._in_step)}, now)
        self._own_ended |= bool(before) and runs.get(self._own) is not before
        wanted = {*self._owners.uses, self._own} - ({self._own} if self._own_ended else set())
        return {job_id: run for job_id, run in runs.items() if job_id in wanted}

    def _asks_about(self, job_id: str) -> bool:
        can_ask = self._settings.lookup and self._local.site.conf is not None
        return can_ask and job_id.isdecimal() and self._own in (None, job_id)

    def _ask(self, runs: Mapping[str, Run]) -> None:
        if self._settings.lookup and self._local.site.conf:
            jobs = {
                (job_id, run.token): job_id in self._owners.uses
                for job_id, run in runs.items()
                if self._asks_about(job_id)
            }
            keep = {(job_id, run.token) for job_id, run in self._local.runs.items()}
            self._lookups.want(self._local.site, jobs, keep)

    def _job(
        self, job_id: str, run: Run, claims: Mapping[str, Claim] | None, now: float
    ) -> tuple[Job, bool]:
        """The job, and whether all that it holds is known."""
        answers, key = self._lookups.answers, (job_id, run.token)
        record, claim = answers.get(key), (claims or {}).get(job_id, Claim())
        if use := self._owners.uses.get(job_id):
            run.used = tuple(dict.fromkeys([*run.used, *use.holds]))
            run.uid = use.uid if run.uid is None else run.uid
        job = self._described(job_id, run, record, run.uid if claim.uid is None else claim.uid)

        waits = self._asks_about(job_id) and key not in answers and not self._lookups.failing
        if waits and now - run.first_seen < PATIENCE_SECONDS:
            self.settling = True
            return job, False
        if claim.holds:
            return job._replace(holds=claim.holds, source="file"), True
        if record and record.grants is not None:
            holds = self._granted(job_id, record.grants)
            # Under ConstrainDevices a job cannot stray, so it is our numbering that is wrong.
            held = {hold.gpu for hold in holds if hold}
            misled = self._local.site.constrains_devices and any(
                h.gpu not in held for h in run.used
            )
            if not misled:
                job = job._replace(holds=tuple(filter(None, holds)), source="scontrol")
                return job, None not in holds
        elif job_id == self._own:
            own = inside.from_environment(self._local.site, self._numbering, self._units)
            return job._replace(holds=tuple(own)), False
        elif claims is not None and all(_is_claimed(hold, claims) for hold in run.used):
            return job._replace(source="file"), True
        return job._replace(holds=run.used), False

    def _described(self, job_id: str, run: Run, record: Record | None, uid: int | None) -> Job:
        job = Job(
            job_id, partition=record.partition if record else "", source="process", run=run.token
        )
        if record and (person := record.person):
            return job._replace(user=person.user, account=person.account, uid=person.uid)
        return job._replace(user=self._owners.name_of(uid), uid=uid)

    def _granted(self, job_id: str, grants: Sequence[gres.Grant]) -> Sequence[Hold | None]:
        if job_id == self._own:
            return inside.granted(grants, self._numbering, self._units)
        return self._numbering.holds(grants)


def _is_claimed(hold: Hold, claims: Mapping[str, Claim]) -> bool:
    return any(hold in claim.holds for claim in claims.values())
