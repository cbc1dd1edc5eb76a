"""Scores the detector, and the rule that sites use today, on jobs composed from recordings.

    python -m benchmarks.accuracy [--recordings h200] [--conditions TEXT] [--only TEXT] [--seeds N]

No scenario ran on several GPUs: each rank's readings are drawn from one GPU's recording of that
part. Prints a Markdown table, and each of the detector's misses on standard error.
"""

import argparse
import statistics
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from benchmarks import accuracy_measured
from benchmarks.accuracy_frames import DATA, T0, Conditions, OtherCard, compose, recording
from benchmarks.accuracy_scenarios import HANG, IMBALANCE, Fault, Scenario, scenarios
from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from gpumond.model.finding import Finding
from gpumond.model.snapshot import Frame

MEMORY, LIMIT = "memory_activity_ratio", "power_limit_watts"
CONDITIONS = {
    "every 2 s": Conditions(),
    "as the daemon reads it": Conditions(traffic=True),
    "ranks in lock-step": Conditions(lockstep=True),
    "no memory activity": Conditions(without=(MEMORY,)),
    "no power limit": Conditions(without=(LIMIT,)),
    "utilization and power alone": Conditions(
        without=(MEMORY, LIMIT, "memory_used_bytes", "sm_clock_hertz", "model")
    ),
    "every 15 s": Conditions(step=15),
    "every 15 s, with energy": Conditions(step=15, energy=True),
    "every 3 min": Conditions(step=180),
    "every 3 min, with energy": Conditions(step=180, energy=True),
    "power rescaled to a T4": Conditions(card=OtherCard("Tesla T4", 70, 29, 41)),
    "power rescaled to a GB200": Conditions(card=OtherCard("NVIDIA GB200", 1200, 225, 240)),
}


class Outcome(NamedTuple):
    wrong: str | None
    delay: float | None = None
    ratio_error: float | None = None


def detect(frames: Iterable[Frame], thresholds: Thresholds | None = None) -> list[Finding]:
    """Every finding, in the order raised."""
    ended, lasting = [], ()
    for _, verdict in Detector(thresholds or Thresholds()).replay(frames):
        ended += verdict.ended
        lasting = verdict.findings
    return sorted([*ended, *lasting], key=lambda finding: finding.raised)


def utilization_gap(frames: Sequence[Frame], window: float) -> set[int]:
    """The usual alert: a GPU whose mean utilization is 30 points under the job's busiest."""
    blamed, recent = set(), deque()
    sums = [0.0] * len(frames[0].gpus)
    for frame in frames:
        recent.append((frame.time, [gpu.values["utilization_ratio"] for gpu in frame.gpus]))
        sums = [total + new for total, new in zip(sums, recent[-1][1], strict=True)]
        if frame.time - recent[0][0] >= window:
            sums = [total - old for total, old in zip(sums, recent.popleft()[1], strict=True)]
            least = max(sums) - 0.3 * len(recent)
            blamed.update(index for index, total in enumerate(sums) if total < least)
    return blamed


def gap_rule_is_right(scenario: Scenario, blamed: set[int]) -> bool:
    """Judged kindly: it need only name the right GPUs, at any time."""
    suspects = {gpu for fault in scenario.faults for gpu in fault.suspects}
    return blamed == suspects and bool(blamed) == bool(scenario.faults)


def judge(scenario: Scenario, findings: Sequence[Finding]) -> Outcome:
    held_up = [finding for finding in findings if finding.kind in IMBALANCE | HANG]
    for finding in held_up:
        if not any(_fits(finding, fault) for fault in scenario.faults):
            when = finding.raised - T0
            return Outcome(f"false {finding.kind} {_suspects(finding)} at {when:.0f} s")
    outcomes = [_judge_fault(fault, held_up) for fault in scenario.faults]
    return next((o for o in outcomes if o.wrong), outcomes[0] if outcomes else Outcome(None))


