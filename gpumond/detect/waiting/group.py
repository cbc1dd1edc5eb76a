"""The GPUs of one job, which alone are compared: from their buckets to their time split."""

from collections.abc import Mapping

from gpumond.detect import constants as c
from gpumond.detect.gpu_state import GpuState, cards
from gpumond.detect.thresholds import Thresholds
from gpumond.detect.waiting import modes, split
from gpumond.detect.waiting.hang import HangCheck
from gpumond.detect.waiting.imbalance import ImbalanceCheck
from gpumond.detect.waiting.peers import Holdup, Peers, Rank, Shares, taking_part
from gpumond.detect.waiting.shared import WaitingCheck
from gpumond.model.finding import Reason, Suspicion


class Group:
    def __init__(self, job_id: str | None, shared: bool, thresholds: Thresholds) -> None:
        self.job_id = job_id
        self.shared = shared  # among jobs, so that the readings are no one job's
        self.gpus: list[GpuState] = []
        self.hang = HangCheck(job_id, thresholds)
        self.imbalance = ImbalanceCheck(job_id, thresholds)
        self.waiting = WaitingCheck(job_id, thresholds)
        # What the last bucket showed.
        self.members: list[GpuState] = []  # those that take part in the job's work
        self.least_busy: Rank | None = None  # None unless they differ
        self.peers = Peers(thresholds.peer_spread)
        self.slowed = False  # whether one has a far lower clock than another
        self.holdup: Holdup | None = None
        self.fallen: Mapping[GpuState, float] = {}  # the share by which they do less than usual
        self._least = thresholds.waiting_share / 2  # less waiting cannot be told from none

    @property
    def begins_to_wait(self) -> bool:
        """Whether short waits were measured in the last bucket, and few in the minute before."""
        return len(self.members) > 1 and any(
            gpu.measured.in_steps
            and (gpu.measured.share or 0) >= self._least
            and gpu.recent
            and (gpu.recent.waiting or 0) < self._least
            for gpu in self.members
        )

    @property
    def unproven(self) -> Suspicion | None:
        if not self.holdup or self.shared or self.imbalance.finding or self.hang.finding:
            return None
        suspects, waiters = self.holdup
        own, theirs = suspects[0].recent, self.holdup.typical.recent
        stalls = own and theirs and theirs.busy - own.busy >= c.STALL_GAP
        return Suspicion(cards(suspects), cards(waiters), "host_stall" if stalls else None)

    def observe(self) -> list[tuple[GpuState, tuple[float, Reason | None]]]:
        """Takes in the closed buckets. Returns what `split.bucket_split` says of each."""
        fresh, least = self._record(), self._least
        self.members = taking_part(self.gpus)
        ranks = [Rank(gpu, gpu.recent) for gpu in self.members if gpu.recent]
        self.fallen = {r.gpu: share for r in ranks if (share := split.fallen_share(r)) >= least}
        clocks = sorted(filter(None, [rank.window.clock for rank in ranks]))
        self.slowed = len(clocks) > 1 and clocks[0] < c.SLOW_CLOCK * clocks[-1]
        self.holdup = uneven = self.least_busy = None
        if len(ranks) > 1 and (self.slowed or self._differ(ranks)):
            self.least_busy = min(ranks, key=lambda rank: rank.window.busy)
            self.peers = Peers(self.peers.spread, not any(map(_has_finished, self.gpus)))
            known: Shares = {}
            if uneven := self.peers.find_holdup(ranks, least, 0, known):
                self.holdup = self.peers.find_holdup(ranks, least, c.HINT_SIGMAS, known)
        waiting = split.recent_waiting(ranks, self.holdup, self.fallen, least)
        named = {*waiting, *(self.holdup.suspects if self.holdup else ())}
        self.holdup = self._sudden_holdup(ranks) or self.holdup
        measured = any((rank.window.waiting or 0) >= least for rank in ranks)
        calm = not (uneven or waiting or measured or len(self.fallen) > 1 or self.imbalance.finding)
        for gpu in fresh:
            window = gpu.recent if calm and gpu.mode == "active" else None
            gpu.baseline.learn(window, gpu.memory_used or 0, sum(gpu.bucket.spans))
        return [(gpu, split.bucket_split(gpu, waiting.get(gpu, 0), gpu in named)) for gpu in fresh]

    def _sudden_holdup(self, ranks: list[Rank]) -> Holdup | None:
        """Measured waits need no minute of readings to stand out from chance."""
        if self.imbalance.finding or len(ranks) < 2 or not any(r.window.in_steps for r in ranks):
            return None
        windows = ((gpu, gpu.history.last(c.STEP_WAIT_SECONDS, c.STEP_SAMPLES)) for gpu, _ in ranks)
        brief = [Rank(gpu, window) for gpu, window in windows if window]
        if any(rank.window.waiting is None for rank in brief):
            return None
        return self.peers.find_holdup(brief, self._least, c.HINT_SIGMAS)

    def _record(self) -> list[GpuState]:
        fresh = list(filter(_has_readings, self.gpus))
        resting = list(filter(modes.is_at_rest, fresh))
        for peer in filter(modes.shows_floor, resting):
            for gpu in self.gpus:
                if peer.watts < gpu.baseline.rest and gpu.make == peer.make:
                    gpu.baseline.rest = peer.watts
        found = {gpu: modes.classify(gpu, resting) for gpu in fresh}
        for gpu, mode in found.items():
            # What may be light work is a pause if a peer does something else meanwhile.
            apart = bool(resting) or (mode == "moving" and "active" in found.values())
            gpu.record(mode, mode == "spinning" or (apart and mode in ("moving", "unclear")))
        for gpu in self.gpus if all(map(_is_between_programs, self.gpus)) else ():
            gpu.forget_program()
        for gpu in fresh:
            if gpu.mode in ("active", "unclear") and gpu.recent:
                gpu.baseline.note_work(gpu.recent, gpu.powers, gpu.floor)
            if (peak := gpu.baseline.peak) > gpu.baseline.job_peak:
                for peer in (peer for peer in self.gpus if peer.make == gpu.make):
                    peer.baseline.job_peak = max(peer.baseline.job_peak, peak)
        return fresh

    def _differ(self, ranks: list[Rank]) -> bool:
        """A quick test that spares most buckets the comparison of peers."""
        busy, watts = [r.window.busy for r in ranks], [r.window.watts for r in ranks]
        spread = self.peers.spread * (c.CONFIRMED_SPREAD if self.fallen else 1)
        return (
            max(busy) - min(busy) >= self._least
            or min(watts) < (1 - spread) * max(watts)
            or any((rank.window.waiting or 0) >= self._least for rank in ranks)
        )


def _has_readings(gpu: GpuState) -> bool:
    """A glitch of the gauge interrupts nothing."""
    if not gpu.bucket.readings or gpu.gpu.read_at is None:
        return False
    return bool(gpu.utilizations) or "utilization_ratio" not in gpu.bucket.rejected


def _has_finished(gpu: GpuState) -> bool:
    rested = gpu.history.edges[-1] - gpu.unused_since
    return rested >= c.SETTLED_SECONDS and gpu.baseline.peak > 0


def _is_between_programs(gpu: GpuState) -> bool:
    """One job, and above all one log, may run several programs. Each is its own yardstick."""
    empty = gpu.memory_used is not None and gpu.memory_used < c.LOADED_BYTES
    return gpu.is_unused and (empty or gpu.mode_seconds >= c.LONG_SECONDS / 2)
