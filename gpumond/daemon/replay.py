"""Runs the detector over a file's frames, in constant memory."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, get_args

from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from gpumond.model.finding import Finding, State, Verdict
from gpumond.model.gpu import Card, Values
from gpumond.model.snapshot import Frame, Origin
from gpumond.sources.logs.options import Remarks

MAX_FINDINGS = 10_000
_BATCH = 128  # frames; sums over a batch are far quicker than one reading at a time
_HOLE = 600  # seconds; a longer step is not counted, unless the log is that sparse
_AVERAGED = {"utilization_ratio", "power_watts"}
_PEAKED = {"power_watts", "power_limit_watts", "memory_used_bytes"}


class _Totals:
    """Of one GPU."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self.states: dict[State, float] = dict.fromkeys(get_args(State), 0)
        self.read_at: float | None = None
        self.pending: list[Values] = []
        self.rejected: Counter[str] = Counter()
        self._samples = 0
        self._counts: Counter[str] = Counter()
        self._sums = dict.fromkeys(_AVERAGED, 0.0)
        self._peaks: dict[str, float] = {}

    def fold(self) -> None:
        readings, self.pending = self.pending, []
        self._samples += len(readings)
        for name in _AVERAGED | _PEAKED:
            numbers = _column(readings, name)
            if numbers and name in _AVERAGED:
                self._counts[name] += len(numbers)
                self._sums[name] += sum(numbers)
            if numbers and name in _PEAKED:
                self._peaks[name] = max(self._peaks.get(name, 0), max(numbers))

    def as_json(self) -> dict[str, Any]:
        means = {name: round(self._sums[name] / count, 4) for name, count in self._counts.items()}
        return {
            "index": self.card.index,
            "uuid": self.card.uuid,
            "model": self.card.model,
            "samples": self._samples,
            "mean_utilization_ratio": means.get("utilization_ratio"),
            "mean_power_watts": means.get("power_watts"),
            "peak_power_watts": self._peaks.get("power_watts"),
            "power_limit_watts": self._peaks.get("power_limit_watts"),
            "peak_memory_bytes": self._peaks.get("memory_used_bytes"),
            "state_seconds": {state: round(seconds, 3) for state, seconds in self.states.items()},
            "rejected": dict(self.rejected),
        }


def analyze(
    origin: Origin, frames: Iterable[Frame], thresholds: Thresholds, remarks: Remarks
) -> dict[str, Any]:
    """The JSON of `gpumond analyze`."""
    step, verdict = Detector(thresholds).step, Verdict()
    totals: dict[int, _Totals] = {}
    ended: list[Finding] = []
    start = last = None
    seconds = counted = elapsed = 0.0

    def count_states(states: Mapping[str, State]) -> float:
        for total in totals.values():
            total.states[states.get(total.card.key, "unknown")] += seconds - counted
        return seconds

    frames = iter(frames)
    while batch := list(islice(frames, _BATCH)):
        _add(totals, batch)
        if start is None or last is None:
            start = last = batch[0].time
        for frame in batch:
            usual, elapsed = elapsed, frame.time - last
            if elapsed <= _HOLE or elapsed <= 3 * usual:
                seconds += elapsed
            last, states, verdict = frame.time, verdict.states, step(frame)
            if verdict.states is not states and verdict.states != states:
                counted = count_states(states)
            ended += verdict.ended
        if len(ended) > MAX_FINDINGS:
            remarks.note(f"of the findings that have ended, the first {MAX_FINDINGS} are listed")
            del ended[MAX_FINDINGS:]
    count_states(verdict.states)
    findings = sorted([*ended, *verdict.findings], key=lambda finding: finding.raised)
    return {
        "schema_version": 1,
        "node": origin.node,
        "simulated": origin.simulated,
        "dated": origin.dated,
        "start": start and start + remarks.clock_offset(start),
        "end": last and last + remarks.clock_offset(last),
        "seconds": round(seconds, 3),
        "gpus": [totals[index].as_json() for index in sorted(totals)],
        "findings": [f.as_json(origin.node, remarks.clock_offset(f.raised)) for f in findings],
        "notes": remarks.notes(),
    }


def _column(readings: list[Values], name: str) -> list[float]:
    try:
        return [values[name] for values in readings]  # the usual case, made quick
    except KeyError:
        return [values[name] for values in readings if name in values]


def _add(totals: dict[int, _Totals], frames: list[Frame]) -> None:
    for frame in frames:
        for gpu in frame.gpus:
            card, read_at = gpu.card, gpu.read_at
            total = totals.get(card.index) or totals.setdefault(card.index, _Totals(card))
            total.card = card
            if read_at is not None and read_at != total.read_at:
                total.read_at = read_at
                total.pending.append(gpu.values)
                if gpu.rejected:
                    total.rejected.update(gpu.rejected)
    for total in totals.values():
        total.fold()
