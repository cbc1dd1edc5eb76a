"""A job's frames, spread over nodes: each has the real detector and exporter, and promtool
evaluates the rules on what they export."""

import re
import subprocess
from collections import defaultdict
from typing import NamedTuple

import yaml

from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from gpumond.export.exposition import gpu_labels
from gpumond.export.metrics import daemon, jobs, readings, verdicts
from gpumond.model.job import Allocation, Hold, Job
from gpumond.model.snapshot import Snapshot

SCRAPE_SECONDS, RULE_SECONDS = 15, 30
_SUBJECTS = (
    *(daemon.health, readings.values, readings.last_minute),
    *(verdicts.verdicts, verdicts.findings, jobs.holders, verdicts.peers),
)


def exported(frames, each, job_id, source="scontrol"):
    """Each series' samples by scrape, on nodes of `each` GPUs. A GPU's uuid is its place."""
    series = defaultdict(dict)
    for first in range(0, len(frames[0].gpus), each):
        node = f"{job_id}-n{first // each}"
        for scrape, snapshot in _scrapes(frames, range(first, first + each), node, job_id, source):
            gpus = [(gpu_labels(gpu.card), gpu) for gpu in snapshot.frame.gpus]
            for family in (family for subject in _SUBJECTS for family in subject(snapshot, gpus)):
                for labels, value in family.samples:
                    series[family.name, node, family.labels, labels][scrape] = value
    return series


def _scrapes(frames, places, node, job_id, source):
    cards = [frames[0].gpus[p].card._replace(index=n, uuid=str(p)) for n, p in enumerate(places)]
    holds = tuple(Hold(card.key) for card in cards)
    allocation = Allocation((Job(job_id, holds, "ada", "physics", source=source),))
    detector, scrape, minute = Detector(Thresholds()), 0, []
    for whole in frames:
        gpus = [whole.gpus[p]._replace(card=card) for p, card in zip(places, cards, strict=True)]
        frame = whole._replace(gpus=tuple(gpus), allocation=allocation)
        verdict, minute = detector.step(frame), [*minute[-29:], gpus]
        if frame.time - frames[0].time >= scrape * SCRAPE_SECONDS:
            last = {c.key: tuple(each[c.index].values for each in minute) for c in cards}
            yield scrape, Snapshot(frame, node, "nvml", verdict=verdict, last_minute=last)
            scrape += 1


class Reading(NamedTuple):
    """What a node of one GPU exports of it. The defaults are an H200's at work."""

    waiting: float | None = 0
    busy: float = 1
    watts: float = 606
    memory: float = 0.5
    clock: float = 1980e6
    limit: float = 700
    power_cap: int = 0
    most_waiting: float | None = None
    paused: float = 0
    model: str = "H200"


def steady(job_id, scrapes):
    """As `exported`, from a list of each GPU's `Reading` for each scrape, with no detector."""
    series = defaultdict(dict)
    for scrape, gpus in enumerate(scrapes):
        for place, gpu in enumerate(gpus):
            node, card = f"{job_id}-n{place}", {"gpu": "0", "uuid": str(place)}
            peer = card | {"job_id": job_id, "model": gpu.model}
            for name, labels, value in (
                ("info", {"node": node}, 1),
                ("gpu_job_info", card | {"job_id": job_id}, 1),
                ("gpu_power_limit_watts", card, gpu.limit),
                ("gpu_clock_limited", card | {"reason": "power_cap"}, gpu.power_cap),
                ("gpu_waiting_ratio", card, gpu.waiting),
                ("peer_waiting_ratio", peer, gpu.waiting),
                ("peer_busy_ratio", peer, gpu.busy),
                ("peer_power_watts", peer, gpu.watts),
                ("peer_memory_activity_ratio", peer, gpu.memory),
                ("peer_clock_hertz", peer, gpu.clock),
                ("peer_most_waiting_ratio", peer, gpu.most_waiting),
                ("peer_floor_watts", peer, gpu.most_waiting and 130),
                ("peer_paused_ratio", peer, gpu.most_waiting and gpu.paused),
            ):
                if value is not None:
                    key = f"gpumond_{name}", node, tuple(labels), tuple(labels.values())
                    series[key][scrape] = value
    return series


def evaluate(folder, rules, series, expr):
    """What `expr` gives after each evaluation of the rules: (seconds, labels, value)."""
    groups = [g for g in yaml.safe_load(rules)["groups"] if g["name"] == "gpumond-jobs"]
    (folder / "rules.yml").write_text(text := yaml.safe_dump({"groups": groups}))
    used = set(re.findall(r"gpumond_\w+", text + expr))
    series = {key: v for key, v in series.items() if key[0] in used or "_peer_" in key[0]}
    end = max(max(samples) for samples in series.values()) * SCRAPE_SECONDS
    case = {
        "interval": f"{SCRAPE_SECONDS}s",
        "input_series": [{"series": _name(*k), "values": _values(v)} for k, v in series.items()],
        # promtool prints a result only where it is not the expected one, so none is expected.
        "promql_expr_test": [
            {"expr": expr, "eval_time": f"{time}s"} for time in range(0, end + 1, RULE_SECONDS)
        ],
    }
    test = {"rule_files": ["rules.yml"], "evaluation_interval": f"{RULE_SECONDS}s", "tests": [case]}
    (folder / "case.yml").write_text(yaml.dump(test, Dumper=yaml.CSafeDumper))
    command = "promtool", "test", "rules", folder / "case.yml"
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    results = re.findall(r"time: (\w+),\s+exp: nil\s+got: (.*)", done.stdout)
    assert " err: " not in done.stdout and (results or not done.returncode), done.stdout[:2000]
    return [
        (_seconds(time), dict(re.findall(r'(\w+)="(.*?)"', labels)), float(value))
        for time, got in results
        for labels, value in re.findall(r"\{(.*?)\} ([^,]+)", got)
    ]


def _name(name, node, names, values):
    labels = [("instance", node), *zip(names, values, strict=True)]
    return name + "{" + ",".join(f'{label}="{value}"' for label, value in labels if value) + "}"


def _values(samples):
    return " ".join(
        f"{samples[scrape]:.4f}" if scrape in samples else "stale" if scrape - 1 in samples else "_"
        for scrape in range(max(samples) + 2)
    )


def _seconds(duration):
    units = {"h": 3600, "m": 60, "s": 1}
    return sum(int(number) * units[unit] for number, unit in re.findall(r"(\d+)(\w)", duration))
