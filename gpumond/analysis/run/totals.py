"""Runs the detector over a file's frames, in constant memory."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, get_args

from gpumond.analysis.run.findings import FindingLog, UncheckedLog, reported
from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from gpumond.history.options import Remarks
from gpumond.model.finding import State, Verdict
from gpumond.model.gpu import Card, Values
from gpumond.model.readings import LIMIT, MEMORY_USED, POWER
from gpumond.model.snapshot import Frame, Origin
from gpumond.model.split import Bucket, TimeSplit
from gpumond.wording.unchecked import sentence

MAX_FINDINGS = 10_000
_BATCH = 256  # readings; peaks over a batch are far quicker than over each bucket


class _Totals:
    """Of one GPU."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._states: dict[State, float] = dict.fromkeys(get_args(State), 0)
        self._rejected: Counter[str] = Counter()
        self._samples = 0
        self._joules = self._metered_seconds = self._unsplit = 0.0
        self._pending: list[Values] = []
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
        if bucket.readings and (limit := bucket.readings[-1].get(LIMIT)):  # it seldom changes
            self._peaks[LIMIT] = max(self._peaks.get(LIMIT, 0), limit)
        self._pending += bucket.readings
        if len(self._pending) >= _BATCH:
            self._note_peaks()

    def _note_peaks(self) -> None:
        readings, self._pending = self._pending, []
        for name in POWER, MEMORY_USED:
            if column := [values[name] for values in readings if name in values]:
                self._peaks[name] = max(self._peaks.get(name, 0), max(column))

    def as_json(self, split: TimeSplit) -> dict[str, Any]:
        self._note_peaks()
        metered, observed = self._metered_seconds, split.observed
        return {
            "index": self._card.index,
            "uuid": self._card.uuid,
            "model": self._card.model,
            "samples": self._samples,
            "mean_utilization_ratio": round(split.busy / observed, 4) if observed else None,
            "mean_power_watts": round(self._joules / metered, 4) if metered else None,
            "peak_power_watts": self._peaks.get(POWER),
            "power_limit_watts": self._peaks.get(LIMIT),
            "peak_memory_bytes": self._peaks.get(MEMORY_USED),
            **split.as_json(),
            "unsplit_seconds": round(min(self._unsplit, split.working), 3) if observed else None,
            "state_seconds": {state: round(seconds, 3) for state, seconds in self._states.items()},
            "rejected": dict(self._rejected),
        }


def analyze(
    origin: Origin, frames: Iterable[Frame], thresholds: Thresholds, remarks: Remarks
) -> dict[str, Any]:
    """The JSON of `gpumond analyze`."""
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
    if findings.left_out:
        remarks.note(f"of the findings that have ended, the {MAX_FINDINGS} longest are listed")
    gpus = [total.as_json(verdict.totals[key]) for key, total in totals.items()]
    profiled = origin.command is not None
    return {
        "schema_version": 1,
        "node": origin.node,
        "simulated": origin.simulated,
        "dated": origin.dated,
        "start": start and start + remarks.clock_offset(start),
        "end": time and time + remarks.clock_offset(time),
        "seconds": round(max([split.total for split in verdict.totals.values()], default=0), 3),
        "gpus": sorted(gpus, key=lambda gpu: gpu["index"]),
        "findings": [
            reported(finding, origin.node, profiled, remarks.clock_offset(finding.raised))
            for finding in sorted(findings.findings(), key=lambda finding: finding.raised)
        ],
        "unchecked": [*map(sentence, unchecked.result()), *remarks.unchecked()],
        "notes": remarks.notes(),
    }
