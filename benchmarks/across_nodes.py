"""Scores the recording rules on the detector's scenarios, with each job spread over nodes.

    python -m benchmarks.across_nodes [--recordings h200] [--only TEXT] [--beside RULES.yml]

Prints a Markdown table, and each miss on standard error. It needs promtool.
"""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from benchmarks.accuracy import detect
from benchmarks.accuracy_frames import DATA, T0, Conditions, compose, recording
from benchmarks.accuracy_scenarios import HANG, IMBALANCE, scenarios
from tests.support.prometheus import DEPLOY
from tests.support.spread import RULE_SECONDS, evaluate, exported

LONGEST = 2400  # the day of healthy work is cut to this, since promtool holds all in memory
JOBS_AT_ONCE = 40  # promtool lets a query load 10,000 samples
SETTLING = 240  # after a change: two minutes' means, `clear-after`, a scrape and an evaluation
# Rules that have no verdict with a cause still have their suspects.
VERDICT = """
    job_gpu:gpumond_holdup:info or on (job_id, uuid) job_gpu:gpumond_suspect:info
    or label_replace(job:gpumond_hung_nodes:count, "hung", "yes", "", "")
"""


class Said(NamedTuple):
    """Of one job at one time."""

    suspects: frozenset = frozenset()
    causes: frozenset = frozenset()
    hung: bool = False


def by_rules(rules, series):
    """What is said of each job, by time."""
    said = defaultdict(lambda: defaultdict(Said))
    with tempfile.TemporaryDirectory() as folder:
        for time, labels, _ in evaluate(Path(folder), rules, series, VERDICT):
            job = said[labels["job_id"]]
            suspects, causes, hung = job[time]
            if "hung" in labels:
                job[time] = Said(suspects, causes, True)
            else:
                job[time] = Said(
                    suspects | {int(labels["uuid"])}, causes | {labels.get("cause")}, hung
                )
    return said


def on_one_node(frames):
    said = defaultdict(Said)
    for found in (one for one in detect(frames) if one.kind in IMBALANCE | HANG):
        suspects = frozenset(card.index for card in found.suspects)
        for time in range(0, int(frames[-1].time - T0), RULE_SECONDS):
            if found.raised <= T0 + time <= (found.end or frames[-1].time):
                said[time] = Said(suspects, frozenset([found.cause]), found.kind in HANG)
    return said


def judge(scenario, said):
    """What is wrong or None, and each fault's delay and last verdict."""
    found = []
    for time, (suspects, _, hung) in sorted(said.items()):
        due = [f for f in scenario.faults if f.onset <= time <= (f.until or time) + SETTLING]
        allowed = {gpu for fault in due for gpu in fault.suspects}
        if suspects - allowed or (hung and not any(fault.kinds == HANG for fault in due)):
            return f"false {'hang' if hung else 'suspects'} {sorted(suspects)} at {time} s", []
    for fault in scenario.faults:
        end = fault.until or scenario.seconds - RULE_SECONDS
        times = [time for time in range(0, int(end), RULE_SECONDS) if time >= fault.onset]
        wanted = set(fault.suspects), fault.kinds == HANG
        right = [t for t in times if t in said and (said[t].suspects, said[t].hung) == wanted]
        if not right or right[0] - fault.onset > fault.within + RULE_SECONDS:
            return f"named after {right[0] - fault.onset:.0f} s" if right else "missed", []
        if right != times[times.index(right[0]) :]:
            return "not kept", []
        found.append((right[0] - fault.onset, said[right[-1]]))
    return None, found


def runs(name, only, from_start):
    """With `from_start`, the imbalances alone, and no node has seen the job healthy."""
    source = recording(name)
    for scenario in (one for one in scenarios(source) if only in one.name):
        seconds, faults = min(scenario.seconds, LONGEST), scenario.faults
        run = scenario.script, scenario.gpus, seconds, Conditions(traffic=source.has_traffic)
        frames = list(compose(source, *run, seed=f"0 {scenario.name}"))
        if not from_start:
            yield scenario._replace(seconds=seconds), frames
        elif (
            len(faults) == 1
            and faults[0].waiting
            and faults[0].onset == 240
            and "-x" in scenario.name
        ):
            late = [frame._replace(time=frame.time - 240) for frame in frames[120:]]
            fault = faults[0]._replace(onset=0)
            name = f"{scenario.name}-from-the-start"
            yield scenario._replace(name=name, faults=(fault,), seconds=seconds - 240), late


def score(name, only, rule_sets, rows):
    jobs = dict(enumerate([*runs(name, only, False), *runs(name, only, True)]))
    verdicts = {
        ("one node", "the detector"): {str(n): on_one_node(f) for n, (_, f) in jobs.items()}
    }
    for layout, most in ("2 GPUs a node", 2), ("1 GPU a node", 1):
        for first in range(0, len(jobs), JOBS_AT_ONCE):
            series = {}
            for number, (scenario, frames) in list(jobs.items())[first : first + JOBS_AT_ONCE]:
                series |= exported(frames, most if scenario.gpus in (4, 8) else 1, str(number))
            for label, rules in rule_sets.items():
                said = verdicts.setdefault((layout, label), defaultdict(dict))
                said |= by_rules(rules, series)
    for key, said in verdicts.items():
        for number, (scenario, _) in jobs.items():
            within = {t: one for t, one in said[str(number)].items() if t < scenario.seconds}
            wrong, found = judge(scenario, within)
            _, own = judge(scenario, verdicts["one node", "the detector"][str(number)])
            same = [a.causes == b.causes for (_, a), (_, b) in zip(found, own, strict=False)]
            if wrong:
                print(f"{name}, {', '.join(key)}, {scenario.name}: {wrong}", file=sys.stderr)
            rows[key].append((scenario, wrong, found, bool(same) and all(same)))


def row(results):
    faults = [result for result in results if result[0].faults]
    healthy = [wrong for scenario, wrong, *_ in results if not scenario.faults]
    slow = [r for r in faults if "stall" in r[0].name or "work" in r[0].name]
    delays = [delay for _, _, found, _ in slow for delay, _ in found]
    return (
        f"{sum(not wrong for _, wrong, *_ in faults)}/{len(faults)}",
        f"{sum(same for *_, same in slow)}/{len(slow)}",
        f"{sum(map(bool, healthy))}/{len(healthy)}",
        f"{statistics.median(delays):.0f} s" if delays else "",
    )


def main():
    recorded = sorted(path.parent.name for path in DATA.glob("*/phases.json"))
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--recordings", nargs="+", choices=recorded, default=recorded)
    parser.add_argument("--only", default="", help="just the scenarios with this text")
    parser.add_argument("--beside", type=Path, help="other recording rules, to score as well")
    args = parser.parse_args()
    rule_sets = {"the rules": (DEPLOY / "prometheus/recording.yml").read_text()}
    if args.beside:
        rule_sets[args.beside.name] = args.beside.read_text()
    rows = defaultdict(list)
    for name in args.recordings:
        score(name, args.only, rule_sets, rows)
    print("| Layout | Judge | Faults right | Same cause | False alarms | Median delay |")
    print("|---" * 6 + "|")
    for key, results in rows.items():
        print(f"| {' | '.join([*key, *row(results)])} |")


if __name__ == "__main__":
    main()
