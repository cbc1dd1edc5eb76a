"""The findings and open questions of a whole run, from verdicts that know only the present."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gpumond.model.finding import HELD_UP, IMBALANCES, Finding, Reason, Unchecked, Verdict
from gpumond.model.gpu import Card
from gpumond.report.place import Place

# An open question is worth a word if it stood for this share of the run, or this long unbroken,
# or for the shorter time with next to no work after it.
MUCH, LONG_SECONDS, BRIEF_SECONDS = 0.3, 300, 30
UNREAD_SHARE = 0.1


class Holdup(NamedTuple):
    """A time in which some GPUs waited for others, on whichever nodes."""

    suspects: tuple[Place, ...]
    waiters: tuple[Place, ...]
    start: float
    end: float
    waiting_ratio: float
    cause: str | None

    @property
    def places(self) -> tuple[Place, ...]:
        return *self.suspects, *self.waiters

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def waited(self) -> float:
        """Seconds, by each of the waiters."""
        return self.seconds * self.waiting_ratio


class FindingLog:
    def __init__(self, most: int) -> None:
        """Of the findings that have ended, the `most` longest are kept."""
        self.left_out = 0
        self._most, self._time = most, 0.0
        self._ended: list[Finding] = []
        self._lasting: tuple[Finding, ...] = ()

    def add(self, time: float, verdict: Verdict) -> None:
        self._time, self._lasting = time, verdict.findings
        self._ended += verdict.ended
        while len(self._ended) > self._most:
            self._ended.remove(min(self._ended, key=lambda f: self.end_of(f) - f.start))
            self.left_out += 1

    def findings(self) -> list[Finding]:
        """Without an imbalance that is no more than a part of the job's hangs."""
        found = sorted([*self._ended, *self._lasting], key=lambda finding: finding.start)
        hangs = [finding for finding in found if finding.kind == "hang"]

        def is_hang(finding: Finding) -> bool:
            start, end = finding.start, self.end_of(finding)
            own = (hang for hang in hangs if hang.job_id == finding.job_id)
            hung = sum(max(min(end, self.end_of(h)) - max(start, h.start), 0) for h in own)
            return hung > 0 and end - start - hung <= 2 * BRIEF_SECONDS

        return [f for f in found if not (f.kind in IMBALANCES and is_hang(f))]

    def holdups(self, place: Callable[[Card], Place]) -> tuple[Holdup, ...]:
        return self._of_kind(IMBALANCES, place)

    def hangs(self, place: Callable[[Card], Place]) -> tuple[Holdup, ...]:
        return self._of_kind(("hang",), place)

    def _of_kind(self, kinds: Container[str], place: Callable[[Card], Place]) -> tuple[Holdup, ...]:
        return tuple(
            Holdup(
                tuple(map(place, finding.suspects)),
                tuple(place(card) for card in finding.gpus if card not in finding.suspects),
                finding.start,
                self.end_of(finding),
                finding.waiting_ratio,
                finding.cause,
            )
            for finding in self.findings()
            if finding.kind in kinds and finding.waiting_ratio
        )

    def end_of(self, finding: Finding) -> float:
        return self._time if finding.end is None else finding.end


@dataclass
class _Question:
    seconds: float = 0
    unbroken: float = 0  # in its latest stretch
    longest: float = 0  # of the stretches before
    open: bool = False
    worked: float = 0  # by its GPUs, when it was last open
    latest: Unchecked | None = None
    gpus: set[Card] = field(default_factory=set)


class UncheckedLog:
    def __init__(self) -> None:
        self._questions: dict[tuple[Reason, str], _Question] = {}
        self._cards: dict[str, Card] = {}
        self._verdict = Verdict()

    def add(self, verdict: Verdict) -> None:
        """For each verdict that has buckets."""
        self._verdict = verdict
        if len(self._cards) < len(verdict.totals):
            self._cards |= {bucket.card.key: bucket.card for bucket in verdict.buckets}
        if not (verdict.unchecked or self._questions):
            return
        present = {(one.reason, one.detail): one for one in verdict.unchecked}
        for one in verdict.unchecked:
            self._questions.setdefault((one.reason, one.detail), _Question()).gpus.update(one.gpus)
        seconds = max([bucket.split.total for bucket in verdict.buckets])
        explained = {card for f in verdict.findings if f.kind in HELD_UP for card in f.gpus}
        for key, question in self._questions.items():
            if latest := present.get(key):
                if not question.open:
                    question.longest, question.unbroken = (
                        max(question.longest, question.unbroken),
                        0,
                    )
                question.seconds += seconds
                question.unbroken += seconds
                question.latest, question.worked = latest, self._worked(latest)
            elif question.open and question.latest and explained.intersection(question.latest.gpus):
                question.seconds -= question.unbroken  # a finding has answered it
                question.unbroken = 0
            question.open = key in present

    def result(self) -> Iterator[Unchecked]:
        totals = self._verdict.totals
        whole = max([split.total for split in totals.values()], default=0)
        for question in self._questions.values():
            if question.latest and self._matters(question, question.latest, whole):
                gpus = tuple(sorted(question.gpus, key=lambda card: card.index))
                yield question.latest._replace(gpus=gpus)
        mig = self._questions.get(("no_utilization", ""), _Question()).gpus
        unread = {
            card: split.unknown
            for key, split in totals.items()
            if (card := self._cards[key]) not in mig
            and split.unknown >= min(BRIEF_SECONDS, UNREAD_SHARE * split.total)
            and split.unknown
        }
        if unread:
            yield Unchecked("gaps", tuple(unread), max(unread.values()))

    def _worked(self, unchecked: Unchecked) -> float:
        return max([self._verdict.totals[card.key].working for card in unchecked.gpus], default=0)

    def _matters(self, question: _Question, latest: Unchecked, whole: float) -> bool:
        if latest.reason in ("check_failed", "unread"):
            return latest.reason == "check_failed"  # the time split has the other
        lasted = question.unbroken >= min(BRIEF_SECONDS, MUCH * whole)
        at_end = lasted and self._worked(latest) - question.worked < BRIEF_SECONDS
        if latest.reason == "few_readings":  # every run begins so
            return question.seconds >= (1 - MUCH) * whole
        if latest.reason == "spinning":  # a pause that the job came out of was no hang
            return at_end
        longest = max(question.longest, question.unbroken)
        return at_end or longest >= LONG_SECONDS or question.seconds >= MUCH * whole > 0
