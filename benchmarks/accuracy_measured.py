"""The waiting share, the step and the suspect, held to each step's true times.

Recordings of a real GPU pass through the source's arithmetic and the detector.
"""

import statistics
from typing import NamedTuple

from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from tests.support import truth

SETTLED, SECONDS, ONSET = 75, 150, 45
NO_STEP = "layers"  # every layer is alike, so the readings hold no trace of the step
ODD_ONE = {"stalls": (2,), "healthy": (2,), "waits-much": ()}  # what GPU 2 does, and the suspects


class Alone(NamedTuple):
    """What came of one phase, looped on a GPU alone from a job's start."""

    error: float
    excused: bool  # it may be too low, since the verdict says that it could not tell
    verdict_right: bool
    step_error: float | None

    @property
    def waiting_right(self):
        return abs(self.error) <= 0.1 or self.excused


def alone(phase, without=()):
    frames = list(truth.frames([phase.loop(SECONDS)], without=without))
    verdicts = list(Detector(Thresholds()).replay(frames))
    splits = [b.split for t, v in verdicts if t > truth.START + SETTLED for b in v.buckets]
    error = sum(s.waiting for s in splits) / sum(s.total for s in splits) - phase.waiting
    last, kinds = verdicts[-1][1], {f.kind for _, v in verdicts for f in v.findings}
    right = kinds <= ({"waiting"} if phase.waiting >= 0.2 else set())
    if phase.waiting >= 0.4:
        right = right and bool(last.findings or last.unchecked)
    excused = bool((phase.light or without) and last.unchecked and error <= 0.15)
    step = frames[-1].gpus[0].values.get("step_seconds")
    return Alone(error, excused, right, step and step / phase.step - 1)


def on_a_node(phases, workload, odd, without=()):
    """Four GPUs are healthy, and then three wait. The seconds to the right finding, or None."""
    healthy, plays = phases[workload, "healthy"], ["waits-much", "waits-much", odd, "waits-much"]
    gpus = [
        healthy.loop(ONSET, 7 * n) + phases[workload, name].loop(120, 7 * n)
        for n, name in enumerate(plays)
    ]
    found = [
        (time - truth.START - ONSET, tuple(card.index for card in finding.suspects))
        for time, verdict in Detector(Thresholds()).replay(truth.frames(gpus, without=without))
        for finding in verdict.findings
    ]
    right = found and all(delay > 0 and suspects == ODD_ONE[odd] for delay, suspects in found)
    return found[0][0] if right else None


def heavy_workloads(phases):
    healthy = {workload: phase for (workload, name), phase in phases.items() if name == "healthy"}
    return [name for name, phase in healthy.items() if not phase.light and phase.waiting < 0.1]


def table():
    yield "| Signals | Waiting within 10 points | Could not tell | Wrong | Verdicts right "
    yield "| Steps given, within 5% | Suspects right | Median delay |\n" + "|---" * 8 + "|\n"
    for title, without in ("both", ()), ("power samples", ("gpm",)), ("GPM", ("samples",)):
        cases, steps, delays = [], [], []
        for phases in map(truth.phases, truth.FOLDERS):
            for (workload, _), phase in phases.items():
                cases.append(alone(phase, without))
                steps += [cases[-1].step_error] * (workload != NO_STEP)
            for workload in heavy_workloads(phases):
                delays += [on_a_node(phases, workload, odd, without) for odd in ODD_ONE]
        close = sum(abs(case.error) <= 0.1 for case in cases)
        wrong = sum(not case.waiting_right for case in cases)
        given = [abs(error) <= 0.05 for error in steps if error is not None]
        named = [delay for delay in delays if delay is not None]
        yield (
            f"| {title} | {close}/{len(cases)} | {len(cases) - close - wrong} | {wrong} "
            f"| {sum(case.verdict_right for case in cases)}/{len(cases)} "
            f"| {len(given)}/{len(steps)}, {sum(given)} | {len(named)}/{len(delays)} "
            f"| {statistics.median(named):.0f} s |\n"
        )


if __name__ == "__main__":
    print(*table(), sep="")
