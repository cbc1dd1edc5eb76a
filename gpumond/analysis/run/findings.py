"""Collects a whole run's findings, and what could not be judged, from each verdict."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from gpumond.analysis.run.names import GpuRef
from gpumond.model.finding import (
    HELD_UP,
    IMBALANCES,
    SPINS,
    Finding,
    Reason,
    Suspicion,
    Unchecked,
    Verdict,
)
from gpumond.model.gpu import Card
from gpumond.model.rank import Diagnosis
from gpumond.model.split import TimeSplit

# What could not be judged is reported if it lasted for LONG_SHARE of the run, for LONG_SECONDS
# at a stretch, or for BRIEF_SECONDS with almost no work after it.
LONG_SHARE, LONG_SECONDS, BRIEF_SECONDS = 0.3, 300, 30
UNREAD_SHARE = 0.1


class Holdup(NamedTuple):
    """A time in which GPUs waited, on whichever nodes. Not all such times have suspects."""

    suspects: tuple[GpuRef, ...]
    waiters: tuple[GpuRef, ...]
    start: float
    end: float
    waiting_ratio: float
    cause: str | None
    processes: tuple[Diagnosis, ...] = ()  # each with its node

    @property
    def refs(self) -> tuple[GpuRef, ...]:
        return *self.suspects, *self.waiters

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def waited(self) -> float:
        """Seconds, by each of the waiters."""
        return self.seconds * self.waiting_ratio

    def overlap(self, start: float, end: float) -> float:
        """In seconds."""
        return max(min(self.end, end) - max(self.start, start), 0)


def apart_from_hangs(finding: Finding, hangs: Sequence[Finding], now: float) -> Finding | None:
    """Until a hang is raised, its first minutes count towards the waiting before it."""
    if finding.kind not in (*IMBALANCES, "waiting"):
        return finding
    start, end = finding.start, finding.end or now
    own = (hang for hang in hangs if hang.job_id == finding.job_id)
    spans = [(max(start, hang.start), min(end, hang.end or now)) for hang in own]
    if not (spans := [(first, last) for first, last in spans if first < last]):
        return finding
    # The nodes of a job each raise the same hang.
    first, last = min(first for first, _ in spans), max(last for _, last in spans)
    hung = min(last - first, sum(last - first for first, last in spans))
    rest, waited = end - start - hung, (finding.waiting_ratio or 0) * (end - start) - hung
    if rest <= 2 * BRIEF_SECONDS or (waited <= BRIEF_SECONDS and finding.raised > first):
        return None
    ratio = round(min(1, waited / rest), 3) if waited > 0 else finding.waiting_ratio
    return finding._replace(end=first if last == end else finding.end, waiting_ratio=ratio)


@dataclass
class _Suspected:
    latest: Suspicion
    end: float = 0
    split: TimeSplit = field(default_factory=TimeSplit)  # of the waiters, while it was suspected

    def add(self, time: float, suspicion: Suspicion, verdict: Verdict) -> None:
        self.latest, self.end = suspicion, time
        for bucket in verdict.buckets:
            if bucket.card in suspicion.waiters:
                self.split = self.split.plus(bucket.split)

    def holdup(self, ref: Callable[[Card], GpuRef]) -> Holdup:
        suspects, waiters, cause = self.latest
        start = self.end - self.split.observed / len(waiters)
        ratio = self.split.waiting and self.split.waiting / self.split.observed
        return Holdup((*map(ref, suspects),), (*map(ref, waiters),), start, self.end, ratio, cause)


class FindingLog:
    def __init__(self, limit: int) -> None:
        """Of the findings that have ended, the `limit` longest are kept."""
        self.left_out = 0
        self._limit, self._time = limit, 0.0
        self._ended: list[Finding] = []
        self._active: tuple[Finding, ...] = ()
        self._unproven: dict[tuple[Card, ...], _Suspected] = {}  # by the suspects

    def add(self, time: float, verdict: Verdict) -> None:
        self._time, self._active = time, verdict.findings
        self._ended += verdict.ended
        for one in verdict.unproven:
            if len(self._unproven) < self._limit:
                self._unproven.setdefault(one.suspects, _Suspected(one))
            if known := self._unproven.get(one.suspects):
                known.add(time, one, verdict)
        while len(self._ended) > self._limit:
            self._ended.remove(min(self._ended, key=lambda f: self.end_of(f) - f.start))
            self.left_out += 1

    def findings(self) -> list[Finding]:
        """Without any waiting that is no more than a part of the job's hangs."""
        found = sorted([*self._ended, *self._active], key=lambda finding: finding.start)
        hangs = [finding for finding in found if finding.kind == "hang"]
        return [kept for one in found if (kept := apart_from_hangs(one, hangs, self._time))]

    def holdups(self, kinds: Container[str], ref: Callable[[Card], GpuRef]) -> tuple[Holdup, ...]:
        def placed(process: Diagnosis, finding: Finding) -> Diagnosis:
            node, card = ref(process.gpu or finding.gpus[0])
            return process._replace(node=process.node or node, gpu=process.gpu and card)

        return tuple(
            Holdup(
                tuple(map(ref, finding.suspects)),
                tuple(ref(card) for card in finding.gpus if card not in finding.suspects),
                finding.start,
                self.end_of(finding),
                finding.waiting_ratio,
                finding.cause,
                tuple(placed(process, finding) for process in finding.processes),
            )
            for finding in self.findings()
            if finding.kind in kinds and finding.waiting_ratio
        )

    def unproven(self, ref: Callable[[Card], GpuRef]) -> tuple[Holdup, ...]:
        return tuple(one.holdup(ref) for one in self._unproven.values())

    def end_of(self, finding: Finding) -> float:
        return self._time if finding.end is None else finding.end


