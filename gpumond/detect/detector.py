"""The detector: frames in, verdicts out. It has no clock and does no I/O.

A frame only adds its readings to the open buckets. When they close, one pass leads from them to
each GPU's time split, to who waits for whom, and to findings.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import inf
from typing import TypeVar

from gpumond.detect import constants as c
from gpumond.detect.carryover import Carryover, Sighting
from gpumond.detect.conditions import Condition, FindingTracker
from gpumond.detect.gpu_state import GpuState
from gpumond.detect.hardware.at_rest import RestCheck, unjudged_memory
from gpumond.detect.hardware.faults import EccRateCheck, fabric_faults, gpu_faults, sensor_faults
from gpumond.detect.hardware.links import LinkCheck
from gpumond.detect.hardware.pcie import PcieCheck
from gpumond.detect.hardware.settings import Expectations
from gpumond.detect.hardware.throttling import ThrottlingCheck
from gpumond.detect.hardware.xids import XidMemory, users_of
from gpumond.detect.holding import IdleCheck, stray_processes
from gpumond.detect.node import Node
from gpumond.detect.processes import ProcessCheck
from gpumond.detect.steady import with_steadiness
from gpumond.detect.thresholds import Thresholds
from gpumond.detect.unchecked import is_answered, open_questions, set_aside_training, state
from gpumond.detect.waiting.group import Group
from gpumond.detect.waiting.standing import standings
from gpumond.model.finding import UNSPLIT, Finding, Unchecked, Verdict
from gpumond.model.gpu import Gpu
from gpumond.model.job import Allocation
from gpumond.model.snapshot import Batch, Frame
from gpumond.model.split import Bucket
from gpumond.model.standing import Standing

T = TypeVar("T")


class Detector:
    def __init__(
        self,
        thresholds: Thresholds,
        xids: XidMemory | None = None,
        earlier: "Detector | None" = None,
    ) -> None:
        """`earlier` hands over what it knows of the hardware, which one look would not show."""
        self._thresholds = thresholds
        self._node = Node(thresholds)
        self._node.expect = earlier._node.expect if earlier else None
        self._by_index: dict[int, GpuState] = {}  # spares every reading the making of its key
        self._xids = xids or XidMemory(thresholds.error_memory)
        self._ecc: EccRateCheck = earlier._ecc if earlier else EccRateCheck()
        self._pcie: PcieCheck = earlier._pcie if earlier else PcieCheck()
        self._links: LinkCheck = earlier._links if earlier else LinkCheck()
        self._processes: ProcessCheck = earlier._processes if earlier else ProcessCheck()
        self._checks: dict[str, Callable[[Node, float], Iterable[Condition]]] = {
            "xid": self._xids.conditions,
            "gpu_fault": gpu_faults,
            "fabric": fabric_faults,
            "ecc_rate": self._ecc.conditions,
            "pcie_link": self._pcie.conditions,
            "sensor_fault": sensor_faults,
            "throttled": ThrottlingCheck().conditions,
            "at_rest": RestCheck().conditions,
            "nvlink_degraded": self._links.conditions,
            "idle_allocation": IdleCheck().conditions,
            "stray_process": stray_processes,
        }
        self._tracker = FindingTracker(thresholds.clear_after)
        self._carried = Carryover()
        names = "time_split", "hang", "imbalance", "waiting", "standing", "unchecked", "processes"
        self._failures = dict.fromkeys([*names, "carryover", *self._checks], 0)
        self._failed: dict[str, Unchecked] = {}  # in this pass
        self._verdict = Verdict()
        self._ended: list[Finding] = []
        self._buckets: list[Bucket] = []
        self._time = self._due = self._young_until = self._hurried_at = -inf
        self._judged_at = -inf
        self._present: tuple[Gpu, ...] = ()
        self._must_regroup = False

    def step(self, frame: Frame) -> Verdict:
        now, node, by_index = frame.time, self._node, self._by_index
        if frame.allocation is not (before := node.allocation):
            if frame.allocation.jobs != node.allocation.jobs:
                self._change_jobs(frame)
            node.allocation = frame.allocation
        if frame.ranks:
            self._processes.pending.append((now, frame.ranks))
        urgent = fresh = False
        self._present = frame.gpus
        for gpu in frame.gpus:
            known, read_at = by_index.get(gpu.card.index), gpu.read_at
            if (
                known is None
                or known.card is not gpu.card
                or gpu.xids
                or read_at is None
                or known.gpu.read_at is None
                or len(gpu.values) > known.most_values
            ):
                known, urgent_now = self._handle_change(gpu, before, now)
                urgent |= urgent_now
            known.gpu = gpu
            if read_at is not None and read_at > (bucket := known.open).read_at:
                bucket.read_at = read_at
                bucket.pending.append((gpu.values, read_at, gpu.rejected))
                fresh = True
        # Waiting for a new reading makes the buckets the same however often we are stepped.
        due = now >= self._due and (fresh or now >= self._due + c.BUCKET_SECONDS)
        if urgent or due or self._must_regroup:
            node.uptime, node.sees_processes = frame.uptime, frame.sees_processes
            return self._conclude(now)
        self._time = now
        return self._verdict

    def finish(self) -> Verdict:
        """Closes the last buckets of a run."""
        return self._conclude(self._time) if self._node.gpus else self._verdict

    def expect(self, expectations: Expectations) -> None:
        """Also judges whether the node is what it should be, from the next frame on."""
        self._node.expect, self._must_regroup = expectations, True
        for key in self._node.gpus:
            self._tracker.stop_lingering(key)

    def expect_last_look(self) -> None:
        """The next frame is a command's last, so it settles what a daemon would wait for."""
        self._node.is_last_look = self._must_regroup = True

    def sightings(self) -> tuple[Sighting, ...]:
        return self._carried.sightings(self._verdict.findings, self._judged_at)

    def carry(self, sightings: Sequence[Sighting], one_look: bool = False) -> None:
        """After a break in the readings: these stand until they have been checked again."""
        self._carried.carry(sightings, self._node)
        self._carried.one_look = one_look
        self._tracker.forget()
        for group in self._node.groups.values():
            for check in group.hang, group.imbalance, group.waiting:
                check.end()
        for finding, _ in sightings:
            self._links.recall(finding)
        self._verdict = self._verdict._replace(findings=tuple(one.finding for one in sightings))
        self._must_regroup = True

    def clear(self, key: str, gone: bool) -> None:
        """Forgets a GPU's XIDs, and if it is gone, the GPU."""
        self._xids.forget(key)
        self._tracker.stop_lingering(key)
        self._ended += self._carried.clear(key, self._time)
        if gone:
            self._node.gpus.pop(key, None)
            self._by_index.clear()
        self._must_regroup = True

    def replay(self, frames: Iterable[Frame]) -> Iterator[tuple[float, Verdict]]:
        """Each new verdict on a whole run, with its time."""
        for frame, is_steady in with_steadiness(frames):
            if frame.batch and is_steady and all(map(self._awaits_nothing, frame.gpus)):
                yield frame.time, self._take_batch(frame, frame.batch)
                continue
            for poll in frame.polls():
                if (verdict := self.step(poll)).buckets:
                    yield poll.time, verdict
        if (verdict := self.finish()).buckets:
            yield self._time, verdict

    def _awaits_nothing(self, gpu: Gpu) -> bool:
        """False for a GPU that may be on its way to a hang, or to being called idle."""
        known = self._by_index[gpu.card.index]
        rested = known.mode == "idle" and known.mode_seconds > self._thresholds.idle_after
        return (known.mode == "active" or rested) and not known.open.pending

    def _take_batch(self, frame: Frame, batch: Batch) -> Verdict:
        self._present = frame.gpus
        for gpu, readings in zip(frame.gpus, batch.readings, strict=True):
            known = self._by_index[gpu.card.index]
            known.gpu = gpu
            known.open.fill(batch.times, readings)
        return self._conclude(frame.time)

    def _change_jobs(self, frame: Frame) -> None:
        """The readings so far belong to the jobs that were there before."""
        self._close_buckets(self._time)
        self._must_regroup, self._young_until = True, frame.time + c.YOUNG_SECONDS

    def _handle_change(self, gpu: Gpu, before: Allocation, now: float) -> tuple[GpuState, bool]:
        """For a new GPU, a fault, an XID or new readings. Says if a verdict is due at once."""
        node, key = self._node, gpu.card.key
        known = node.gpus.get(key)
        if known is None or gpu.card != known.card:
            self._must_regroup, self._young_until = True, now + c.YOUNG_SECONDS
        known = known or node.gpus.setdefault(key, GpuState(gpu))
        self._by_index[gpu.card.index] = known
        was, more = known.gpu, len(gpu.values) > known.most_values  # `check` needs health at once
        urgent = more or gpu.fault != was.fault or (gpu.read_at is None) != (was.read_at is None)
        if was.read_at is None and gpu.read_at is not None and known.open.read_at > -inf:
            known.back_at = now
        known.card, known.most_values = gpu.card, max(known.most_values, len(gpu.values))
        if gpu.xids:
            # An XID often ends its job, which may be gone by the time that it is seen.
            job_ids = [job.id for job in node.allocation.holders(key)] or known.job_ids
            job_id = job_ids[0] if len(job_ids) == 1 else None
            uids = users_of([(was, before), (gpu, node.allocation)])
            urgent |= self._xids.note(gpu, job_id or None, uids, now)
        return known, urgent

    def _conclude(self, now: float) -> Verdict:
        node = self._node
        if self._must_regroup:
            self._regroup(now)
        self._close_buckets(now)
        self._time, self._judged_at, self._due = now, now, self._next_due(now)

        seen: list[Condition] = []
        for name, check in self._checks.items():
            seen += self._guarded(name, check, node, now)
        conditions, unchecked = set_aside_training(node, now, seen)
        unchecked += self._guarded("at_rest", unjudged_memory, node)
        self._ended += self._tracker.update(now, conditions)
        findings = []
        across: dict[str, Standing] = {}
        threshold = self._thresholds.waiting_share
        for group in node.groups.values():
            findings += [] if group.shared else self._judge(group, now, conditions)
            unchecked += self._guarded("unchecked", open_questions, group, threshold)
            across.update(self._guarded("standing", standings, group, self._thresholds))
        states = {key: state(gpu, threshold) for key, gpu in node.gpus.items()}
        recent = {key: gpu.recent_split for key, gpu in node.gpus.items()}
        totals = {key: gpu.total for key, gpu in node.gpus.items()}
        findings += self._tracker.findings
        both = [*findings, *self._ended]
        merged = self._guarded("carryover", self._carried.merge, node, now, seen, both)
        both = both if "carryover" in self._failed else merged
        if both or self._processes.pending:
            both = self._guarded("processes", self._processes.explain, node, both) or both
        findings = [finding for finding in both if finding.end is None]
        self._ended = [finding for finding in both if finding.end is not None]
        unchecked = [one for one in unchecked if not is_answered(one, findings)]
        unchecked += self._failed.values()
        unsplit = frozenset([key for key, gpu in node.gpus.items() if gpu.doubt in UNSPLIT])
        judged = tuple(findings), tuple(unchecked), self._failures, across, unsplit
        lasting = states, recent, totals, *judged
        self._verdict, once = Verdict(*lasting), (tuple(self._ended), tuple(self._buckets))
        self._ended, self._buckets, self._failed = [], [], {}
        unproven = [one for group in node.groups.values() if (one := group.unproven)]
        return Verdict(*lasting, *once, tuple(unproven))

    def _next_due(self, now: float) -> float:
        """Buckets are short in a job's first minute, and now and then when waiting sets in."""
        rested = now - self._hurried_at >= c.LONG_SECONDS
        if rested and any(group.begins_to_wait for group in self._node.groups.values()):
            self._young_until = max(self._young_until, now + c.STEP_WAIT_SECONDS)
            self._hurried_at = now
        length = c.YOUNG_BUCKET_SECONDS if now < self._young_until else c.BUCKET_SECONDS
        return (now // length + 1) * length

    def _regroup(self, now: float) -> None:
        self._must_regroup = False
        # Across a gap, it is not known when one job ended and the next began.
        longest = max([gpu.open.longest_interval for gpu in self._node.gpus.values()], default=0)
        for group in self._node.regroup(self._time if now - self._time <= longest else now):
            self._ended += [*group.hang.end(), *group.imbalance.end(), *group.waiting.end()]

    def _close_buckets(self, now: float) -> None:
        for group in self._node.groups.values():
            for gpu in group.gpus:
                gpu.close_bucket(now, self._present)
            shares = dict(self._guarded("time_split", group.observe))
            for gpu in group.gpus:
                share, doubt = shares.get(gpu, (0, None))
                gpu.settle(None if "time_split" in self._failed else share, doubt)
                self._buckets.append(gpu.bucket)

    def _judge(self, group: Group, now: float, conditions: list[Condition]) -> list[Finding]:
        """A job has one finding about being held up, which is the gravest that holds."""
        self._ended += self._guarded("hang", group.hang.update, now, group.members)
        if group.hang.finding and "hang" not in self._failed:
            self._ended += [*group.imbalance.end(now), *group.waiting.end()]
            return [group.hang.finding]
        if group.holdup or group.imbalance.finding:
            seen = now, group.members, group.holdup, group.peers, conditions
            self._ended += self._guarded("imbalance", group.imbalance.update, *seen)
        if group.imbalance.finding and "imbalance" not in self._failed:
            self._ended += group.waiting.end()
            return [group.imbalance.finding]
        self._ended += self._guarded("waiting", group.waiting.update, now, group.members)
        finding = None if "waiting" in self._failed else group.waiting.finding
        return [finding] if finding else []

    def _guarded(self, name: str, check: Callable[..., Iterable[T]], *args: object) -> list[T]:
        """A check that raises costs only its own results, and is reported."""
        try:
            return list(check(*args))
        except Exception as error:
            self._failures = self._failures | {name: self._failures[name] + 1}
            self._failed[name] = Unchecked.of_failed_check(name, error)
            return []
