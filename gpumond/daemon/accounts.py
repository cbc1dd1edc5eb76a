"""Runs the detector and the job ledger, and keeps their results through a pause or a reload."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from gpumond.detect.carryover import Sighting
from gpumond.detect.detector import Detector
from gpumond.detect.hardware.xids import XidMemory
from gpumond.detect.thresholds import Thresholds
from gpumond.jobs.ledger import Ledger
from gpumond.model.finding import Finding, Reason, Unchecked, Verdict
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation, Usage
from gpumond.model.poll import XidWatch
from gpumond.model.snapshot import Frame
from gpumond.model.split import TimeSplit


class Accounting:
    def __init__(self, thresholds: Thresholds) -> None:
        self.xids, self.ledger = XidMemory(thresholds.error_memory), Ledger()
        self.detector = Detector(thresholds, self.xids)
        self._frame = Frame(0, ())
        self._earlier = Verdict()  # the previous detector's final verdict
        self._ended: tuple[Finding, ...] = ()  # since the last step
        self._reading, self._one_look = True, False

    def step(
        self,
        frame: Frame,
        unread: Unchecked | None,
        with_ports: Callable[[Verdict], Verdict] | None = None,
    ) -> tuple[Verdict, tuple[Usage, ...]]:
        """`unread` is why no GPU is being read, if none is."""
        if unread and self._reading:
            self.detector.carry(self.detector.sightings(), self._one_look)
        self._frame, self._reading = frame, unread is None
        verdict = self._with_earlier_totals(self.detector.step(frame))
        verdict = verdict._replace(unchecked=_unchecked(verdict, frame, unread))
        verdict = with_ports(verdict) if with_ports else verdict
        usage = self.ledger.update(frame, verdict)
        ended, self._ended = self._ended, ()
        return verdict._replace(ended=(*ended, *verdict.ended)), usage

    def set_thresholds(self, thresholds: Thresholds) -> None:
        self._earlier = self._with_earlier_totals(self.detector.finish())
        self.ledger.update(self._frame, self._earlier)
        self._ended += self._earlier.ended
        self.xids.seconds = thresholds.error_memory
        sightings = self.detector.sightings()
        self.detector = Detector(thresholds, self.xids, self.detector)
        self.carry(sightings)
        # So that no time is lost between the two. The frame's XIDs and ranks have been counted.
        gpus = tuple(gpu._replace(xids=()) for gpu in self._frame.gpus)
        self._ended += self.detector.step(self._frame._replace(gpus=gpus, ranks=())).ended

    def carry(self, sightings: Sequence[Sighting], one_look: bool = False) -> None:
        self._one_look = one_look
        self.detector.carry(sightings, one_look)

    def _with_earlier_totals(self, verdict: Verdict) -> Verdict:
        totals, failures = self._earlier.totals, self._earlier.failures
        if not totals:
            return verdict
        added = {key: s.plus(totals.get(key, TimeSplit())) for key, s in verdict.totals.items()}
        counts = {name: n + failures.get(name, 0) for name, n in verdict.failures.items()}
        return verdict._replace(totals={**totals, **added}, failures={**failures, **counts})


def _unchecked(verdict: Verdict, frame: Frame, unread: Unchecked | None) -> tuple[Unchecked, ...]:
    """Drops GPUs that are gone. If none is read, one reason replaces those of each GPU."""
    if unread:
        return unread, *(one for one in verdict.unchecked if not one.gpus)
    here = {gpu.card.key for gpu in frame.gpus}
    return tuple(one for one in verdict.unchecked if one.concerns(here))


def unanswered(allocation: Allocation) -> Iterator[Unchecked]:
    reasons: tuple[Reason, ...] = "kubelet", "api_server"
    for reason in reasons:
        if problem := allocation.services.get(reason):
            yield Unchecked(reason, detail=problem)


def unwatched(gpus: Iterable[Gpu], watches: Mapping[str, XidWatch]) -> Iterator[Unchecked]:
    """Says where XIDs may be missed, so that their absence does not pass for health.
    A GPU with no readings is left out: it is reported for that."""
    found: dict[Reason, list[Card]] = defaultdict(list)
    longest = 0.0
    for card in (gpu.card for gpu in gpus if gpu.read_at is not None):
        watch = watches[card.key]
        if not watch.watched:
            found["xids_unwatched" if watch.supported else "no_xid_events"].append(card)
        elif watch.recent_gap is not None:
            found["xid_gap"].append(card)
            longest = max(longest, watch.recent_gap)
    for reason, cards in found.items():
        yield Unchecked(reason, tuple(cards), math.ceil(longest) if reason == "xid_gap" else 0)
