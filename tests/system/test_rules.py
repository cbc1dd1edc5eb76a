"""The rules under promtool."""

import subprocess

import pytest

from benchmarks.accuracy_frames import compose, recording
from gpumond.cli.prometheus.rules import recording_rules
from gpumond.detect.thresholds import Thresholds
from tests.support.prometheus import DEPLOY
from tests.support.spread import RULE_SECONDS, SCRAPE_SECONDS, Reading, evaluate, exported, steady

pytestmark = pytest.mark.system

RULES = (DEPLOY / "prometheus/recording.yml").read_text()
WORKS, WAITS, STALLS = "gpt-healthy", "gpt-waiting-1", "gpt-stalled-1"
SPINS, SLEEPS = "hang-spinning", "hang-asleep"
JOBS = {  # each GPU's part from the start, GPUs a node, and the suspects' kind or cause
    "stall": ([WAITS, STALLS, WAITS, WAITS], 1, {"1": "host_stall"}),
    "slow-node": ([WAITS, WAITS, WORKS, WORKS], 2, {"2": "more_work", "3": "more_work"}),
    "one-sleeps": ([SPINS, SPINS, SLEEPS], 1, {"2": "hang"}),
    "one-spins": ([SLEEPS, SPINS, SLEEPS, SLEEPS], 2, {"1": "hang"}),
    "healthy": ([WORKS] * 4, 1, {}),
    "all-starve": ([STALLS] * 2, 1, {}),
    "finished": ([WAITS, SLEEPS], 1, {}),
    "one-has-less": ([WORKS, WORKS, WORKS, WAITS], 1, {}),
}


