"""The rules under promtool."""

import re
import subprocess

import pytest

from benchmarks.accuracy_frames import compose, recording
from gpumond.detect import constants
from gpumond.detect.thresholds import Thresholds
from tests.support.prometheus import DEPLOY
from tests.support.spread import evaluate, exported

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
    "upgrading": ([WAITS, WORKS, WORKS, WORKS], 1, {}),
}


def promtool(*words):
    done = subprocess.run(["promtool", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_configuration_is_valid():
    promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")


def test_the_shipped_cases():
    promtool("test", "rules", *(DEPLOY / "prometheus/tests").glob("*.yml"))


def test_each_number_is_the_detectors():
    known = vars(constants) | vars(Thresholds())
    numbers = re.findall(r"^(?! *#).*?(\d+\.\d+)(.*)", RULES, re.MULTILINE)
    assert numbers
    for number, rest in numbers:
        assert float(number) == pytest.approx(eval(rest.partition("#")[2], {}, known)), rest


def test_whom_a_job_waits_for(tmp_path):
    series = {}
    for job, (parts, each, _) in JOBS.items():
        frames = compose(recording("nccl-h200"), lambda gpu, _, p=parts: p[gpu], len(parts), 430)
        series |= exported(list(frames), each, job)
    released = "upgrading-n2", "upgrading-n3"
    series = {k: v for k, v in series.items() if not (k[1] in released and "_peer_" in k[0])}
    named = {job: {} for job in JOBS}
    for time, labels, _ in evaluate(tmp_path, RULES, series, "job_gpu:gpumond_holdup:info"):
        assert labels["uuid"] in JOBS[labels["job_id"]][2], (time, labels)
        assert (labels["user"], labels["account"]) == ("ada", "physics")
        named[labels["job_id"]][labels["uuid"]] = labels.get("cause", labels["kind"])
    assert named == {job: suspects for job, (*_, suspects) in JOBS.items()}
