"""The GPUs of one job, which alone are compared: from their buckets to their time split."""

from collections.abc import Hashable, Mapping
from math import inf

from gpumond.detect import constants as c
from gpumond.detect import modes, split
from gpumond.detect.baseline import Usual
from gpumond.detect.gpu_state import GpuState
from gpumond.detect.hang import HangCheck
from gpumond.detect.imbalance import ImbalanceCheck
from gpumond.detect.peers import Holdup, Peers, Rank, taking_part
from gpumond.detect.thresholds import Thresholds


class Group:
    def __init__(self, job_id: str | None, shared: bool, thresholds: Thresholds) -> None:
        self.job_id = job_id
        self.shared = shared  # among jobs, so that the readings are no one job's
        self.gpus: list[GpuState] = []
        self.hang = HangCheck(job_id, thresholds)
        self.imbalance = ImbalanceCheck(job_id, thresholds)
        # What the last bucket showed.
        self.members: list[GpuState] = []  # those that take part in the job's work
        self.ranks: list[Rank] = []  # the same, over the recent window
        self.peers = Peers(thresholds.peer_spread)
        self.holdup: Holdup | None = None
        self.fallen: Mapping[GpuState, float] = {}  # the share by which they do less than usual
        self._least_busy: Rank | None = None
        self._least = thresholds.waiting_share / 2  # less waiting cannot be told from none

    def observe(self) -> list[tuple[GpuState, float]]:
        """Takes in the closed buckets. Returns the share of each one's busy time that waited."""
        fresh = self._record()
        self.members = taking_part(self.gpus)
        self.ranks = ranks = [Rank(gpu, gpu.recent) for gpu in self.members if gpu.recent]
        self._least_busy = min(ranks, key=lambda rank: rank.window.busy, default=None)
        self.peers = Peers(self.peers.spread, not any(map(_has_finished, self.gpus)))
        uneven = self._is_uneven() and self.peers.find_holdup(ranks, self._least, sigmas=0)
        self.holdup = self.peers.find_holdup(ranks, self._least, c.HINT_SIGMAS) if uneven else None
        falls = ((rank.gpu, split.fallen_share(rank)) for rank in ranks)
        self.fallen = {gpu: share for gpu, share in falls if share >= self._least}
        waiting = split.recent_waiting(ranks, self.holdup, self.fallen, self._least)
        self._learn(fresh, calm=not (uneven or waiting or len(self.fallen) > 1))
        return [(gpu, split.bucket_waiting_share(gpu, waiting.get(gpu, 0))) for gpu in fresh]

    def stalls_beside(self, gpu: GpuState, gap: float) -> bool:
        """Whether a peer does this GPU's work in less time, which a power cap may explain."""
        if not gpu.recent or not self._least_busy or gpu.limit:
            return False
        rank, peer = Rank(gpu, gpu.recent), self._least_busy
        return (
            c.IDLE < peer.window.busy <= rank.window.busy - gap
            and self.peers.does_same_work(rank, peer)
            and self.peers.beyond_chance(rank, peer, c.HINT_SIGMAS)
        )

    def _record(self) -> list[GpuState]:
        fresh = [gpu for gpu in self.gpus if _has_news(gpu)]
        resting = list(filter(modes.is_at_rest, fresh))
        for peer in filter(modes.shows_floor, resting):
            for gpu in self.gpus:
                if gpu.make == peer.make and peer.watts < gpu.baseline.rest:
                    gpu.baseline.rest = peer.watts
        for gpu, mode in [(gpu, modes.classify(gpu, resting)) for gpu in fresh]:
            gpu.record(mode)
        if all(map(_is_between_programs, self.gpus)):
            for gpu in self.gpus:
                gpu.forget_program()
        peaks: dict[Hashable, float] = {}
        for gpu in fresh:
            if gpu.mode in ("active", "unclear") and gpu.recent:
                gpu.baseline.note_work(gpu.recent, max(gpu.columns.watts, default=0))
            peaks[gpu.make] = max(peaks.get(gpu.make, 0), gpu.baseline.peak)
        for gpu in fresh:
            gpu.baseline.job_peak = max(gpu.baseline.job_peak, peaks[gpu.make])
        return fresh

    def _is_uneven(self) -> bool:
        """A quick test that spares most buckets the comparison of peers."""
        if len(self.ranks) < 2:
            return False
        _, _, _, busy, _, watts, _, _, _, _, clocks, _ = zip(
            *(r.window for r in self.ranks), strict=True
        )
        return (
            max(busy) - min(busy) >= self._least
            or min(watts) < (1 - self.peers.spread) * max(watts)
            or bool(self.fallen)
            or (all(clocks) and min(clocks) < c.SLOW_CLOCK * max(clocks))
        )

    def _learn(self, fresh: list[GpuState], calm: bool) -> None:
        for gpu in fresh:
            baseline, window, used = gpu.baseline, gpu.recent, gpu.memory_used or 0
            if abs(used - baseline.usual.memory_used) > c.SAME_FOOTPRINT * used:
                baseline.usual = Usual(used)
            working = window and window.busy >= c.BUSY and window.samples >= c.RECENT_SAMPLES
            if window and working and calm and gpu.mode == "active" and not self.imbalance.finding:
                baseline.usual.learn(window, gpu.bucket.split.observed)
            else:
                baseline.usual.interrupt()


def _has_news(gpu: GpuState) -> bool:
    """A glitch of the gauge interrupts nothing."""
    if not gpu.bucket.readings or gpu.gpu.read_at is None:
        return False
    return bool(gpu.columns.busy) or "utilization_ratio" not in gpu.bucket.rejected


def _has_finished(gpu: GpuState) -> bool:
    rested = gpu.history.edges[-1] - gpu.unused_since
    return rested >= c.SETTLED_SECONDS and gpu.baseline.peak > 0


def _is_between_programs(gpu: GpuState) -> bool:
    """One job, and above all one log, may run several programs. Each is its own yardstick."""
    return gpu.unused_since < inf and (gpu.is_empty or gpu.mode_seconds >= c.LONG_SECONDS / 2)