def promtool(*words):
    done = subprocess.run(["promtool", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_configuration_is_valid():
    promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")


def test_the_shipped_cases():
    promtool("test", "rules", *(DEPLOY / "prometheus/tests").glob("*.yml"))


def test_whom_a_job_waits_for(tmp_path):
    series = {}
    for job, (parts, each, _) in JOBS.items():
        frames = compose(recording("nccl-h200"), lambda gpu, _, p=parts: p[gpu], len(parts), 430)
        series |= exported(list(frames), each, job)
    named = {job: {} for job in JOBS}
    for time, labels, _ in evaluate(tmp_path, RULES, series, "job_gpu:gpumond_holdup:info"):
        assert labels["uuid"] in JOBS[labels["job_id"]][2], (time, labels)
        assert (labels["user"], labels["account"]) == ("ada", "physics")
        named[labels["job_id"]][labels["uuid"]] = labels.get("cause", labels["kind"])
    assert named == {job: suspects for job, (*_, suspects) in JOBS.items()}


WAITER = Reading(waiting=0.5, watts=370, memory=0.25, most_waiting=0.6)
MILD = Reading(waiting=0.15, watts=540, memory=0.42, most_waiting=0.28)
WORKER, STALLED = Reading(), Reading(busy=0.5, watts=360, memory=0.25)
LOCKED = Reading(watts=420, memory=0.42, clock=1485e6, most_waiting=0.5)
CAPPED = Reading(watts=349, limit=350, memory=0.27, clock=1000e6)
AT_FULL_LIMIT = Reading(watts=692, clock=1511e6)


def unmeasured(*gpus):
    return [gpu._replace(waiting=None) for gpu in gpus]


MEASURED = {  # each GPU's readings, and the suspects' causes
    "works": ([WAITER, WORKER, WAITER, WAITER], {1: "more_work"}),
    "stalls": ([WAITER, STALLED, WAITER], {1: "host_stall"}),
    "stalls-unmeasured": ([WAITER, *unmeasured(STALLED), WAITER], {1: "host_stall"}),
    "waiters-unmeasured": ([*unmeasured(WAITER, WAITER), WORKER], {2: "more_work"}),
    "same-power": ([WORKER._replace(waiting=0.4), WORKER], {1: "more_work"}),
    "just-enough": ([MILD._replace(waiting=0.33), WORKER._replace(waiting=0.08)], {1: "more_work"}),
    "too-little": ([MILD, WORKER, MILD], {}),
    "all-wait": ([WAITER._replace(waiting=share) for share in (0.4, 0.5, 0.6, 0.45)], {}),
    "all-wait-on-unlike-power": ([WAITER, WAITER, WORKER._replace(waiting=0.45)], {}),
    "light-work": ([WAITER._replace(waiting=0.02)] * 2 + [WORKER], {}),
    "light-beside-unmeasured": ([WAITER._replace(waiting=0.02)] * 2 + unmeasured(WORKER), {}),
    "may-wait-too": ([WAITER, WAITER, *unmeasured(WAITER)], {}),
    "outnumbered": ([WAITER, WORKER, WORKER], {}),
    "a-pause": ([WAITER._replace(paused=0.48)] * 2 + [STALLED], {}),
    "finished": ([WAITER, WAITER, Reading(busy=0, watts=120, memory=0)], {}),
    "locked": ([MILD, MILD, LOCKED, MILD], {2: "slowed"}),
    "locked-reads-low": ([MILD._replace(waiting=0.08), LOCKED], {1: "slowed"}),
    "locked-unmeasured": (unmeasured(MILD, LOCKED), {1: "slowed"}),
    "locked-costs-nothing": ([MILD._replace(waiting=0), LOCKED], {}),
    "locked-waits": ([WAITER, LOCKED._replace(waiting=0.4), WAITER, STALLED], {3: "host_stall"}),
    "capped": ([WAITER, WAITER, CAPPED, CAPPED], {2: "slowed", 3: "slowed"}),
    "capped-unmeasured": (unmeasured(WAITER, WAITER, CAPPED, CAPPED), {2: "slowed", 3: "slowed"}),
    "full-limit": ([WAITER, AT_FULL_LIMIT], {1: "more_work"}),
    "full-limit-mild": ([MILD, AT_FULL_LIMIT], {}),
    "full-limit-in-bursts": ([MILD, AT_FULL_LIMIT._replace(watts=640, power_cap=1)], {}),
    "shared-cap": ([WAITER._replace(watts=240, limit=350), CAPPED], {1: "more_work"}),
    "unreached-cap": ([WAITER, WORKER._replace(watts=450, limit=600)], {1: "more_work"}),
    "other-model": ([MILD, LOCKED._replace(model="A100", clock=1410e6)], {}),
}  # fmt: skip


def test_the_suspect_is_the_gpu_that_does_not_wait(tmp_path):
    series = {}
    for job, (gpus, _) in MEASURED.items():
        series |= steady(job, [gpus] * 5)
    named = {job: {} for job in MEASURED}
    for _, labels, _ in evaluate(tmp_path, RULES, series, "job_gpu:gpumond_holdup:info"):
        named[labels["job_id"]][int(labels["uuid"])] = labels["cause"]
    assert named == {job: suspects for job, (_, suspects) in MEASURED.items()}


@pytest.mark.parametrize(
    ("waiters", "suspect", "named"),
    [
        ([0.2, 0.4, 0.2, 0.1, 0.2], [WORKER] * 5, [1, 2]),
        ([0.6] * 5, [WORKER._replace(waiting=w) for w in (0.35, 0.25, 0.35, 0.5, 0.35)], [1, 2]),
        ([0.03, 0.15, 0.03, 0, 0.03], [LOCKED] * 5, [1, 2]),
    ],
)
def test_a_measured_verdict_is_kept_on_less_than_named_it(tmp_path, waiters, suspect, named):
    pairs = [[WAITER._replace(waiting=w), own] for w, own in zip(waiters, suspect, strict=True)]
    series = steady("7", [pair for pair in pairs for _ in range(RULE_SECONDS // SCRAPE_SECONDS)])
    found = evaluate(tmp_path, RULES, series, "job_gpu:gpumond_suspect:info")
    assert [(t // RULE_SECONDS, labels["uuid"]) for t, labels, _ in found] == [
        (number, "1") for number in named
    ]


@pytest.mark.parametrize(("share", "named"), [(0.3, set()), (0.12, {"1"})])
def test_a_sites_threshold_changes_the_verdict(tmp_path, share, named):
    rules = recording_rules(Thresholds(waiting_share=share))
    series = steady("7", [[MILD, WORKER, MILD]] * 5)
    found = evaluate(tmp_path, rules, series, "job_gpu:gpumond_suspect:info")
    assert {labels["uuid"] for _, labels, _ in found} == named
