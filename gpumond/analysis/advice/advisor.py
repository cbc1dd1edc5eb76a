"""What to change, ranked by the GPU time at stake. A hang comes first."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpumond.analysis.advice import rank_advice, trace_advice
from gpumond.analysis.advice.bottleneck import MIN_SECONDS, bottlenecks
from gpumond.analysis.advice.phase_evidence import hang_phases, holdup_phases
from gpumond.analysis.advice.slow_hardware import SlowGpus, slow_gpus
from gpumond.analysis.run.findings import Holdup
from gpumond.analysis.run.gpu_summary import GpuSummary
from gpumond.analysis.run.names import GpuRef, name_gpus
from gpumond.analysis.run.summary import Summary
from gpumond.model.rank import Diagnosis
from gpumond.model.readings import LIMIT, UTILIZATION
from gpumond.model.text import span
from gpumond.traces.kernels import TraceSummary
from gpumond.wording import slow_hardware as slow_text
from gpumond.wording import waiting as wait_text
from gpumond.wording.advice import (
    HANG_GOES_ON,
    HOLDUP_CAUSES,
    HOT_LINE,
    NO_HOT_LINE,
    WAITS_FOR_CPU,
    WORDING,
)

UNUSED_SHARE = 0.02  # of the busiest GPU's busy time
MIN_SHARE = 0.1  # of the time of the GPUs concerned
MIN_WAIT_SHARE, HEAVY_WAIT_SHARE = 0.02, 0.3  # shares of a run that are spent waiting
LONG_IDLE_SECONDS, LONG_IDLE_SHARE = 300, 0.3
PROOF_SECONDS = 180  # of waiting; in that time the detector names a suspect, if there is one
UNMARKED_SECONDS = 60  # less than this outside a program's phases is its start-up


class Advice(NamedTuple):
    kind: str
    title: str
    evidence: str
    action: str
    seconds_at_stake: float  # GPU-seconds
    gpus: tuple[GpuRef, ...] = ()
    phases: tuple[str, ...] = ()
    processes: tuple[Diagnosis, ...] = ()


def advise(summary: Summary, trace: TraceSummary | None = None) -> list[Advice]:
    found: list[Advice] = []
    if any(gpu.total.busy for gpu in summary.gpus):
        found = list(_Advisor(summary, trace if trace and trace.gpus else None).advice())
        steady = sum(gpu.steady.observed for gpu in summary.gpus)
        known = {advice.kind for advice in found}
        leads = trace_advice.between_ranks(trace) if trace else ()
        found += [_from_trace(lead, steady) for lead in leads if lead.kind not in known]
    elif trace:
        seconds = trace_advice.total_seconds(trace)
        found = [_from_trace(lead, seconds) for lead in trace_advice.by_itself(trace)]
    return sorted(found, key=lambda advice: (advice.kind != "hang", -advice.seconds_at_stake))


def _advice(kind: str, evidence: str, seconds: float, gpus: Iterable[GpuRef] = ()) -> Advice:
    title, action = WORDING[kind]
    sentence = f"{evidence[0].upper()}{evidence[1:]}."
    return Advice(kind, title, sentence, action, seconds, tuple(dict.fromkeys(gpus)))


def _from_trace(lead: trace_advice.Lead, seconds: float) -> Advice:
    advice = _advice(lead.kind, lead.evidence, lead.share * seconds)
    return advice._replace(title=lead.title or advice.title, action=lead.action or advice.action)


def _heavy_wait_seconds(gpu: GpuSummary) -> float:
    return max(MIN_SECONDS, HEAVY_WAIT_SHARE * gpu.steady.observed)


def _share(waiters: Sequence[GpuSummary]) -> float:
    """Of their steady time, that they waited."""
    waited = sum(gpu.total.waiting for gpu in waiters)
    return waited / max(sum(gpu.steady.observed for gpu in waiters), waited)


def _suspected(summary: Summary, waiters: Sequence[GpuSummary]) -> Holdup | None:
    """The detector's unproven holdup that covers most of these GPUs' waiting, if one does."""
    refs = {gpu.ref for gpu in waiters}
    half = sum(gpu.total.waiting for gpu in waiters) / 2
    own = (one for one in summary.unproven if refs.isdisjoint(one.suspects))
    return next((o for o in own if o.waited * len(refs.intersection(o.waiters)) > half), None)


class _GpuBottleneck(NamedTuple):
    gpu: GpuSummary
    phase: str | None
    evidence: str
    seconds: float
    action: str | None


class _Advisor:
    """Each GPU's lost time is explained once, by the first rule that fits."""

    def __init__(self, summary: Summary, trace: TraceSummary | None) -> None:
        self._summary, self._trace = summary, trace
        self._explained: set[GpuRef] = set()
        self._with_nodes = len(summary.origins) > 1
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

    def _names(self, refs: Iterable[GpuRef]) -> str:
        return name_gpus(refs, self._with_nodes)

    def _with_ranks(self, advice: Advice, processes: Sequence[Diagnosis]) -> Advice:
        return advice._replace(
            evidence=advice.evidence + rank_advice.evidence(processes, self._with_nodes),
            action=rank_advice.action(processes, advice.action),
            processes=tuple(processes),
        )

    def _late(self, suspects: Sequence[GpuRef], peers: Sequence[GpuRef] = ()) -> list[Diagnosis]:
        return [one for log in self._summary.ranks for one in log.late(suspects, peers)]

    def _hangs(self) -> Iterator[Advice]:
        if not (hangs := self._summary.hangs):
            return
        longest = max(hangs, key=lambda hang: hang.seconds)
        evidence = f"{self._names(longest.refs)} did no work for {span(longest.seconds)}"
        if len(hangs) > 1:
            evidence += f", in the longest of {len(hangs)} hangs"
        whom = "each rank"
        if longest.suspects:
            evidence += f"; the odd one out is {self._names(longest.suspects)}"
            whom = f"the rank on {self._names(longest.suspects)}"
        seconds = sum(hang.seconds * len(hang.refs) for hang in hangs)
        advice = _advice("hang", evidence, seconds, (p for hang in hangs for p in hang.refs))
        # A log may end in the middle of a hang. A profile ends with its job.
        profiled = any(origin.command for origin in self._summary.origins)
        if not profiled and longest.end == self._summary.end:
            advice = advice._replace(action=f"{HANG_GOES_ON.format(whom=whom)} {advice.action}")
        advice = self._with_ranks(advice, longest.processes)
        phases, where = hang_phases(self._summary, longest)
        where = rank_advice.whereabouts(longest.processes) + where
        yield advice._replace(evidence=advice.evidence + where, phases=phases)
        # The hang explains its GPUs' idle time, unless it was a small part of a longer run.
        went_on = (self._summary.end or 0) - max(hang.end for hang in hangs) >= PROOF_SECONDS
        if not went_on or sum(hang.seconds for hang in hangs) >= MIN_SHARE * self._run_seconds:
            self._explained.update(advice.gpus)

    def _slow_hardware(self, slow: SlowGpus) -> Advice:
        kind = "slow_rank" if slow.holdups else "slow_hardware"
        title, evidence, action = slow_text.words(slow, self._summary)
        waits_too = any(gpu.total.waiting >= _heavy_wait_seconds(gpu) for gpu in slow.gpus)
        lasted = slow.seconds >= HEAVY_WAIT_SHARE * self._run_seconds
        if slow.waited and lasted and not waits_too:
            self._explained.update(slow.refs, (gpu.ref for gpu in slow.peers))
        return Advice(kind, title, evidence, action, slow.seconds_at_stake, slow.refs)

    def _holdups(self, every: Iterable[Holdup]) -> Iterator[Advice]:
        groups: dict[tuple[GpuRef, ...], list[Holdup]] = defaultdict(list)
        for holdup in every:
            groups[holdup.suspects].append(holdup)
        for suspects, holdups in groups.items():
            waiters = list(dict.fromkeys(ref for each in holdups for ref in each.waiters))
            length = sum(each.seconds for each in holdups)
            waited = sum(each.waited for each in holdups)
            if not waiters or not suspects or waited <= MIN_WAIT_SHARE * self._run_seconds:
                continue
            longest = max(holdups, key=lambda each: each.seconds)
            evidence = (
                f"for {span(length)}, {self._names(waiters)} waited about {waited / length:.0%} "
                "of the time"
            )
            in_all = sum(g.total.waiting for g in self._summary.gpus if g.ref in waiters)
            seconds = min(waited * len(waiters), in_all)
            advice = self._slow_rank(suspects, waiters, longest.cause, evidence, seconds)
            yield self._with_ranks(advice, longest.processes)
            if length >= HEAVY_WAIT_SHARE * self._run_seconds:
                self._explained.update(suspects, waiters)

    def _unused(self, gpus: Sequence[GpuSummary]) -> Iterator[Advice]:
        busiest = max(self._summary.gpus, key=lambda gpu: gpu.total.busy)
        if busiest.steady.observed < MIN_SECONDS:
            return
        level = busiest.total.mean(UTILIZATION) or 0
        unused = [g for g in gpus if (g.total.mean(UTILIZATION) or 0) < UNUSED_SHARE * level]
        if unused:
            refs = [gpu.ref for gpu in unused]
            busy = max(gpu.total.busy for gpu in unused)
            did = f"ran kernels for {span(busy)} at most" if busy >= 1 else "did no work"
            evidence = (
                f"{self._names(refs)} {did} in {span(max(g.total.observed for g in unused))}: "
                f"the run used {len(self._summary.gpus) - len(unused)} "
                f"of its {len(self._summary.gpus)} GPUs"
            )
            yield _advice("fewer_gpus", evidence, sum(g.total.idle for g in unused), refs)
            self._explained.update(refs)

    def _other_waiting(self, job: str | None) -> Iterator[Advice]:
        """Waiting with no proven suspect: there is none, or the run was too short to prove one."""
        gpus = [gpu for gpu in self._unexplained() if gpu.job == job]
        waiters = [g for g in gpus if g.total.waiting >= _heavy_wait_seconds(g)]
        own = {gpu.ref for gpu in self._summary.gpus if gpu.job == job}
        waits = [wait for wait in self._summary.waits if own.intersection(wait.refs)]
        is_short = all(gpu.total.waiting < PROOF_SECONDS for gpu in waiters)
        if is_short and (suspected := _suspected(self._summary, waiters)):
            yield self._unproven(suspected, waiters)
        elif waiters:
            waited = sum(gpu.total.waiting for gpu in waiters)
            yield self._shared_wait(job, [g.ref for g in waiters], waited, _share(waiters), waits)
        elif (waited := sum(wait.waited for wait in waits)) > MIN_WAIT_SHARE * self._run_seconds:
            refs = list(dict.fromkeys(ref for wait in waits for ref in wait.refs))
            length = sum(wait.seconds for wait in waits)
            in_all = sum(wait.waited * len(wait.refs) for wait in waits)
            yield self._shared_wait(job, refs, in_all, waited / length, waits, length)
        self._explained.update(gpu.ref for gpu in waiters)

    def _unproven(self, holdup: Holdup, waiters: Sequence[GpuSummary]) -> Advice:
        suspects, refs = holdup.suspects, [gpu.ref for gpu in waiters]
        stalled = holdup.cause == "host_stall"
        evidence = wait_text.waited(self._names(refs), _share(waiters))
        waited = sum(gpu.total.waiting for gpu in waiters)
        advice = self._slow_rank(
            suspects, refs, "host_stall" if stalled else None, evidence, waited
        )
        advice = advice._replace(evidence=f"{advice.evidence} The run is too short to prove it.")
        self._explained.update(suspects)
        return self._with_ranks(advice, self._late(suspects, refs) if stalled else ())

    def _shared_wait(
        self,
        job: str | None,
        refs: Sequence[GpuRef],
        seconds: float,
        share: float,
        waits: Sequence[Holdup],
        length: float | None = None,
    ) -> Advice:
        """`share` is of `length`, or else of the whole run."""
        in_turns = sum(wait.seconds for wait in waits if wait.cause == "turns")
        turns = 2 * in_turns > sum(wait.seconds for wait in waits)
        words = wait_text.words(self._summary, job, refs, share, turns, length)
        advice = Advice("outside_wait", *words, seconds, tuple(refs))
        longest = max(waits, key=lambda wait: wait.seconds, default=None)
        return self._with_ranks(advice, longest.processes if longest else ())

    def _slow_rank(
        self,
        suspects: Sequence[GpuRef],
        waiters: Sequence[GpuRef],
        cause: str | None,
        waiting: str,
        seconds: float,
    ) -> Advice:
        because, action = HOLDUP_CAUSES.get(cause, HOLDUP_CAUSES[None])
        names = self._names(suspects)
        title = f"{names} {'holds' if len(suspects) == 1 else 'hold'} the rest up"
        advice = _advice("slow_rank", f"{waiting} for {names}{because}", seconds, suspects)
        phases, where = holdup_phases(self._summary, suspects, waiters)
        evidence = advice.evidence + where
        return advice._replace(title=title, evidence=evidence, action=action, phases=phases)

    def _bottlenecks(self, gpus: Sequence[GpuSummary]) -> Iterator[Advice]:
        cases: dict[str, list[_GpuBottleneck]] = defaultdict(list)
        saturated = any((g.total.mean(UTILIZATION) or 0) >= 0.9 for g in gpus)
        alone = sum(gpu.total.busy > 0 for gpu in self._summary.gpus) == 1
        for gpu in gpus:
            for kind, case in self._cases(gpu, alone):
                # Without the power limit, a pipeline's lighter stage looks like a starved GPU.
                if not (kind == "host_bound" and saturated and not gpu.total.mean(LIMIT)):
                    cases[kind].append(case)
        for kind, each in cases.items():
            concerned = {case.gpu.ref: case.gpu for case in each}
            seconds = sum(case.seconds for case in each)
            if seconds >= MIN_SHARE * sum(gpu.steady.observed for gpu in concerned.values()):
                phases = tuple(dict.fromkeys(c.phase for c in each if c.phase is not None))
                worst = max(each, key=lambda case: case.seconds)
                evidence = self._where(worst, concerned) + worst.evidence
                advice = _advice(kind, evidence, seconds, concerned)._replace(phases=phases)
                if len({case.action for case in each}) == 1:  # or else the cards differ
                    advice = advice._replace(action=worst.action or advice.action)
                yield self._host_cause(advice, worst) if kind == "host_bound" else advice

    def _host_cause(self, advice: Advice, worst: _GpuBottleneck) -> Advice:
        """Samples are of the whole run, so they explain only a phase that is most of it."""
        seconds = worst.gpu.phases[worst.phase].steady().observed
        if seconds < worst.gpu.steady.observed / 2:
            return advice
        idle = worst.seconds / seconds
        sampled = self._late([worst.gpu.ref])
        processes = [one for one in sampled if rank_advice.explains(one, idle)]
        if not processes and any(one.place for one in sampled):
            return advice._replace(action=NO_HOT_LINE)
        advice = self._with_ranks(advice, processes)
        if any(one.in_loader and one.cause for one in processes):
            return advice._replace(kind="input_pipeline", title=WORDING["input_pipeline"][0])
        if any(one.cause == "own_code" and one.place for one in processes):
            return advice._replace(title=WAITS_FOR_CPU, action=HOT_LINE)
        return advice

    def _cases(self, gpu: GpuSummary, alone: bool) -> Iterator[tuple[str, _GpuBottleneck]]:
        for phase, work in gpu.phases.items():
            seconds = work.steady().observed
            if phase is None and len(gpu.phases) > 1 and seconds < UNMARKED_SECONDS:
                continue
            found = bottlenecks(work, gpu.memory_total, self._trace, alone, gpu.ref.card.model)
            for kind, share, evidence, action in found:
                yield kind, _GpuBottleneck(gpu, phase, evidence, share * seconds, action)

    def _where(self, worst: _GpuBottleneck, concerned: Iterable[GpuRef]) -> str:
        where = "" if worst.phase is None else f'in phase "{worst.phase}"'
        if len(self._summary.gpus) > 1:
            everyone, one = self._names(concerned), self._names([worst.gpu.ref])
            where += f" on {one}" if everyone == one else f" on {everyone} (figures of {one})"
        return f"{where.strip()}: " if where else ""

    def _long_idle(self, gpus: Sequence[GpuSummary]) -> Iterator[Advice]:
        outside = {
            gpu.ref: seconds
            for gpu in gpus
            if (seconds := gpu.total.idle - gpu.steady.idle)
            >= max(LONG_IDLE_SECONDS, LONG_IDLE_SHARE * gpu.total.observed)
        }
        if outside:
            total = sum(outside.values())
            evidence = (
                f"{self._names(outside)} stood still for {span(total / len(outside))}"
                f"{' each' * (len(outside) > 1)}, before the work, after it or in long pauses"
            )
            yield _advice("long_idle", evidence, total, outside)
