"""From the start of a hang to its mail, at worst, with the shipped files and defaults."""

import re

import pytest

from benchmarks.accuracy_frames import GPM_SECONDS, T0, Conditions, compose, recording
from gpumond.detect.constants import BUCKET_SECONDS
from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from tests.support.prometheus import load

PROMISED_SECONDS = 390
PROMETHEUS = load("prometheus/prometheus.yml")
RULES = {
    rule.get("record") or rule["alert"]: (group, rule)
    for name in PROMETHEUS["rule_files"]
    for group in load(f"prometheus/{name}")["groups"]
    for rule in group["rules"]
}
# GPM's first mean without work comes with the second read after the hang began. The detector
# counts from the last reading before a whole bucket of those, and judges when a bucket closes.
POLL_SECONDS = Conditions().step
UNSEEN_SECONDS = 2 * GPM_SECONDS + BUCKET_SECONDS - POLL_SECONDS
DETECTOR_SECONDS = UNSEEN_SECONDS + Thresholds().hang_after + BUCKET_SECONDS


def seconds(text):
    number, unit = re.fullmatch(r"(\d+)([smh])", text).groups()
    return int(number) * {"s": 1, "m": 60, "h": 3600}[unit]


def groups_behind(name, seen):
    """Each group that a sample passes through on its way to this rule, with its interval."""
    group, rule = RULES[name]
    seen.add(name)
    found = {group["name"]: group.get("interval", PROMETHEUS["global"]["evaluation_interval"])}
    for used in re.findall(r"\w+:\w+:\w+", rule["expr"]):
        source, earlier = RULES[used]
        if source is group:  # a rule further down would cost a second evaluation
            assert group["rules"].index(earlier) <= group["rules"].index(rule)
        if used not in seen:
            found |= groups_behind(used, seen)
    return found


def matches(matcher, labels):
    name, sign, value = re.fullmatch(r'(\w+)(=~|!~|=)"(.*)"', matcher).groups()
    return bool(re.fullmatch(value, labels.get(name, ""))) != (sign == "!~")


def route_of(labels, route):
    for child in route.get("routes", ()):
        if all(matches(matcher, labels) for matcher in child["matchers"]):
            return route_of(labels, route | {"routes": ()} | child)
    return route


@pytest.mark.parametrize("user", ["ada", ""])
@pytest.mark.parametrize("job_id", ["7", "pid-7"])
def test_a_hangs_mail_is_sent_within_six_and_a_half_minutes(job_id, user):
    _, alert = RULES["GpuJobHung"]
    labels = alert["labels"] | {"job_id": job_id, "user": user}
    route = route_of(labels, load("alertmanager/alertmanager.yml")["route"])
    [scrape] = PROMETHEUS["scrape_configs"]
    delays = [
        (PROMETHEUS["global"] | scrape)["scrape_interval"],
        *groups_behind("GpuJobHung", set()).values(),
        alert.get("for", "0s"),
        # In a group with the job's other alerts, it would wait for that group's next turn.
        route["group_wait" if "alertname" in route["group_by"] else "group_interval"],
    ]
    assert DETECTOR_SECONDS + sum(map(seconds, delays)) < PROMISED_SECONDS, delays
    # A job that hangs twice finds the first hang's group gone.
    assert seconds(route["group_interval"]) < Thresholds().hang_after


@pytest.mark.slow
@pytest.mark.parametrize("parts", [["hang-spinning"], ["hang-spinning", "hang-asleep"]])
def test_the_detector_keeps_to_its_share_whenever_the_hang_begins(parts):
    delays = []
    for onset in range(121, 121 + 80, 2):  # every phase of GPM's reads against the buckets

        def script(gpu, time, onset=onset):
            return parts[gpu] if time >= onset else "gpt-healthy"

        conditions = Conditions(energy=True, traffic=True)
        frames = compose(recording("nccl-h200"), script, len(parts), onset + 400, conditions)
        verdicts = Detector(Thresholds()).replay(frames)
        raised = next(t for t, one in verdicts if any(f.kind == "hang" for f in one.findings))
        delays.append(raised - T0 - onset)
    assert Thresholds().hang_after - BUCKET_SECONDS <= min(delays)
    assert max(delays) <= DETECTOR_SECONDS
    print(f"raised after {min(delays)} to {max(delays)} s")
