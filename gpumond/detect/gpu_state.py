"""All that the detector remembers of one GPU."""

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from math import inf
from operator import itemgetter, sub
from typing import Literal

from gpumond.detect import constants as c
from gpumond.detect.buckets import OpenBucket
from gpumond.detect.history import History, Window
from gpumond.detect.waiting.baseline import Baseline, family_limit
from gpumond.detect.waiting.meter import Measurement, Meter, has_signals
from gpumond.model.finding import UNSPLIT, Reason
from gpumond.model.gpu import Card, Gpu
from gpumond.model.readings import CLOCK, LIMIT, MEMORY_USED
from gpumond.model.split import Bucket, TimeSplit

# What a GPU did in one bucket. `stuck` is a gauge that reads busy on an empty card. `unclear`
# is spinning or very light work, and `moving` is what only traffic tells from spinning.
Mode = Literal["idle", "stuck", "spinning", "moving", "unclear", "active", "unknown"]
_REASON = itemgetter(2)  # of an entry of `_doubts`
_UNMEASURED = Measurement()


class GpuState:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu  # as in the latest frame
        self.card = gpu.card
        self.most_values = 0  # in any one reading
        self.back_at = -inf  # when its readings last resumed, as they do after a reset
        self.job_ids: tuple[str, ...] = ()
        self.open = OpenBucket()
        self.bucket = Bucket(gpu.card, TimeSplit())
        self.history = History()
        self.total = TimeSplit()
        self.utilizations: list[float] = []  # in the last bucket
        self.powers: list[float] = []
        self.activities: list[float] = []
        self.limit: float | None = None
        self.make: Hashable = None  # equal for cards whose watts can be compared
        self.memory_used: float | None = None
        self.start_job()

    def start_job(self) -> None:
        self._totals = deque([(self.total.total, self.total)])  # since about a minute ago
        self.recent_split = TimeSplit()
        self.forget_program()
        self._reset_history()

    def forget_program(self) -> None:
        self.baseline = Baseline()
        self._has_history = False  # so that the history restarts
        self.has_worked = False
        self.pauses: deque[tuple[float, float]] = deque(maxlen=c.LONG_SAMPLES)  # start and end
        # The same, with what only a peer on another node could show to be a pause.
        self.lulls: deque[tuple[float, float]] = deque(maxlen=c.LONG_SAMPLES)
        self.longest_pause_samples = 0

    def _reset_history(self) -> None:
        self.mode: Mode = "unknown"
        self.mode_since = self.unused_since = inf
        self.mode_samples = 0
        self.recent: Window | None = None
        self.busy = self.watts = 0.0  # means of the last bucket
        self.meter, self.measured = Meter(), _UNMEASURED
        # Why a good part of its recent busy time may hold waiting that was not counted.
        self.doubt: Reason | None = None
        self._doubts: deque[tuple[float, float, Reason | None]] = deque()  # time and busy seconds
        self._has_history = False

    @property
    def rating(self) -> float:
        """The power limit, or a guess at it."""
        return self.limit or max(
            family_limit(self.card.model), self.baseline.ceiling / c.PEAK_SHARE
        )

    @property
    def floor(self) -> float:
        """What it draws when it does no work."""
        rest = self.baseline.rest
        return rest if rest < inf else c.usual_floor(self.rating)

    @property
    def is_unused(self) -> bool:
        return self.unused_since < inf

    @property
    def is_unclear(self) -> bool:
        return self.mode == "unclear" and (self.recent is None or self.recent.has_flat_power)

    @property
    def has_slowed(self) -> bool:
        """Whether its clock and its power have both fallen far. Waiting keeps the clock up."""
        clock, usual = self.gpu.values.get(CLOCK, inf), self.baseline
        fallen = clock < c.SLOW_CLOCK * usual.top_clock and self.watts <= c.FAR_BELOW * usual.peak
        return fallen and self.busy >= c.BUSY

    def _main_doubt(self) -> Reason | None:
        seconds: dict[Reason | None, float] = {}
        for _, busy, reason in self._doubts:
            seconds[reason] = seconds.get(reason, 0) + busy
        whole = sum(seconds.values())
        if whole - seconds.pop(None, 0) <= c.DOUBTED * whole:
            return None
        return max(seconds, key=seconds.__getitem__)

    @property
    def mode_seconds(self) -> float:
        return self.history.edges[-1] - self.mode_since

    def close_bucket(self, now: float, present: Sequence[Gpu]) -> None:
        readable, bucket = self.gpu.read_at is not None, self.open
        # A source drops stale readings, so one that it still gives means a slower pace.
        late = readable and not bucket.pending and now - bucket.read_at > c.BUCKET_SECONDS
        if late and self.gpu in present:
            bucket.note_interval(now - bucket.read_at)
        self.bucket, columns = bucket.close(self.card, self.job_ids, now, readable)
        busy, watts, _ = self.utilizations, self.powers, self.activities = columns
        if not readable or now - bucket.read_at > bucket.longest_interval + c.LAPSE_SECONDS:
            self._reset_history()
        elif self.bucket.readings:
            if busy and self.bucket.split.unknown >= c.LAPSE_SECONDS:
                self._reset_history()
            latest = self.bucket.readings[-1]
            self.limit = latest.get(LIMIT) or self.limit
            self.memory_used = latest.get(MEMORY_USED)
            self.make = self.card.model or (self.limit, latest.get("memory_clock_hertz"))
            self.busy = sum(busy) / len(busy) if busy else 0
            self.watts = sum(watts) / len(watts) if watts else 0

    def record(self, mode: Mode, paused: bool) -> None:
        """Adds the bucket that was just closed to the history."""
        bucket, end = self.bucket, self.bucket.times[-1]
        if not self._has_history:
            self._has_history = True
            self.history.restart(end - max(sum(bucket.spans), 0.001))
        start = self.history.edges[-1]
        spun = paused and mode != "unclear"
        columns = self.utilizations, self.powers, self.activities
        self.measured = self._measure(mode, start)
        self.history.append(end, columns, bucket.readings[-1].get(CLOCK), spun, self.measured)
        self.recent = self.history.last(c.RECENT_SECONDS, c.RECENT_SAMPLES)
        if paused:
            _extend(self.pauses, start, end)
        if mode in ("spinning", "moving", "unclear"):
            _extend(self.lulls, start, end)
        if mode != self.mode:
            if self.mode == "spinning":
                self.longest_pause_samples = max(self.longest_pause_samples, self.mode_samples)
            self.mode, self.mode_since, self.mode_samples = mode, start, 0
            self.unused_since = min(self.unused_since, start) if mode in ("idle", "stuck") else inf
        self.mode_samples += len(bucket.readings)
        self.has_worked |= mode == "active"

    def _measure(self, mode: Mode, start: float) -> Measurement:
        if not has_signals(self.bucket.readings[-1]):
            return _UNMEASURED
        paused = bool(self.lulls) and start - self.lulls[-1][1] < c.SETTLED_SECONDS
        measured = self.meter.measure(self.bucket, self.floor, self.rating, paused)
        return Measurement(1, complete=measured.complete) if mode == "spinning" else measured

    def settle(self, waiting_share: float | None, doubt: Reason | None) -> None:
        """Completes the bucket with the share of its busy time that waited, if that is known."""
        bucket, doubts = self.bucket, self._doubts
        split = bucket.split
        if bucket.times:
            doubts.append((end := bucket.times[-1], split.busy, doubt))
            while end - doubts[0][0] >= c.RECENT_SECONDS:
                doubts.popleft()
            self.doubt = self._main_doubt() if any(map(_REASON, doubts)) else None
        if waiting_share is None:
            split = TimeSplit(idle=split.idle, unknown=split.unknown + split.busy)
        elif waiting_share:
            split = split.with_waiting(waiting_share)
        unsplit, measured = doubt in UNSPLIT, self.measured.complete
        if unsplit or measured or split is not bucket.split:
            self.bucket = bucket.settled(split, unsplit, measured)
        total = self.total = self.total.plus(split)
        totals, seconds = self._totals, sum(total)
        if seconds > totals[-1][0]:
            totals.append((seconds, total))
            while seconds - totals[1][0] >= c.RECENT_SECONDS:
                totals.popleft()
            self.recent_split = TimeSplit._make(map(sub, total, totals[0][1]))

    def longest_pause(
        self, start: float, end: float = inf, lulls: bool = False
    ) -> tuple[float, float]:
        """Its part within that time, with the buckets in which it began and ended; or zeros."""
        pauses = self.lulls if lulls else self.pauses
        parts = [(max(began, start), min(ended, end)) for began, ended in pauses if ended > start]
        # Anything shorter is the wait within a step.
        parts = [(began, ended) for began, ended in parts if ended - began >= c.REST_SECONDS]
        first, last = max(parts, key=lambda part: part[1] - part[0], default=(0, 0))
        return (first - c.BUCKET_SECONDS, last + c.BUCKET_SECONDS) if last > first else (0, 0)


def _extend(spans: deque[tuple[float, float]], start: float, end: float) -> None:
    going_on = spans and spans[-1][1] == start
    spans.append((spans.pop()[0] if going_on else start, end))


def cards(gpus: Iterable[GpuState]) -> tuple[Card, ...]:
    return tuple(sorted({gpu.card for gpu in gpus}, key=lambda card: card.index))
