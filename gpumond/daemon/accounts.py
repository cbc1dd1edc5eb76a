"""Runs the detector and the job ledger, and keeps their results through a pause or a reload."""

from collections.abc import Sequence

from gpumond.detect.carryover import Sighting
from gpumond.detect.detector import Detector
from gpumond.detect.hardware.xids import XidMemory
from gpumond.detect.thresholds import Thresholds
from gpumond.jobs.ledger import Ledger
from gpumond.model.finding import Finding, Unchecked, Verdict
from gpumond.model.job import Usage
from gpumond.model.snapshot import Frame
from gpumond.model.split import TimeSplit


class Accounting:
    def __init__(self, thresholds: Thresholds) -> None:
        self.xids, self.ledger = XidMemory(thresholds.error_memory), Ledger()
        self._detector = Detector(thresholds, self.xids)
        self._frame = Frame(0, ())
        self._earlier = Verdict()  # the previous detector's final verdict
        self._ended: tuple[Finding, ...] = ()  # since the last step
        self._reading, self._one_look = True, False

    def step(self, frame: Frame, unread: Unchecked | None) -> tuple[Verdict, tuple[Usage, ...]]:
        """`unread` is why no GPU is being read, if none is."""
        if unread and self._reading:
            self._detector.carry(self.sightings(), self._one_look)
        self._frame, self._reading = frame, unread is None
        verdict = self._with_earlier_totals(self._detector.step(frame))
        verdict = verdict._replace(unchecked=_unchecked(verdict, frame, unread))
        usage = self.ledger.update(frame, verdict)
        ended, self._ended = self._ended, ()
        return verdict._replace(ended=(*ended, *verdict.ended)), usage

    def set_thresholds(self, thresholds: Thresholds) -> None:
        self._earlier = self._with_earlier_totals(self._detector.finish())
        self.ledger.update(self._frame, self._earlier)
        self._ended += self._earlier.ended
        self.xids.seconds = thresholds.error_memory
        sightings = self.sightings()
        self._detector = Detector(thresholds, self.xids, self._detector)
        self.carry(sightings)
        # So that no time is lost between the two. The frame's XIDs and ranks have been counted.
        gpus = tuple(gpu._replace(xids=()) for gpu in self._frame.gpus)
        self._ended += self._detector.step(self._frame._replace(gpus=gpus, ranks=())).ended

    def sightings(self) -> tuple[Sighting, ...]:
        return self._detector.sightings()

    def carry(self, sightings: Sequence[Sighting], one_look: bool = False) -> None:
        self._one_look = one_look
        self._detector.carry(sightings, one_look)

    def clear(self, key: str, gone: bool) -> None:
        self._detector.clear(key, gone)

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
