"""Accounting: each job's usage on this node is the sum of its GPUs' buckets."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpumond.model import mig
from gpumond.model.finding import Verdict
from gpumond.model.gpu import Gpu, MigInstance
from gpumond.model.job import LINGER_SECONDS, HostUsage, Job, Usage
from gpumond.model.readings import MEMORY_USED
from gpumond.model.snapshot import Frame
from gpumond.model.split import Bucket, TimeSplit

MAX_FINISHED = 64


class Account(NamedTuple):
    """A job's usage, as one daemon hands it to the next."""

    usage: Usage
    counted_until: float


class Ledger:
    def __init__(self) -> None:
        self._accounts: dict[str, Usage] = {}
        self._gpus: dict[str, Gpu] = {}  # of the latest frame, by Card.key
        self._layouts: dict[str, Gpu] = {}  # each GPU when it last listed MIG instances
        self._counted_until = 0.0
        self._cpu_read: dict[str, float] = {}  # the latest reading that an account has counted
        self._inherited: dict[str, Account] = {}  # running jobs that we have yet to find again
        self._under_way: set[tuple[str, str]] = set()  # the id and run of jobs that began unseen
        self._starting = False  # until the GPUs have first been read, and the jobs found

    def take_over(self, accounts: Iterable[Account]) -> None:
        """From now on, a job that is found running and has no account began unseen."""
        self._starting = True
        for account in accounts:
            if account.usage.end is None:
                self._inherited[account.usage.job.id] = account
            else:
                self._accounts[account.usage.job.id] = account.usage

    def accounts(self) -> tuple[Account, ...]:
        own = (Account(one, one.end or self._counted_until) for one in self._accounts.values())
        return *self._inherited.values(), *own

    def update(self, frame: Frame, verdict: Verdict) -> tuple[Usage, ...]:
        """One for each job id: the running jobs that hold a GPU, and those just finished."""
        self._drop_finished(frame.time)
        # When jobs change, each GPU closes an extra bucket, which belongs to the previous jobs.
        last = {bucket.card.key: bucket for bucket in verdict.buckets}
        self._charge(bucket for bucket in verdict.buckets if bucket is not last[bucket.card.key])
        self._note_unseen(frame)
        self._gpus = {gpu.card.key: gpu for gpu in frame.gpus}
        self._layouts |= {key: gpu for key, gpu in self._gpus.items() if gpu.instances}
        self._open_and_close(frame)
        self._close_inherited(frame)
        if verdict.buckets:
            self._counted_until = frame.time
        self._charge(last.values())
        holders = frame.allocation.holders_by_gpu()
        for job_id, usage in self._accounts.items():
            if usage.end is None:
                held = {hold.gpu for hold in usage.job.holds}
                keys = held & self._gpus.keys() & holders.keys()
                used = [_memory(usage.job, self._gpus[k], len(holders[k]), frame) for k in keys]
                known = [n for n in (usage.peak_memory_bytes, *used) if n is not None]
                usage = usage._replace(
                    peak_memory_bytes=max(known, default=None),
                    unchecked=tuple(one for one in verdict.unchecked if one.concerns(held)),
                    host=self._host(usage, frame),
                )
            if usage.end in (None, frame.time):
                self._accounts[job_id] = _with_findings(usage, verdict)
        unseen = (account.usage for account in self._inherited.values())
        return *self._accounts.values(), *(_with_findings(usage, verdict) for usage in unseen)

    def _host(self, usage: Usage, frame: Frame) -> HostUsage:
        job, known = usage.job, usage.host
        new, cpu = frame.host_usage.get((job.id, job.run), HostUsage()), known.cpu_seconds
        if (read := new.cpu_seconds) is not None:
            before, self._cpu_read[job.id] = self._cpu_read.get(job.id), read
            if cpu is None or before is None:
                cpu = max(cpu or 0, read)
            elif read >= before:
                cpu += read - before
            elif job.scheduled:  # it had no step here for a moment, and has a new cgroup
                cpu += read
        sizes = [n for n in (known.peak_bytes, new.memory_bytes) if n is not None]
        return HostUsage(
            cpu,
            new.cpus or frame.allocation.cpus.get(job.id) or known.cpus,
            new.memory_bytes,
            new.limit_bytes or known.limit_bytes,
            new.memory_source or known.memory_source,
            max(sizes, default=None),
        )

    def _note_unseen(self, frame: Frame) -> None:
        """Slurm's jobs are seen without the driver, but a launcher's are not."""
        if not (self._starting or self._under_way or self._unread()):
            return
        self._under_way = {
            (job.id, job.run)
            for job in frame.allocation.jobs
            if self._starting
            or (job.id, job.run) in self._under_way
            or (not job.scheduled and self._unread())
        }
        answered = [gpu.read_at is not None or gpu.fault for gpu in frame.gpus]
        self._starting &= frame.allocation.pending or not (answered and all(answered))

    def _unread(self) -> bool:
        return bool(self._gpus) and all(gpu.read_at is None for gpu in self._gpus.values())

    def _close_inherited(self, frame: Frame) -> None:
        if self._inherited and not self._starting:
            for job_id in self._inherited.keys() - {job.id for job in frame.allocation.jobs}:
                usage = self._inherited.pop(job_id).usage
                self._accounts[job_id] = usage._replace(end=frame.time, partial=True)

    def _open_and_close(self, frame: Frame) -> None:
        jobs = {job.id: job for job in frame.allocation.jobs}
        for job_id, known in self._accounts.items():
            job = jobs.pop(job_id, None) if known.end is None else None
            if job and job.run == known.job.run:
                self._accounts[job_id] = known._replace(job=job) if job.holds else known
            elif known.end is None:  # its next run, if any, opens an account with the next frame
                self._accounts[job_id] = known._replace(end=frame.time)
        for job in jobs.values():
            if job.holds:
                self._accounts[job.id] = self._open(job, frame)

    def _open(self, job: Job, frame: Frame) -> Usage:
        """A job that had no step here for a moment carries on. A requeued one starts again."""
        if inherited := self._inherited.pop(job.id, None):
            usage, keys = inherited.usage, {hold.gpu for hold in job.holds}
            if usage.job.run not in (job.run, ""):  # the new run opens with the next frame
                return usage._replace(end=frame.time, partial=True)
            gpus = sum(self._share(job, key, frame.allocation.holders(key)) for key in keys)
            downtime = TimeSplit(unknown=max(frame.time - inherited.counted_until, 0))
            self._counted_until = frame.time
            return usage._replace(job=job, split=usage.split.plus(downtime, gpus))
        known = self._accounts.get(job.id)
        if known and known.job.run in (job.run, ""):  # Slurm's runs are not saved
            return known._replace(job=job, end=None)
        return Usage(job, frame.time, partial=(job.id, job.run) in self._under_way)

    def _drop_finished(self, now: float) -> None:
        ends = [(usage.end, id) for id, usage in self._accounts.items() if usage.end is not None]
        for rank, (end, job_id) in enumerate(sorted(ends, reverse=True)):
            if rank >= MAX_FINISHED or now - end > LINGER_SECONDS:
                del self._accounts[job_id]
                self._cpu_read.pop(job_id, None)

    def _charge(self, buckets: Iterable[Bucket]) -> None:
        for bucket in buckets:
            key, gpu = bucket.card.key, self._gpus.get(bucket.card.key)
            known = [self._accounts.get(job_id) for job_id in bucket.job_ids]
            holders = [usage.job if usage else Job("") for usage in known]
            for usage in known:
                if usage and usage.end is None:
                    share, energy = self._share(usage.job, key, holders), usage.energy_joules
                    if bucket.energy_joules is not None:
                        energy = (energy or 0) + share * bucket.energy_joules
                    levels = map(mig.measured_activity, _instances(usage.job, gpu) if gpu else ())
                    self._accounts[usage.job.id] = usage._replace(
                        split=usage.split.plus(_split(usage.job, bucket, gpu), share),
                        energy_joules=energy,
                        has_activity=usage.has_activity or any(n is not None for n in levels),
                    )

    def _share(self, job: Job, key: str, holders: Sequence[Job]) -> float:
        """A MIG instance counts by its size. What several jobs hold is divided evenly."""
        if not (gpu := self._layouts.get(key)) or not (instances := _instances(job, gpu)):
            return 1 / len(holders)
        return sum(
            mig.size(gpu, one) / sum((key, one.uuid) in holder.holds for holder in holders)
            for one in instances
        )


