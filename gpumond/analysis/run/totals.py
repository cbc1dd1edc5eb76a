"""Runs the detector over a file's frames, in constant memory."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple, get_args

from gpumond.analysis.run.findings import FindingLog, UncheckedLog
from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from gpumond.model.columns import column_of
from gpumond.model.finding import Finding, State, Unchecked, Verdict
from gpumond.model.gpu import Card
from gpumond.model.readings import LIMIT, MEMORY_USED, POWER
from gpumond.model.snapshot import Frame
from gpumond.model.split import Bucket, TimeSplit

MAX_FINDINGS = 10_000


class GpuTotals(NamedTuple):
    card: Card
    split: TimeSplit
    unsplit: float  # the seconds of its working time that were only seen to be busy
    samples: int
    mean_watts: float | None
    peaks: Mapping[str, float]  # of power, its limit and memory, by the reading's name
    states: Mapping[State, float]  # seconds
    rejected: Mapping[str, int]  # how many values could not be true, by the reading's name


class Totals(NamedTuple):
    start: float | None
    end: float
    gpus: list[GpuTotals]
    findings: list[Finding]
    findings_left_out: int
    unchecked: list[Unchecked]


class _Totals:
    """Of one GPU."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._states: dict[State, float] = dict.fromkeys(get_args(State), 0)
        self._rejected: Counter[str] = Counter()
        self._samples = 0
        self._joules = self._metered_seconds = self._unsplit = 0.0
        self._peaks: dict[str, float] = {}

    def add(self, bucket: Bucket, state: State) -> None:
        self._card, split = bucket.card, bucket.split
        self._states[state] += split.observed
        self._states["unknown"] += split.unknown
        self._samples += len(bucket.readings)
        if bucket.unsplit:
            self._unsplit += split.working
        if bucket.rejected:
            self._rejected.update(bucket.rejected)
        if bucket.energy_joules is not None:
            self._joules += bucket.energy_joules
            self._metered_seconds += bucket.metered_seconds
        for name in POWER, LIMIT, MEMORY_USED:
            if column := column_of(name, bucket.readings):
                self._peaks[name] = max(self._peaks.get(name, 0), max(column))

    def result(self, split: TimeSplit) -> GpuTotals:
        watts = self._joules / self._metered_seconds if self._metered_seconds else None
        counts = self._peaks, self._states, self._rejected
        return GpuTotals(self._card, split, self._unsplit, self._samples, watts, *counts)


def analyze(frames: Iterable[Frame], thresholds: Thresholds) -> Totals:
    totals: dict[str, _Totals] = {}
    findings, unchecked = FindingLog(MAX_FINDINGS), UncheckedLog()
    start, time, verdict = None, 0.0, Verdict()
    for time, verdict in Detector(thresholds).replay(frames):
        start = time if start is None else start
        findings.add(time, verdict)
        unchecked.add(verdict)
        for bucket in verdict.buckets:
            key = bucket.card.key
            total = totals.get(key) or totals.setdefault(key, _Totals(bucket.card))
            total.add(bucket, verdict.states[key])
    gpus = [total.result(verdict.totals[key]) for key, total in totals.items()]
    return Totals(start, time, gpus, findings.findings(), findings.left_out, [*unchecked.result()])
