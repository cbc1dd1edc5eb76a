"""What to change, ranked by the GPU time at stake. A hang comes first."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpumond.model.readings import LIMIT, UTILIZATION
from gpumond.report.advice_text import HOLDUP_CAUSES, WORDING
from gpumond.report.bottleneck import BUSY_ENOUGH, MIN_SECONDS, Limit, limits, trace_limits
from gpumond.report.findings import Holdup
from gpumond.report.gpu_summary import GpuSummary
from gpumond.report.place import Place, name_gpus
from gpumond.report.summary import Summary
from gpumond.traces.kernels import Kernels
from gpumond.wording.text import span

UNUSED = 0.02  # of the busiest GPU's busy time
WORTH_A_WORD = 0.1  # of the time of the GPUs concerned
SLIGHT, MUCH = 0.02, 0.3  # shares of a run that are spent waiting
LONG_IDLE_SECONDS, LONG_IDLE_SHARE = 300, 0.3
PROOF_SECONDS = 180  # of waiting; in that time the detector names a suspect, if there is one
UNMARKED_SECONDS = 60  # less than this outside a program's phases is its start-up


class Advice(NamedTuple):
    kind: str
    title: str
    evidence: str
    action: str
    seconds_at_stake: float  # GPU-seconds
    gpus: tuple[Place, ...] = ()
    phases: tuple[str, ...] = ()


def advise(summary: Summary, trace: Kernels | None = None) -> list[Advice]:
    if not any(track.total.busy for track in summary.tracks):
        found = [_from_trace(limit, trace) for limit in trace_limits(trace)] if trace else []
    else:
        found = list(_Advisor(summary, trace).advice())
    return sorted(found, key=lambda advice: (advice.kind != "hang", -advice.seconds_at_stake))


def _advice(kind: str, evidence: str, seconds: float, gpus: Iterable[Place] = ()) -> Advice:
    title, action = WORDING[kind]
    sentence = f"{evidence[0].upper()}{evidence[1:]}."
    return Advice(kind, title, sentence, action, seconds, tuple(dict.fromkeys(gpus)))


def _from_trace(limit: Limit, trace: Kernels) -> Advice:
    return _advice(limit.kind, limit.evidence, limit.share * trace.seconds)


class _Case(NamedTuple):
    track: GpuSummary
    phase: str | None
    evidence: str
    seconds: float


class _Advisor:
    """Each GPU's lost time is explained once, by the first of these that fits."""

    def __init__(self, summary: Summary, trace: Kernels | None) -> None:
        self._summary, self._trace = summary, trace
        self._explained: set[Place] = set()
        self._whole = max(track.total.seconds for track in summary.tracks)

    def advice(self) -> Iterator[Advice]:
        yield from self._hangs()
        yield from self._holdups()
        yield from self._unused(self._open())
        for job in dict.fromkeys(track.job for track in self._open()):
            yield from self._other_waiting([track for track in self._open() if track.job == job])
        yield from self._limits(self._open())
        yield from self._long_idle(self._open())

    def _open(self) -> list[GpuSummary]:
        return [t for t in self._summary.tracks if t.total.known and t.place not in self._explained]

    def _names(self, places: Iterable[Place]) -> str:
        return name_gpus(places, with_nodes=len(self._summary.origins) > 1)

    def _hangs(self) -> Iterator[Advice]:
        if not (hangs := self._summary.hangs):
            return
        longest = max(hangs, key=lambda hang: hang.seconds)
        evidence = f"{self._names(longest.places)} did no work for {span(longest.seconds)}"
        if len(hangs) > 1:
            evidence += f", in the longest of {len(hangs)} hangs"
        whom = "each rank"
        if longest.suspects:
            evidence += f"; the odd one out is {self._names(longest.suspects)}"
            whom = f"the rank on {self._names(longest.suspects)}"
        seconds = sum(hang.seconds * len(hang.places) for hang in hangs)
        advice = _advice("hang", evidence, seconds, (p for hang in hangs for p in hang.places))
        yield advice._replace(action=advice.action.format(whom=whom))
        # Its idle GPUs are neither spare nor starved, unless it was a small part of a longer run.
        went_on = (self._summary.end or 0) - max(hang.end for hang in hangs) >= PROOF_SECONDS
        if not went_on or sum(hang.seconds for hang in hangs) >= WORTH_A_WORD * self._whole:
            self._explained.update(advice.gpus)

    def _holdups(self) -> Iterator[Advice]:
        groups: dict[tuple[Place, ...], list[Holdup]] = defaultdict(list)
        for holdup in self._summary.holdups:
            groups[holdup.suspects].append(holdup)
        for suspects, holdups in groups.items():
            waiters = list(dict.fromkeys(place for each in holdups for place in each.waiters))
            length = sum(each.seconds for each in holdups)
            waited = sum(each.waited for each in holdups)
            if not waiters or not suspects or waited <= SLIGHT * self._whole:
                continue
            cause = max(holdups, key=lambda each: each.seconds).cause
            evidence = (
                f"for {span(length)}, {self._names(waiters)} waited about {waited / length:.0%} "
                "of the time"
            )
            in_all = sum(t.total.waiting for t in self._summary.tracks if t.place in waiters)
            yield self._slow_rank(suspects, cause, evidence, min(waited * len(waiters), in_all))
            if length >= MUCH * self._whole:
                self._explained.update(suspects, waiters)

    def _unused(self, tracks: Sequence[GpuSummary]) -> Iterator[Advice]:
        busiest = max(self._summary.tracks, key=lambda track: track.total.busy)
        if busiest.steady.known < MIN_SECONDS:
            return
        level = busiest.total.mean(UTILIZATION) or 0
        unused = [t for t in tracks if (t.total.mean(UTILIZATION) or 0) < UNUSED * level]
        if unused:
            places = [track.place for track in unused]
            busy = max(track.total.busy for track in unused)
            did = f"ran kernels for {span(busy)} at most" if busy >= 1 else "did no work"
            evidence = (
                f"{self._names(places)} {did} in {span(max(t.total.known for t in unused))}: "
                f"the run used {len(self._summary.tracks) - len(unused)} "
                f"of its {len(self._summary.tracks)} GPUs"
            )
            yield _advice("fewer_gpus", evidence, sum(t.total.idle for t in unused), places)
            self._explained.update(places)

    def _other_waiting(self, tracks: Sequence[GpuSummary]) -> Iterator[Advice]:
        """Waiting with no finding: the run was too short for one, or no suspect is in sight."""
        waiters = [t for t in tracks if t.total.waiting >= max(MIN_SECONDS, MUCH * t.steady.known)]
        if not waiters:
            return
        places, waited = [t.place for t in waiters], sum(t.total.waiting for t in waiters)
        share = waited / max(sum(track.steady.known for track in waiters), waited)
        evidence = f"{self._names(places)} read busy but waited about {share:.0%} of the time"
        others = [t for t in tracks if t.total.waiting <= WORTH_A_WORD * t.steady.known]
        if not others or max(track.total.waiting for track in waiters) >= PROOF_SECONDS:
            yield _advice("outside_wait", evidence, waited, places)
        elif len(others) <= len(waiters):
            stalled = all(t.total.busy < BUSY_ENOUGH * t.steady.known for t in others)
            cause = "host_stall" if stalled else None
            suspects = [track.place for track in others]
            advice = self._slow_rank(suspects, cause, evidence, waited)
            yield advice._replace(evidence=f"{advice.evidence} The run is too short to prove it.")
            self._explained.update(suspects)
        self._explained.update(places)

    def _slow_rank(
        self, suspects: Sequence[Place], cause: str | None, waiting: str, seconds: float
    ) -> Advice:
        because, action = HOLDUP_CAUSES.get(cause, HOLDUP_CAUSES[None])
        names = self._names(suspects)
        title = f"{names} {'holds' if len(suspects) == 1 else 'hold'} the rest up"
        advice = _advice("slow_rank", f"{waiting} for {names}{because}", seconds, suspects)
        return advice._replace(title=title, action=action)

    def _limits(self, tracks: Sequence[GpuSummary]) -> Iterator[Advice]:
        cases: dict[str, list[_Case]] = defaultdict(list)
        flat_out = any((t.total.mean(UTILIZATION) or 0) >= 0.9 for t in tracks)
        alone = sum(track.total.busy > 0 for track in self._summary.tracks) == 1
        for track in tracks:
            for kind, case in self._cases(track, alone):
                # Without the power limit, a pipeline's lighter stage looks like a starved GPU.
                if not (kind == "host_bound" and flat_out and not track.total.mean(LIMIT)):
                    cases[kind].append(case)
        for kind, each in cases.items():
            concerned = {case.track.place: case.track for case in each}
            seconds = sum(case.seconds for case in each)
            if seconds >= WORTH_A_WORD * sum(track.steady.known for track in concerned.values()):
                phases = tuple(dict.fromkeys(c.phase for c in each if c.phase is not None))
                worst = max(each, key=lambda case: case.seconds)
                evidence = self._where(worst, concerned) + worst.evidence
                yield _advice(kind, evidence, seconds, concerned)._replace(phases=phases)

    def _cases(self, track: GpuSummary, alone: bool) -> Iterator[tuple[str, _Case]]:
        for phase, course in track.phases.items():
            seconds = course.steady().known
            if phase is None and len(track.phases) > 1 and seconds < UNMARKED_SECONDS:
                continue
            for limit in limits(course, track.memory_total, self._trace, alone):
                yield limit.kind, _Case(track, phase, limit.evidence, limit.share * seconds)

    def _where(self, worst: _Case, concerned: Iterable[Place]) -> str:
        where = "" if worst.phase is None else f'in phase "{worst.phase}"'
        if len(self._summary.tracks) > 1:
            everyone, one = self._names(concerned), self._names([worst.track.place])
            where += f" on {one}" if everyone == one else f" on {everyone} (figures of {one})"
        return f"{where.strip()}: " if where else ""

    def _long_idle(self, tracks: Sequence[GpuSummary]) -> Iterator[Advice]:
        outside = {
            track.place: seconds
            for track in tracks
            if (seconds := track.total.idle - track.steady.idle)
            >= max(LONG_IDLE_SECONDS, LONG_IDLE_SHARE * track.total.known)
        }
        if outside:
            total = sum(outside.values())
            evidence = (
                f"{self._names(outside)} stood still for {span(total / len(outside))}"
                f"{' each' * (len(outside) > 1)}, before the work, after it or in long pauses"
            )
            yield _advice("long_idle", evidence, total, outside)
