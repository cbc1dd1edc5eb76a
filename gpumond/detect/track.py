"""One GPU through time: what it is doing in each bucket, and what it has shown that it can do."""

from collections.abc import Hashable, Sequence
from math import inf
from typing import Literal, NamedTuple

from gpumond.detect import power
from gpumond.detect.history import History, Window
from gpumond.model.gpu import Gpu, Values
from gpumond.model.readings import MEAN_POWER, MIB, NVLINK_RATES, READINGS

IDLE = 0.02  # utilization up to this is a display or a monitor
BUSY = 0.85  # a GPU that waits in a collective reads at least this
UNBROKEN = 0.985  # a kernel that never ends reads 99 or 100%; less means that kernels do end
ENOUGH = 8  # readings, below which nothing is concluded
NO_CONTEXT = 64 * MIB  # less than any CUDA context takes
LOADED = 1024 * MIB  # more than the driver's reserve, which old drivers count as used
_SPIN_PREMIUM = 1.25  # a spinning card's power over that of a loaded one at rest
_FAR_BELOW = 0.7  # of earlier power; a hung T4 draws 0.6 of what it works at
_UNSEEN = 1.1  # mean power over its readings; on a spinning H200 the two agree to 0.1%
_MOST_WATTS = READINGS["power_watts"].high

# Above these, something is being done. A collective that polls host memory causes some PCIe reads.
_SIGNS_OF_WORK = {
    **dict.fromkeys(NVLINK_RATES, 10 * MIB),
    "pcie_transmit_bytes_per_second": 200 * MIB,
    "pcie_receive_bytes_per_second": 200 * MIB,
    "tensor_activity_ratio": 0.01,
    "dram_activity_ratio": 0.015,
}

# `stuck` is a gauge that reads busy on an empty card.
Mode = Literal["idle", "stuck", "spinning", "active", "unknown"]


class Spell(NamedTuple):
    start: float
    end: float
    samples: int


