"""What to change, ranked by the GPU time that is lost. A hang comes first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from gpumond.analysis.advice.bottleneck import MIN_SECONDS, bottlenecks
from gpumond.analysis.advice.evidence import Advice, AdviceKind, Bottleneck, Waited
from gpumond.analysis.advice.phase_evidence import hang_phases, holdup_phases
from gpumond.analysis.advice.slow_hardware import SlowGpus, slow_gpus
from gpumond.analysis.run.findings import Holdup
from gpumond.analysis.run.gpu_summary import GpuSummary
from gpumond.analysis.run.names import GpuRef
from gpumond.analysis.run.summary import Summary
from gpumond.detect.constants import RANK_GAP
from gpumond.model.grouping import grouped
from gpumond.model.rank import Diagnosis
from gpumond.model.readings import LIMIT, UTILIZATION

if TYPE_CHECKING:
    from gpumond.traces.kernels import TraceSummary

UNUSED_SHARE = 0.02  # of the busiest GPU's busy time
MIN_SHARE = 0.1  # of the time of the GPUs concerned
MIN_WAIT_SHARE, HEAVY_WAIT_SHARE = 0.02, 0.3  # shares of a run that are spent waiting
LONG_IDLE_SECONDS, LONG_IDLE_SHARE = 300, 0.3
PROOF_SECONDS = 180  # of waiting; in that time the detector names a suspect, if there is one
UNMARKED_SECONDS = 60  # less than this outside a program's phases is its start-up


def advise(summary: Summary, trace: TraceSummary | None = None) -> list[Advice]:
    found: list[Advice] = []
    if worked := any(gpu.total.busy for gpu in summary.gpus):
        found += _Advisor(summary, trace if trace and trace.gpus else None).advice()
    if trace:
        from gpumond.analysis.advice.trace_advice import trace_advice

        seconds = sum(gpu.steady.observed for gpu in summary.gpus) if worked else None
        known = {advice.kind for advice in found}
        found += (advice for advice in trace_advice(trace, seconds) if advice.kind not in known)
    return sorted(found, key=lambda advice: (advice.kind != "hang", -advice.seconds_lost))


def _waits_heavily(gpu: GpuSummary) -> bool:
    return gpu.total.waiting >= max(MIN_SECONDS, HEAVY_WAIT_SHARE * gpu.steady.observed)


def _distinct(refs: Iterable[GpuRef]) -> tuple[GpuRef, ...]:
    return tuple(dict.fromkeys(refs))


def _longest(holdups: Iterable[Holdup]) -> Holdup:
    return max(holdups, key=lambda one: one.seconds)


def _like(longest: Holdup, holdups: Iterable[Holdup]) -> tuple[Holdup, ...]:
    """Those with the same causes, so that one next step fits them all."""

    def causes(one: Holdup) -> set[str | None]:
        return {None, one.cause, *(process.cause for process in one.processes)}

    return tuple(one for one in holdups if causes(one) == causes(longest))


def _explains(diagnosis: Diagnosis, idle: float) -> bool:
    """Whether it tells why a GPU with no peer to compare is idle for this share of its time.

    A line that takes far longer is where the host waits for the GPU, and a far shorter one is
    only the commonest of many.
    """
    if diagnosis.cause not in (None, "own_code") or diagnosis.in_loader or diagnosis.refusal:
        return True
    place = diagnosis.place
    return place is not None and idle / 2 <= place.share <= idle + RANK_GAP


class _Advisor:
    """Each GPU's lost time is explained once, by the first rule that fits."""

    def __init__(self, summary: Summary, trace: TraceSummary | None) -> None:
        self._summary, self._trace = summary, trace
        self._explained: set[GpuRef] = set()
        self._run_seconds = max(gpu.total.seconds for gpu in summary.gpus)

    def advice(self) -> Iterator[Advice]:
        yield from self._hangs()
        slow = list(slow_gpus(self._summary))
        yield from map(self._slow_hardware, slow)
        told = [holdup for each in slow for holdup in each.holdups]
        yield from self._holdups([one for one in self._summary.holdups if one not in told])
        yield from self._unused(self._unexplained())
        for job in dict.fromkeys(gpu.job for gpu in self._summary.gpus):
            yield from self._other_waiting(job)
        yield from self._bottlenecks(self._unexplained())
        yield from self._long_idle(self._unexplained())

    def _unexplained(self) -> list[GpuSummary]:
        return [g for g in self._summary.gpus if g.total.observed and g.ref not in self._explained]

    def _late(self, suspects: Sequence[GpuRef], peers: Sequence[GpuRef] = ()) -> list[Diagnosis]:
        return [one for log in self._summary.ranks for one in log.late(suspects, peers)]

    def _hangs(self) -> Iterator[Advice]:
        if not (hangs := self._summary.hangs):
            return
        longest, gpus = _longest(hangs), _distinct(ref for hang in hangs for ref in hang.refs)
        lost = sum(hang.seconds * len(hang.refs) for hang in hangs)
        alike = _like(longest, [hang for hang in hangs if hang.refs == longest.refs])
        advice = Advice("hang", longest, lost, gpus, processes=longest.processes, holdups=alike)
        yield advice.in_phases(hang_phases(self._summary, longest))
        # The hang explains its GPUs' idle time, unless it was a small part of a longer run.
        went_on = (self._summary.end or 0) - max(hang.end for hang in hangs) >= PROOF_SECONDS
        if not went_on or sum(hang.seconds for hang in hangs) >= MIN_SHARE * self._run_seconds:
            self._explained.update(gpus)

    def _slow_hardware(self, slow: SlowGpus) -> Advice:
        lasted = slow.seconds >= HEAVY_WAIT_SHARE * self._run_seconds
        if slow.waited and lasted and not any(map(_waits_heavily, slow.gpus)):
            self._explained.update(slow.refs, (gpu.ref for gpu in slow.peers))
        kind: AdviceKind = "slow_rank" if slow.holdups else "slow_hardware"
        return Advice(kind, slow, slow.seconds_lost, slow.refs, holdups=slow.holdups)

    def _holdups(self, every: Iterable[Holdup]) -> Iterator[Advice]:
        for suspects, holdups in grouped((one.suspects, one) for one in every).items():
            waiters = _distinct(ref for each in holdups for ref in each.waiters)
            length = sum(each.seconds for each in holdups)
            waited = sum(each.waited for each in holdups)
            if not waiters or not suspects or waited <= MIN_WAIT_SHARE * self._run_seconds:
                continue
            in_all = sum(g.total.waiting for g in self._summary.gpus if g.ref in waiters)
            seconds, longest = min(waited * len(waiters), in_all), _longest(holdups)
            advice = self._slow_rank(longest, Waited(waiters, waited / length, length), seconds)
            yield advice._replace(holdups=_like(longest, holdups))
            if length >= HEAVY_WAIT_SHARE * self._run_seconds:
                self._explained.update(suspects, waiters)

    def _slow_rank(self, holdup: Holdup, waited: Waited, seconds: float) -> Advice:
        suspects, processes = holdup.suspects, holdup.processes
        advice = Advice("slow_rank", waited, seconds, suspects, holdup.cause, processes)
        return advice.in_phases(holdup_phases(self._summary, suspects, waited.waiters))

    def _unused(self, gpus: Sequence[GpuSummary]) -> Iterator[Advice]:
        busiest = max(self._summary.gpus, key=lambda gpu: gpu.total.busy)
        level = busiest.total.mean(UTILIZATION) or 0
        unused = [g for g in gpus if (g.total.mean(UTILIZATION) or 0) < UNUSED_SHARE * level]
        if unused and busiest.steady.observed >= MIN_SECONDS:
            refs = tuple(gpu.ref for gpu in unused)
            yield Advice("fewer_gpus", None, sum(gpu.total.idle for gpu in unused), refs)
            self._explained.update(refs)

    def _other_waiting(self, job: str | None) -> Iterator[Advice]:
        """Waiting with no proven suspect: there is none, or the run was too short to prove one."""
        own = {gpu.ref for gpu in self._summary.gpus if gpu.job == job}
        waits = tuple(wait for wait in self._summary.waits if own.intersection(wait.refs))
        heavy = [gpu for gpu in self._unexplained() if gpu.job == job and _waits_heavily(gpu)]
        refs, seconds = tuple(gpu.ref for gpu in heavy), sum(gpu.total.waiting for gpu in heavy)
        self._explained.update(refs)
        found = sum(wait.waited * len(wait.refs) for wait in waits)
        waited, length = sum(wait.waited for wait in waits), sum(wait.seconds for wait in waits)
        share = seconds and seconds / max(sum(gpu.steady.observed for gpu in heavy), seconds)
        if holdup := self._suspected(heavy):
            late = self._late(holdup.suspects, refs)
            if holdup.cause not in ("host_stall", "pauses"):  # only pauses are on the host then
                late = late if any(one.waited for one in late) else []
            self._explained.update(holdup.suspects)
            holdup = holdup._replace(processes=tuple(late))
            yield self._slow_rank(holdup, Waited(refs, share, None), seconds)
        elif by_stacks := self._delayed(own, waits):
            self._explained.update(own)
            yield by_stacks
        elif found > seconds / 2 and waited > MIN_WAIT_SHARE * self._run_seconds:
            refs = refs or _distinct(ref for wait in waits for ref in wait.refs)
            is_part = length < (1 - MIN_SHARE) * self._run_seconds
            evidence = Waited(refs, waited / length, length if is_part else None)
            yield _shared_wait(evidence, seconds or found, waits)
        elif heavy:
            yield _shared_wait(Waited(refs, share, None), seconds, waits)

    def _delayed(self, own: set[GpuRef], waits: tuple[Holdup, ...]) -> Advice | None:
        """Waiting that the stacks show, where the GPUs' readings name no suspect."""
        if any(own.intersection(one.refs) for one in self._summary.holdups + self._summary.hangs):
            return None
        gpus = {(g.ref.node, g.ref.card.key): g for g in self._summary.gpus if g.ref in own}
        found = (one for log in self._summary.ranks for one in log.delays())
        ranks = {
            one: gpu for one in found if one.gpu and (gpu := gpus.get((one.node, one.gpu.key)))
        }
        share = max((one.waited for one in ranks), default=0)
        late = _distinct(gpu.ref for one, gpu in ranks.items() if one.suspect and one.waited)
        waiters = [gpu for gpu in gpus.values() if gpu.ref not in late]
        if not share or not waiters:  # nobody waits, or only ranks that share the late rank's GPU
            return None
        refs, lost = tuple(g.ref for g in waiters), share * sum(g.steady.observed for g in waiters)
        waited = Waited(refs, share, None)
        if late:
            cause = "pauses" if share < HEAVY_WAIT_SHARE else None
            return Advice("slow_rank", waited, lost, late, cause, tuple(ranks), waits)
        return Advice("outside_wait", waited, lost, refs, "turns", tuple(ranks), waits)

    def _suspected(self, waiters: Sequence[GpuSummary]) -> Holdup | None:
        """The detector's unproven holdup behind most of these GPUs' waiting, in a short run."""
        if any(gpu.total.waiting >= PROOF_SECONDS for gpu in waiters):
            return None
        refs, half = {g.ref for g in waiters}, sum(g.total.waiting for g in waiters) / 2
        others = (one for one in self._summary.unproven if refs.isdisjoint(one.suspects))
        return next((o for o in others if o.waited * len(refs & {*o.waiters}) > half), None)

    def _bottlenecks(self, gpus: Sequence[GpuSummary]) -> Iterator[Advice]:
        cases: dict[AdviceKind, list[tuple[float, GpuSummary, Bottleneck]]] = defaultdict(list)
        saturated = any((g.total.mean(UTILIZATION) or 0) >= 0.9 for g in gpus)
        for gpu in gpus:
            for seconds, one in self._cases(gpu):
                # Without the power limit, a pipeline's lighter stage looks like a starved GPU.
                if not (one.kind == "host_bound" and saturated and not gpu.total.mean(LIMIT)):
                    cases[one.kind].append((seconds, gpu, one))
        for kind, each in cases.items():
            concerned = {gpu.ref: gpu.steady.observed for _, gpu, _ in each}
            if (seconds := sum(case[0] for case in each)) >= MIN_SHARE * sum(concerned.values()):
                phases = tuple(dict.fromkeys(b.phase for *_, b in each if b.phase is not None))
                _, gpu, worst = max(each, key=lambda case: case[0])
                cause = worst.cause if all(b.cause == worst.cause for *_, b in each) else None
                advice = Advice(kind, worst, seconds, tuple(concerned), cause, phases=phases)
                yield self._host_cause(advice, gpu, worst) if kind == "host_bound" else advice

    def _cases(self, gpu: GpuSummary) -> Iterator[tuple[float, Bottleneck]]:
        """The bottlenecks of each phase, with the seconds that they cost."""
        alone = sum(each.total.busy > 0 for each in self._summary.gpus) == 1
        for phase, work in gpu.phases.items():
            seconds = work.steady().observed
            if phase is None and len(gpu.phases) > 1 and seconds < UNMARKED_SECONDS:
                continue
            for one in bottlenecks(work, gpu.memory_total, self._trace, alone, gpu.ref.card.model):
                yield one.share * seconds, one._replace(gpu=gpu.ref, phase=phase)

    def _host_cause(self, advice: Advice, gpu: GpuSummary, worst: Bottleneck) -> Advice:
        """Samples are of the whole run, so they explain only a phase that is most of it."""
        if gpu.phases[worst.phase].steady().observed < gpu.steady.observed / 2:
            return advice
        sampled = self._late([gpu.ref])
        advice = advice._replace(processes=tuple(p for p in sampled if _explains(p, worst.share)))
        if not advice.processes and any(one.place for one in sampled):
            return advice._replace(cause="no_hot_line")
        if any(one.in_loader for one in advice.processes):
            return advice._replace(kind="input_pipeline")
        if any(one.cause == "own_code" and one.place for one in advice.processes):
            return advice._replace(cause="hot_line")
        return advice

    def _long_idle(self, gpus: Sequence[GpuSummary]) -> Iterator[Advice]:
        outside = {
            gpu.ref: seconds
            for gpu in gpus
            if (seconds := gpu.total.idle - gpu.steady.idle)
            >= max(LONG_IDLE_SECONDS, LONG_IDLE_SHARE * gpu.total.observed)
        }
        if outside:
            yield Advice("long_idle", None, sum(outside.values()), tuple(outside))


def _shared_wait(waited: Waited, seconds: float, waits: tuple[Holdup, ...]) -> Advice:
    in_turns = sum(wait.seconds for wait in waits if wait.cause == "turns")
    cause = "turns" if 2 * in_turns > sum(wait.seconds for wait in waits) else None
    processes = _longest(waits).processes if waits else ()
    return Advice("outside_wait", waited, seconds, (*waited.waiters,), cause, processes, waits)