def _split(job: Job, bucket: Bucket, gpu: Gpu | None) -> TimeSplit:
    seconds = bucket.split.total
    if job.suspended:
        return TimeSplit(unknown=seconds)
    if not gpu or not (instances := _instances(job, gpu)):
        return bucket.split
    # A card under MIG has no utilization, so the instances' activity stands in for it.
    observed = min(sum(bucket.spans), seconds)
    split, whole = TimeSplit(unknown=seconds - observed), sum(mig.size(gpu, i) for i in instances)
    for one in instances:
        own = TimeSplit.of(observed, mig.activity(gpu, one))
        split = split.plus(own, mig.size(gpu, one) / whole)
    return split


def _instances(job: Job, gpu: Gpu) -> list[MigInstance]:
    return [one for one in gpu.instances if (gpu.card.key, one.uuid) in job.holds]


def _memory(job: Job, gpu: Gpu, holders: int, frame: Frame) -> float | None:
    if instances := _instances(job, gpu):
        used = [one.values[MEMORY_USED] for one in instances if MEMORY_USED in one.values]
        return max(used, default=None)
    if holders == 1:
        return gpu.values.get(MEMORY_USED)
    own = [
        process.memory_bytes
        for process in gpu.processes or ()
        if (owner := frame.allocation.owners.get(process.pid)) and owner.job_id == job.id
        if process.memory_bytes is not None
    ]
    return sum(own) if own else None


def _with_findings(usage: Usage, verdict: Verdict) -> Usage:
    new = [f for f in (*verdict.ended, *verdict.findings) if f.job_id == usage.job.id]
    if not new:
        return usage
    latest = {finding.kind: finding for finding in (*usage.findings, *new)}
    return usage._replace(findings=tuple(latest.values()))
