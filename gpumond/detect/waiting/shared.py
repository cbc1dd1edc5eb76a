"""`waiting`: all of a job's GPUs are measured to wait, so that none of them is the cause."""

from collections import Counter
from collections.abc import Sequence
from math import inf

from gpumond.detect import constants as c
from gpumond.detect.gpu_state import GpuState, cards
from gpumond.detect.history import Mark, Window
from gpumond.detect.thresholds import Thresholds
from gpumond.detect.waiting.peers import Rank, mean_load
from gpumond.model.evidence import SharedWait
from gpumond.model.finding import Finding
from gpumond.model.readings import PLATEAU_POWER


class WaitingCheck:
    def __init__(self, job_id: str | None, thresholds: Thresholds) -> None:
        self.finding: Finding | None = None
        self._job_id, self._thresholds = job_id, thresholds
        self._least = thresholds.waiting_share / 2  # a finding is kept on half of what raises it
        self._marks: dict[GpuState, Mark] = {}  # the totals at its start
        self._seen_at = self._last_end = 0.0

    def update(self, now: float, gpus: Sequence[GpuState]) -> list[Finding]:
        """Returns the findings that have ended."""
        if self.finding:
            if self.goes_on(gpus):
                self._seen_at = now
                self._describe(self.finding.start, self.finding.raised)
            elif now - self._seen_at >= self._thresholds.clear_after:
                return self.end()
        elif self.goes_on(gpus) and (start := self._onset(gpus)) is not None:
            self._marks, self._seen_at = {gpu: gpu.history.mark(start) for gpu in gpus}, now
            self._describe(start, now)
        return []

    def end(self) -> list[Finding]:
        finding, self.finding = self.finding, None
        self._last_end = self._seen_at
        return [finding._replace(end=self._seen_at)] if finding else []

    def goes_on(self, gpus: Sequence[GpuState]) -> bool:
        return (
            bool(gpus)
            and all(gpu.recent and (gpu.recent.waiting or 0) >= self._least for gpu in gpus)
            and any(gpu.bucket.split.waiting_share >= self._least for gpu in gpus)
        )

    def _onset(self, gpus: Sequence[GpuState]) -> float | None:
        """When the waiting began, if it has lasted. The longest pause counts for nothing."""
        history = gpus[0].history
        whole = history.last(c.WAITING_SECONDS, c.RECENT_SAMPLES, self._last_end)
        if not whole:
            return None
        windows = [_without_pause(gpu, whole.start) for gpu in gpus]
        shares = [w.waiting or 0 if w and w.seconds >= c.RECENT_SECONDS else 0 for w in windows]
        if min(shares) < self._least or sum(shares) < self._thresholds.waiting_share * len(gpus):
            return None

        def excess(start: float) -> float:
            window = history.between(start, inf)
            return ((window.waiting or 0) - self._least) * window.seconds if window else 0

        return max((edge for edge in history.edges if edge >= whole.start), key=excess)

    def _describe(self, start: float, raised: float) -> None:
        windows = ((gpu, gpu.history.since(mark)) for gpu, mark in self._marks.items())
        if not (ranks := [Rank(gpu, window) for gpu, window in windows if window]):
            return
        plateaus = [rank.gpu.gpu.values.get(PLATEAU_POWER, 0) for rank in ranks]
        load, working = mean_load(ranks), sum(plateaus) / len(plateaus)
        turns = (self.finding and self.finding.cause) or _take_turns(list(self._marks), self._least)
        self.finding = Finding(
            "waiting",
            "warning",
            cards(rank.gpu for rank in ranks),
            (),
            start,
            raised,
            SharedWait(ranks[0].window.seconds, load, working if working > load.watts else None),
            "turns" if turns else None,
            self._job_id,
            round(sum(rank.window.waiting or 0 for rank in ranks) / len(ranks), 3),
        )


def _without_pause(gpu: GpuState, start: float) -> Window | None:
    first, last = gpu.longest_pause(start, lulls=True)
    return gpu.history.between(start, inf, *((max(first, start), last) if last else ()))


def _take_turns(gpus: Sequence[GpuState], least: float) -> bool:
    """Whether, time and again, one GPU does not wait while others do, and not always the same."""
    late: Counter[int] = Counter()
    readings = list(zip(*(reversed(gpu.meter.moments) for gpu in gpus), strict=False))
    for moments in readings:
        shares = [moment.waiting for moment in moments]
        if min(shares) < least and max(shares) - min(shares) >= 2 * least:
            late[shares.index(min(shares))] += 1
    often = late.total() >= c.TURNS * len(readings)
    return often and len(late) > 1 and max(late.values()) <= (1 - c.TURNS) * late.total()
