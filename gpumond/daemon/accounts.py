"""The detector and the jobs' ledger as one, with counters that outlive a change of thresholds."""

from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from gpumond.jobs.ledger import Ledger
from gpumond.model.finding import Finding, Unchecked, Verdict
from gpumond.model.job import Usage
from gpumond.model.snapshot import Frame
from gpumond.model.split import TimeSplit


class Accounts:
    def __init__(self, thresholds: Thresholds) -> None:
        self._detector, self._ledger = Detector(thresholds), Ledger()
        self._frame = Frame(0, ())
        self._earlier = Verdict()  # the last of the detector before this one
        self._ended: tuple[Finding, ...] = ()  # since the last step

    def step(self, frame: Frame, blind: Unchecked | None) -> tuple[Verdict, tuple[Usage, ...]]:
        """`blind` is why no GPU is being read, if none is."""
        self._frame = frame
        verdict = self._continued(self._detector.step(frame))
        verdict = verdict._replace(unchecked=_open(verdict, frame, blind))
        usage = self._ledger.update(frame, verdict)
        ended, self._ended = self._ended, ()
        return verdict._replace(ended=(*ended, *verdict.ended)), usage

    def set_thresholds(self, thresholds: Thresholds) -> None:
        self._earlier = self._continued(self._detector.finish())
        self._ledger.update(self._frame, self._earlier)
        self._ended += self._earlier.ended
        self._detector = Detector(thresholds)
        self._detector.step(self._frame)  # it counts time from the readings that were counted last

    def _continued(self, verdict: Verdict) -> Verdict:
        totals, failures = self._earlier.totals, self._earlier.failures
        if not totals:
            return verdict
        return verdict._replace(
            totals={
                **totals,
                **{
                    k: split.plus(totals.get(k, TimeSplit())) for k, split in verdict.totals.items()
                },
            },
            failures={
                **failures,
                **{name: n + failures.get(name, 0) for name, n in verdict.failures.items()},
            },
        )


def _open(verdict: Verdict, frame: Frame, blind: Unchecked | None) -> tuple[Unchecked, ...]:
    """The detector also remembers GPUs that are gone, and cannot know why all are silent."""
    if blind:
        return blind, *(one for one in verdict.unchecked if not one.gpus)
    here = {gpu.card.key for gpu in frame.gpus}
    return tuple(
        one for one in verdict.unchecked if not one.gpus or any(c.key in here for c in one.gpus)
    )