class Track:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.card = gpu.card
        self.read_at: float | None = None
        self.most_values = 0
        self.is_ordinary = False  # read, and without a fault, in the last frame
        self.pending: list[Values] = []  # the open bucket
        self.history = History()
        self.limit: float | None = None
        self.make: Hashable = None  # equal for cards whose watts can be compared
        self._spacing: float | None = None  # of the buckets, lately
        self._watts_before = 0.0
        self.restart()

    def restart(self) -> None:
        """Begins again from the newest reading, for a new job or after a gap."""
        del self.pending[:-1]
        self.began = inf
        self.mode: Mode = "unknown"
        self.mode_since = self.unused_since = inf
        self.mode_samples = 0
        self.resumed = 0.0  # when it last came out of a long spell of rest or spinning
        self.worked_unseen = 0.0  # when its energy last showed work between readings of spinning
        self.recent: Window | None = None
        self.watts: float | None = None  # in the last bucket
        self.forget_work()

    def lose_sight(self) -> None:
        """For while it cannot be read. A short lapse costs it nothing that it has learnt."""
        self.pending.clear()
        self.recent = self.watts = None
        self.mode, self.mode_samples = "unknown", 0
        self.mode_since = self.unused_since = inf

    def forget_work(self) -> None:
        self.has_worked = False
        self.burst = 0.0  # the most power in any bucket
        self.peak = 0.0  # the most power that it has sustained
        self.job_peak = 0.0  # the same, of any card like it in the job
        self.best: Window | None = None  # its best work while it held `best_memory_used`
        self.best_memory_used = 0.0
        self.last_pause: Spell | None = None
        self.longest_pause_samples = 0

    @property
    def rating(self) -> float:
        """The power limit, or a guess: few jobs sustain more than three quarters of it."""
        return self.limit or max(power.least_limit(self.card.model), self.job_peak / 0.75)

    @property
    def floor(self) -> float:
        return power.usual_floor(self.rating)

    @property
    def memory_used(self) -> float | None:
        return self.gpu.values.get("memory_used_bytes")

    @property
    def mode_seconds(self) -> float:
        return self.history.edges[-1] - self.mode_since

    @property
    def rest_began(self) -> float:
        """`unused_since`, once it is sure: a few sparse readings of a stall may all be zero."""
        may_stall = self.mode_samples < 2 * ENOUGH and (
            self.has_worked or (self.memory_used or 0) >= LOADED
        )
        return inf if may_stall else self.unused_since

    @property
    def is_empty(self) -> bool:
        return self.gpu.values.get("memory_used_bytes", inf) < LOADED

    @property
    def _longest_gap(self) -> float:
        return 60 + 4 * (150 if self._spacing is None else self._spacing)

    def is_stale(self, now: float) -> bool:
        return self.read_at is None or now - self.read_at > self._longest_gap

    def is_far_below_peak(self, watts: float) -> bool:
        return watts <= _FAR_BELOW * self.peak

    def close(self, resting: Sequence["Track"]) -> None:
        """Folds the open bucket in. `resting` are the job's GPUs that are loaded and idle."""
        if not self.pending or (end := self.read_at) is None:
            return
        start = self._open(end)
        rows, self.pending = self.pending, []
        latest = rows[-1]
        limit = latest.get("power_limit_watts", 0)
        self.limit = limit if 1 <= limit <= _MOST_WATTS else self.limit
        self.make = self.card.model or (self.limit, latest.get("memory_clock_hertz"))
        busy, watts, memory = _columns(rows, 2.0 * self.limit if self.limit else _MOST_WATTS)
        if not busy and end - start < 60 and "utilization_ratio" in self.gpu.rejected:
            return  # a glitch interrupts nothing
        self._watts_before = self.watts or 0
        self.watts = sum(watts) / len(watts) if watts else None
        mode = self._classify(busy, watts, memory, resting)
        clock = latest.get("sm_clock_hertz", 0)
        self.history.append(
            end, busy, watts, memory, clock if 0 < clock < 1e10 else None, mode == "spinning"
        )
        if mode != self.mode:
            self._change_mode(mode, start, end)
        self.mode_samples += len(rows)
        if mode == "spinning" and len(rows) == 1:
            seen = max(self.watts or 0, self._watts_before)
            if latest.get(MEAN_POWER, 0) > _UNSEEN * seen:
                self.worked_unseen = end
        if mode == "active":
            self.has_worked = True
            if self.watts and self.watts > self.burst:
                self.burst = self.watts

    def look_back(self, seconds: float, not_before: float) -> None:
        """Sets `recent`, and learns from it what the job's full work looks like on this GPU."""
        if self.mode == "unknown":
            self.recent = None
            return
        self.recent = recent = self.history.last(seconds, 12, not_before)
        if recent is None or self.mode != "active":
            return
        length = recent.end - recent.start
        if recent.watts > self.peak and length >= 30 and recent.samples >= 3:
            self.peak = recent.watts
        used = self.memory_used or 0
        if abs(used - self.best_memory_used) > 0.1 * used:
            # Another program, or another stage of it: what went before says nothing about it.
            self.best, self.best_memory_used, self.resumed = None, used, recent.end
        elif length >= 6 and recent.busy >= BUSY and recent.watts > (self.best or _NOTHING).watts:
            self.best = recent

    def _open(self, end: float) -> float:
        """When the bucket began. Nothing is assumed about a gap in the readings."""
        start = self.history.edges[-1]
        if self.began < inf:
            unbroken = 0 < end - start <= self._longest_gap
            self._spacing = max(min(end - start, 900), 0.7 * (self._spacing or 0))
            if unbroken:
                return start
            self.restart()
        self.began = end - 0.001
        self.history.restart(self.began)
        return self.began

    def _change_mode(self, mode: Mode, start: float, end: float) -> None:
        if mode == "active" and self.mode == "spinning":
            self.longest_pause_samples = max(self.longest_pause_samples, self.mode_samples)
        if start - self.mode_since >= 15 and self.mode != "active":
            if self.mode_samples >= ENOUGH:
                self.resumed = end
            if self.mode == "spinning":
                self.last_pause = Spell(self.mode_since, start, self.mode_samples)
        elif mode == "active" and not self.has_worked:
            self.resumed = end
        self.mode, self.mode_since, self.mode_samples = mode, start, 0
        self.unused_since = min(self.unused_since, start) if mode in ("idle", "stuck") else inf

    def _classify(
        self, busy: list[float], watts: list[float], memory: list[float], resting: Sequence["Track"]
    ) -> Mode:
        values = self.gpu.values
        if not busy:
            return _mig_mode(self.gpu)
        level = sum(busy) / len(busy)
        if level <= IDLE:
            video = (values.get(f"{unit}_utilization_ratio", 0) for unit in ("encoder", "decoder"))
            return "active" if max(video) > IDLE else "idle"
        moved = sum(memory) / len(memory) if memory else None
        if level < BUSY or (moved or 0) > 0.015:
            return "active"
        if values.get("memory_used_bytes", inf) < NO_CONTEXT and not self.gpu.processes:
            cold = not self.limit or (self.watts or 0) <= power.highest_floor(self.limit)
            return "stuck" if cold else "active"
        if not watts or not self._only_spins(level, moved, watts, resting):
            return "active"
        moving = any(values.get(name, 0) > least for name, least in _SIGNS_OF_WORK.items())
        return "active" if moving else "spinning"

    def _only_spins(
        self, level: float, moved: float | None, watts: list[float], resting: Sequence["Track"]
    ) -> bool:
        high = max(watts)
        fell = self.is_far_below_peak(high)
        # One kernel that never ends reads exactly 100%; a stream of tiny ones falls short of it.
        least = 0.995 if not fell else UNBROKEN if moved is None else 0.95
        if level < least or (not fell and (moved or 0) > 0.005):
            return False
        low = high <= power.highest_floor(self.rating) and (
            fell or bool(self.limit or power.least_limit(self.card.model))
        )
        if moved is None:
            flat = high <= 1.15 * min(watts)
            return flat and ((fell and low) or self._draws_like(resting, high))
        # With no limit to go by, a cool card that draws little is not at its cap.
        cool = (
            not self.limit and high <= 180 and self.gpu.values.get("temperature_celsius", 99) < 55
        )
        if low or cool or self._draws_like(resting, high):
            return high <= 1.3 * min(watts)
        # A kernel that spins on every SM draws more, but as steadily.
        seen = watts if len(watts) >= 3 else [*watts, self._watts_before]
        return fell and max(seen) <= 1.05 * min(seen)

    def _draws_like(self, resting: Sequence["Track"], watts: float) -> bool:
        """A peer at rest shows the floor, unless it has finished and this GPU has not changed."""
        return any(
            peer.make == self.make
            and watts <= _SPIN_PREMIUM * (peer.watts or 0)
            and (not peer.has_worked or watts <= 0.8 * self.burst)
            for peer in resting
        )


_NOTHING = Window(0, 0, 0, 0, 0, 0, 0, None, 0, 0, None, 0)


def _columns(rows: list[Values], most_watts: float) -> tuple[list[float], list[float], list[float]]:
    """Utilization, power and memory activity, without what is absent or cannot be true."""
    busy, watts, memory = [], [], []
    for row in rows:
        if 0.0 <= (value := row.get("utilization_ratio", -1.0)) <= 1.0:
            busy.append(value)
        if 0.0 < (value := row.get("power_watts", -1.0)) <= most_watts:
            watts.append(value)
        if 0.0 <= (value := row.get("memory_activity_ratio", -1.0)) <= 1.0:
            memory.append(value)
    return busy, watts, memory


def instance_activity(values: Values) -> float | None:
    """How busy a MIG instance is. One that holds no context cannot be."""
    activity = values.get("graphics_activity_ratio", values.get("sm_activity_ratio"))
    if activity is None and values.get("memory_used_bytes", inf) < NO_CONTEXT:
        return 0
    return activity


def _mig_mode(gpu: Gpu) -> Mode:
    levels = [instance_activity(instance.values) for instance in gpu.instances]
    if any(level and level > IDLE for level in levels):
        return "active"
    return "idle" if levels and None not in levels else "unknown"