@dataclass
class _History:
    seconds: float = 0
    unbroken: float = 0  # in its latest stretch
    longest: float = 0  # of the stretches before
    open: bool = False
    worked: float = 0  # its GPUs' working seconds, when it was last open
    latest: Unchecked | None = None
    gpus: set[Card] = field(default_factory=set)


class UncheckedLog:
    def __init__(self) -> None:
        self._histories: dict[tuple[Reason, str], _History] = {}
        self._cards: dict[str, Card] = {}
        self._verdict = Verdict()
        self._first, self._last = inf, -inf  # the times of readings

    def add(self, verdict: Verdict) -> None:
        """For each verdict that has buckets."""
        before, self._verdict = self._verdict, verdict
        if len(self._cards) < len(verdict.totals):
            self._cards |= {bucket.card.key: bucket.card for bucket in verdict.buckets}
        if times := [bucket.times[-1] for bucket in verdict.buckets if bucket.times]:
            self._first, self._last = min(self._first, *times), max(times)
        if not (verdict.unchecked or before.unchecked):
            return
        present = {(one.reason, one.detail): one for one in verdict.unchecked}
        for one in verdict.unchecked:
            self._histories.setdefault((one.reason, one.detail), _History()).gpus.update(one.gpus)
        seconds = max([bucket.split.total for bucket in verdict.buckets])
        explained = {card for f in verdict.findings if f.kind in HELD_UP for card in f.gpus}
        outlasted = any(
            one.reason in SPINS and one.reason != "spinning" for one in present.values()
        )
        for key, history in self._histories.items():
            if latest := present.get(key):
                if not history.open:
                    history.longest = max(history.longest, history.unbroken)
                    history.unbroken = 0
                history.seconds += seconds
                history.unbroken += seconds
                history.latest, history.worked = latest, self._worked(latest)
            elif outlasted and key[0] == "spinning":  # a later reason says more of the same spell
                history.seconds = history.unbroken = 0
            elif history.open and history.latest and explained.intersection(history.latest.gpus):
                history.seconds -= history.unbroken  # a finding has explained this stretch
                history.unbroken = 0
            history.open = key in present

    def result(self) -> Iterator[Unchecked]:
        totals = self._verdict.totals
        whole = max([split.total for split in totals.values()], default=0)
        for history in self._histories.values():
            if history.latest and self._matters(history, history.latest, whole):
                gpus = tuple(sorted(history.gpus, key=lambda card: card.index))
                yield history.latest._replace(gpus=gpus)
        mig = self._histories.get(("no_utilization", ""), _History()).gpus
        # A long gap parts a log into runs, and the time between them is in no bucket.
        between = self._last - self._first - whole
        between = between if between >= BRIEF_SECONDS else 0
        unread = {
            card: seconds
            for key, split in totals.items()
            if (card := self._cards[key]) not in mig
            and (seconds := split.unknown + between)
            and seconds >= min(BRIEF_SECONDS, UNREAD_SHARE * split.total)
        }
        if unread:
            yield Unchecked("gaps", tuple(unread), max(unread.values()))

    def _worked(self, unchecked: Unchecked) -> float:
        return max([self._verdict.totals[card.key].working for card in unchecked.gpus], default=0)

    def _matters(self, history: _History, latest: Unchecked, whole: float) -> bool:
        if latest.reason in ("check_failed", "unread"):
            return latest.reason == "check_failed"  # unread time is reported as gaps
        lasted = history.unbroken >= min(BRIEF_SECONDS, LONG_SHARE * whole)
        at_end = lasted and self._worked(latest) - history.worked < BRIEF_SECONDS
        if latest.reason == "few_readings":  # true at the start of every run
            return history.seconds >= (1 - LONG_SHARE) * whole
        if latest.reason in SPINS:  # if the job went on, it was not a hang
            return at_end
        longest = max(history.longest, history.unbroken)
        return at_end or longest >= LONG_SECONDS or history.seconds >= LONG_SHARE * whole > 0