def _suspects(finding: Finding) -> tuple[int, ...]:
    return tuple(card.index for card in finding.suspects)


def _fits(finding: Finding, fault: Fault) -> bool:
    """A hang may first be reported as an imbalance, but not the other way round."""
    kind_fits = finding.kind in IMBALANCE or fault.kinds == HANG
    return kind_fits and _suspects(finding) == fault.suspects and finding.raised >= T0 + fault.onset


def _judge_fault(fault: Fault, findings: Sequence[Finding]) -> Outcome:
    hits = [f for f in findings if f.kind in fault.kinds and _fits(f, fault)]
    if len(hits) != 1:
        return Outcome(f"raised {len(hits)} times" if hits else "missed")
    [hit] = hits
    delay = hit.raised - T0 - fault.onset
    if delay > fault.within:
        return Outcome(f"raised after {delay:.0f} s")
    if (hit.end is None) != (fault.until is None):
        return Outcome("ended early" if hit.end else "never ended")
    if fault.waiting is None:
        return Outcome(None, delay)
    error = abs((hit.waiting_ratio or 0) - fault.waiting)
    wrong = f"waiting {hit.waiting_ratio}, truly {fault.waiting:.2f}" if error > 0.15 else None
    return Outcome(wrong, delay, error)


def score(name: str, label: str, only: str, seeds: int) -> list[str]:
    """One row of the table."""
    source, conditions = recording(name), CONDITIONS[label]
    stretch = max(1, conditions.step / 4)
    results = []
    for seed in range(seeds):
        for scenario in (s for s in scenarios(source, stretch) if only in s.name):
            run = scenario.script, scenario.gpus, scenario.seconds, conditions
            frames = list(compose(source, *run, seed=f"{seed} {scenario.name}"))
            outcome = judge(scenario, detect(frames))
            if outcome.wrong:
                print(f"{name}, {label}, {seed}, {scenario.name}: {outcome.wrong}", file=sys.stderr)
            gap = gap_rule_is_right(scenario, utilization_gap(frames, 300 * stretch))
            results.append((scenario, outcome, gap))
    faults = [result for result in results if result[0].faults]
    healthy = [result for result in results if not result[0].faults]
    delays = [o.delay for s, o, _ in faults if o.delay and ("stall" in s.name or "work" in s.name)]
    errors = [o.ratio_error for _, o, _ in faults if o.ratio_error is not None]
    return [
        name.upper(),
        label,
        f"{sum(not o.wrong for _, o, _ in faults)}/{len(faults)}",
        f"{sum(bool(o.wrong) for _, o, _ in healthy)}/{len(healthy)}",
        f"{statistics.median(delays):.0f} s" if delays else "",
        f"{100 * statistics.mean(errors):.1f}, {100 * max(errors):.0f}" if errors else "",
        f"{sum(gap for _, _, gap in faults)}/{len(faults)}",
        f"{sum(not gap for _, _, gap in healthy)}/{len(healthy)}",
    ]


def main() -> None:
    recorded = sorted(path.parent.name for path in DATA.glob("*/phases.json"))
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--recordings", nargs="+", choices=recorded, default=recorded)
    parser.add_argument("--conditions", default="", help="just those with this text")
    parser.add_argument("--only", default="", help="just the scenarios with this text")
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    print(
        "| Recording | Conditions | Faults right | False alarms | Median delay "
        "| Ratio error, points (mean, worst) | Gap rule: right | Gap rule: false alarms |\n"
        + "|---" * 8
        + "|"
    )
    for name in args.recordings:
        for label in (label for label in CONDITIONS if args.conditions in label):
            if CONDITIONS[label].traffic and not recording(name).has_traffic:
                continue
            print(f"| {' | '.join(score(name, label, args.only, args.seeds))} |", flush=True)
    if not (args.only or args.conditions):
        print("\n", *accuracy_measured.table(), sep="")


if __name__ == "__main__":
    main()
