"""The detector: frames in, verdicts out. It has no clock and does no I/O.

A frame only adds its readings to the open bucket. The thinking is done when a bucket closes.
"""

from collections.abc import Hashable, Iterable
from math import inf

from gpumond.detect.faults import XidMemory, gpu_faults, sensor_faults
from gpumond.detect.group import Group
from gpumond.detect.holding import IdleWatch, stray_processes
from gpumond.detect.links import LinkWatch
from gpumond.detect.register import Register, Sign
from gpumond.detect.states import assess
from gpumond.detect.thresholds import Thresholds
from gpumond.detect.throttling import Throttling
from gpumond.detect.track import Track
from gpumond.model.finding import Finding, State, Verdict
from gpumond.model.gpu import Gpu
from gpumond.model.job import Allocation, Job
from gpumond.model.snapshot import Frame

_BUCKET_SECONDS = 10
# A job's first minute has shorter buckets, so that a brief run gets states too.
_YOUNG_SECONDS, _YOUNG_BUCKET_SECONDS = 60, 2


class Detector:
    def __init__(self, thresholds: Thresholds) -> None:
        self._thresholds = thresholds
        self._tracks: dict[str, Track] = {}
        self._by_index: dict[int, Track] = {}  # a short cut to them, while their cards stay
        self._allocation = Allocation()
        self._jobs_on: dict[str, list[Job]] = {}
        self._holders: dict[str, tuple[Hashable, ...]] = {}  # the jobs that run on each GPU
        self._job_ids: dict[str, str | None] = {}  # of each GPU that has just one job
        self._groups: dict[Hashable, Group] = {}
        self._unjudged: set[Hashable] = set()  # groups whose readings are no one job's
        self._idle_watches: dict[Hashable, tuple[Job, IdleWatch]] = {}
        self._xids = XidMemory(thresholds.error_memory)
        self._links = LinkWatch(thresholds.error_memory)
        self._throttling = Throttling()
        self._register = Register(thresholds.clear_after)
        self._verdict = Verdict()
        self._due = self._young_until = -inf
        self._must_regroup = True

    def step(self, frame: Frame) -> Verdict:
        now, by_index = frame.time, self._by_index
        urgent = fresh = False
        if frame.allocation is not self._allocation:
            urgent = frame.allocation.jobs != self._allocation.jobs
            self._must_regroup |= urgent
            self._allocation = frame.allocation
        for gpu in frame.gpus:
            card, values, read_at = gpu.card, gpu.values, gpu.read_at
            track = by_index.get(card.index)
            if (
                track is None
                or track.card is not card
                or not track.is_ordinary
                or gpu.xids
                or gpu.fault
                or read_at is None
                or len(values) > track.most_values  # `check` must see health on the first reading
            ):
                track, news = self._meet(gpu, now)
                urgent |= news
            track.gpu = gpu
            if read_at != track.read_at:
                track.read_at = read_at
                track.pending.append(values)
                fresh = True
        # Waiting for a new reading makes the buckets the same however often we are stepped.
        if urgent or (now >= self._due and (fresh or now >= self._due + _BUCKET_SECONDS)):
            return self._conclude(frame)
        return self._verdict

    def _meet(self, gpu: Gpu, now: float) -> tuple[Track, bool]:
        """Handles what is out of the ordinary, and says whether it calls for a verdict now."""
        key = gpu.card.key
        track = self._tracks.get(key)
        news = track is None or gpu.card != track.card
        track = track or self._tracks.setdefault(key, Track(gpu))
        self._by_index[gpu.card.index] = track
        self._must_regroup |= news
        news |= gpu.fault != track.gpu.fault or (gpu.read_at is None) != (track.read_at is None)
        news |= len(gpu.values) > track.most_values
        track.card, track.most_values = gpu.card, max(track.most_values, len(gpu.values))
        track.is_ordinary = gpu.read_at is not None and not gpu.fault
        if gpu.xids:
            holders = self._allocation.holders(key)
            # An XID often ends its job, which may be gone by the time that it is seen.
            job_id = holders[0].id if len(holders) == 1 else self._job_ids.get(key)
            news |= self._xids.note(gpu, job_id or None, now)
        return track, news

    def _conclude(self, frame: Frame) -> Verdict:
        now = frame.time
        for key, track in list(self._tracks.items()):
            if track.read_at is None:
                track.lose_sight()
            if track.is_stale(now) and track.gpu not in frame.gpus:
                del self._tracks[key]
                self._by_index.clear()
                self._must_regroup = True
        ended = self._regroup(now) if self._must_regroup else []
        length = _YOUNG_BUCKET_SECONDS if now < self._young_until else _BUCKET_SECONDS
        self._due = (now // length + 1) * length

        for group in self._groups.values():
            group.close_buckets()
        health = list(self._health_signs(now))
        causes = _causes(health, self._tracks.values())
        findings: list[Finding] = []
        states: dict[str, State] = {}
        waiting: dict[str, float] = {}
        for name, group in self._groups.items():
            if name not in self._unjudged:
                ended += group.judge(now, causes)
            findings += filter(None, [group.finding])
            for track in group.tracks:
                key = track.card.key
                states[key], share = assess(track, group.behind.get(track), self._thresholds)
                if share is not None:
                    waiting[key] = share
        ended += self._register.update(now, [*health, *self._holding_signs(findings, now)])
        self._verdict = Verdict(states, waiting, (*findings, *self._register.findings))
        return self._verdict._replace(ended=tuple(ended)) if ended else self._verdict

    def _health_signs(self, now: float) -> Iterable[Sign]:
        yield from self._xids.signs(now)
        for key, track in self._tracks.items():
            yield from gpu_faults(track.gpu, self._job_ids.get(key))
            yield from sensor_faults(track)
            self._throttling.note_limit(track)
        for group in self._groups.values():
            yield from self._throttling.signs(group.tracks, group.job_id)
        yield from self._links.signs([track.gpu for track in self._tracks.values()], now)

    def _holding_signs(self, held_up: list[Finding], now: float) -> Iterable[Sign]:
        excused = {card for finding in held_up for card in finding.gpus}
        for job, watch in self._idle_watches.values():
            yield from watch.signs(job, self._tracks, excused, now)
        for key, track in self._tracks.items():
            if track.gpu.processes:
                holders = {job.id for job in self._jobs_on.get(key, ())}
                yield from stray_processes(track.gpu, holders, self._allocation)

    def _regroup(self, now: float) -> list[Finding]:
        """Puts each GPU with the others of its job, or alone. Returns the findings that end."""
        self._must_regroup, self._jobs_on = False, self._allocation.holders_by_gpu()
        running = {_identity(job): job for job in self._allocation.jobs if not job.suspended}
        self._idle_watches = {
            name: (job, self._idle_watches[name][1])
            if name in self._idle_watches
            else (job, IdleWatch(self._thresholds.idle_after))
            for name, job in running.items()
        }
        before, self._groups, self._unjudged = self._groups, {}, set()
        holders, self._holders, self._job_ids = self._holders, {}, {}
        for key, track in sorted(self._tracks.items(), key=lambda item: item[1].card.index):
            jobs = self._jobs_on.get(key, [])
            names = self._holders[key] = tuple(_identity(j) for j in jobs if not j.suspended)
            if names != holders.get(key):
                track.restart()
                self._young_until = now + _YOUNG_SECONDS
            job = running[names[0]] if len(names) == 1 else None
            job_id = self._job_ids[key] = (job.id or None) if job else None
            whole = job is not None and (key, None) in job.holds
            name = names[0] if whole else (key, names, bool(jobs))
            if jobs and not whole:
                self._unjudged.add(name)
            if name not in self._groups:
                self._groups[name] = before.pop(name, Group(job_id, self._thresholds))
                self._groups[name].tracks = []
            self._groups[name].tracks.append(track)
        return [finding for group in before.values() for finding in group.finish()]


def _identity(job: Job) -> Hashable:
    return job.id, job.run


def _causes(signs: list[Sign], tracks: Iterable[Track]) -> dict[str, str]:
    """What could explain that others wait for a GPU."""
    causes = {}
    for track in tracks:
        values = track.gpu.values
        if values.get("pcie_link_lanes", inf) <= values.get("pcie_link_max_lanes", 0) / 4:
            causes[track.card.key] = "link"
    signs = [sign for sign in signs if sign.severity != "info"]
    for kind, cause in ("nvlink_degraded", "link"), ("throttled", "slowed"):
        causes.update({card.key: cause for s in signs if s.kind == kind for card in s.gpus})
    return causes
