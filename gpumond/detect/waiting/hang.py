"""`hang`: a job that reads busy and does nothing."""

from collections.abc import Sequence
from typing import NamedTuple

from gpumond.detect import constants as c
from gpumond.detect.gpu_state import GpuState, cards
from gpumond.detect.thresholds import Thresholds
from gpumond.model import evidence
from gpumond.model.finding import Finding, Reason
from gpumond.model.readings import MEAN_POWER


class Standstill(NamedTuple):
    start: float
    spinning: list[GpuState]
    silent: list[GpuState]  # at rest, or not answering

    @property
    def suspects(self) -> list[GpuState]:
        if len(self.silent) <= len(self.spinning):
            return self.silent
        rested = all(gpu.has_worked or gpu.memory_used for gpu in self.silent)
        return self.spinning if rested else []


def find_standstill(gpus: Sequence[GpuState]) -> Standstill | None:
    """Whether, in the last bucket, some GPUs only spun and none worked."""
    spinning = [gpu for gpu in gpus if gpu.mode == "spinning"]
    if not spinning:
        return None
    silent = [gpu for gpu in gpus if gpu.mode != "spinning"]
    resting = [gpu for gpu in silent if not _has_dropped_out(gpu)]
    # Short bursts of work can fall between readings of utilization, but they show in power.
    most = c.SPIN_PREMIUM * max(gpu.watts for gpu in spinning)
    if any(not g.is_unused or (g.make == spinning[0].make and g.watts > most) for g in resting):
        return None
    since = [*(gpu.mode_since for gpu in spinning), *(gpu.unused_since for gpu in resting)]
    return Standstill(max(since), spinning, silent)


def _has_dropped_out(gpu: GpuState) -> bool:
    """It has a fault, or its readings have stopped, as a log's rows do when a GPU is lost."""
    return gpu.gpu.fault != "denied" and (bool(gpu.gpu.fault) or gpu.gpu.read_at is None)


class HangCheck:
    def __init__(self, job_id: str | None, thresholds: Thresholds) -> None:
        self.finding: Finding | None = None
        self._job_id, self._thresholds = job_id, thresholds
        self._seen_at = 0.0

    def update(self, now: float, gpus: Sequence[GpuState]) -> list[Finding]:
        """Returns the findings that have ended."""
        standstill = find_standstill(gpus)
        if standstill is None:
            resumed = any(gpu.mode == "active" for gpu in gpus)
            over = resumed or now - self._seen_at >= self._thresholds.clear_after
            return self.end() if over else []
        self._seen_at = now
        if self.finding:
            # The odd one out stays who it was, though ranks now time out and exit one by one.
            found = _evidence(standstill, now - self.finding.start)
            self.finding = self.finding._replace(evidence=found)
        elif not self.doubt(standstill):
            self.finding = Finding(
                "hang",
                "critical",
                cards(standstill.spinning + standstill.silent),
                cards(standstill.suspects),
                standstill.start,
                now,
                _evidence(standstill, now - standstill.start),
                job_id=self._job_id,
                waiting_ratio=1.0,
            )
        return []

    def end(self) -> list[Finding]:
        finding, self.finding = self.finding, None
        return [finding._replace(end=self._seen_at)] if finding else []

    def doubt(self, standstill: Standstill) -> Reason | None:
        """Why a standstill is not known to be a hang."""
        doubts = (self._doubt(gpu, standstill.start) for gpu in standstill.spinning)
        return next(filter(None, doubts), None)

    def _doubt(self, gpu: GpuState, start: float) -> Reason | None:
        hang_after = self._thresholds.hang_after
        if gpu.history.edges[-1] - start < hang_after:
            return "spinning"
        window = gpu.history.last(hang_after, c.HANG_SAMPLES, not_before=start)
        if window is None or window.samples < c.HANG_SAMPLES:
            return "sparse_spin"
        if window.seconds > c.BUCKET_SECONDS * window.samples and _may_be_checkpoints(gpu):
            return "sparse_spin"
        # Unless its memory activity is known to work, flat power must stand in for it.
        silent = bool(gpu.activities and gpu.baseline.has_moved_memory)
        return None if window.has_flat_power or silent else "unsteady_spin"


def _may_be_checkpoints(gpu: GpuState) -> bool:
    """Sparse readings can land in one checkpoint after another, so outlast any such run."""
    if gpu.mode_samples < min(c.HANG_SAMPLES + 2 * gpu.longest_pause_samples, c.MOST_HANG_SAMPLES):
        return True
    minutes_apart = gpu.mode_seconds > c.LAPSE_SECONDS * gpu.mode_samples
    return minutes_apart and len(gpu.history.edges) <= c.MIN_SPARSE_SAMPLES


def _evidence(standstill: Standstill, seconds: float) -> evidence.Standstill:
    _, spinning, silent = standstill
    lead = spinning[0]
    interval = lead.mode_seconds / lead.mode_samples
    blind = interval >= c.BUCKET_SECONDS and MEAN_POWER not in lead.gpu.values
    return evidence.Standstill(
        seconds,
        cards(spinning),
        cards(gpu for gpu in silent if not (gpu.gpu.fault or _has_dropped_out(gpu))),
        cards(gpu for gpu in silent if gpu.gpu.fault or _has_dropped_out(gpu)),
        evidence.Load(
            max(lead.utilizations, default=1),
            sum(gpu.watts for gpu in spinning) / len(spinning),
            0 if lead.recent and lead.recent.memory is not None else None,
        ),
        max(gpu.baseline.work_watts for gpu in spinning),
        interval if blind else None,
    )
