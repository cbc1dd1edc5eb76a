"""One time split and one list of what is open, from the stand-in driver to every view."""

import dataclasses
import os

import pytest
import structlog
from structlog.testing import capture_logs

from gpumond.daemon.client import select
from gpumond.daemon.config import Config
from gpumond.daemon.journal import Journal
from gpumond.export.settings import MetricsSettings
from gpumond.export.text.job import job_summary
from gpumond.export.text.node import overview
from gpumond.health.doctor.gpus import examine_gpus
from gpumond.health.node_status import NodeStatus
from gpumond.health.problems import Context, Level, problems
from gpumond.model.split import TimeSplit
from tests.support.pipeline import Rig
from tests.support.standin import DRIVER, DRIVER_NOT_LOADED, NO_PERMISSION

STATES = TimeSplit._fields


@pytest.fixture
def rig(start):
    """A job on both GPUs, which is busy half of the time."""
    rig = start(utilization=50, power_mw=300_000, pids=[os.getpid()])
    rig.advance(120)
    return rig


def gpu_split(rig):
    name = "gpumond_gpu_time_seconds_total"
    return TimeSplit(*(rig.value(name, gpu="0", state=state) for state in STATES))


def job_split(rig):
    return TimeSplit(*(rig.value(f"gpumond_job_gpu_{state}_seconds_total") for state in STATES))


def test_every_view_has_the_same_split(rig):
    gpu, job, status = gpu_split(rig), job_split(rig), rig.store.status()
    assert gpu.total > 100 and gpu == pytest.approx((gpu.total / 2, 0, gpu.total / 2, 0), abs=0.5)
    assert job == pytest.approx(gpu.plus(gpu), abs=3)
    allocated = rig.value("gpumond_job_gpu_allocated_seconds_total")
    assert allocated == pytest.approx(job.total, abs=0.01)
    assert status["gpus"][0].items() >= gpu.as_json().items()
    assert status["jobs"][0].items() >= job.as_json().items()
    text = " ".join(overview(status).split())
    assert "s 50% 0% 50% 0%" in text and text.endswith("No findings.")
    assert "50% working, 0% waiting, 50% idle" in job_summary(status, status["jobs"][0]["job_id"])


def test_a_minute_without_the_daemon_is_unknown_and_is_not_billed(rig):
    rig.pipeline.clock.skew += 60
    rig.advance(30)
    job = job_split(rig)
    assert gpu_split(rig).unknown == pytest.approx(60, abs=2)
    assert job.unknown == pytest.approx(120, abs=4)
    joules = rig.value("gpumond_job_energy_joules_total")
    assert joules == pytest.approx(300 * job.observed, rel=0.001)


def test_impossible_power_is_neither_exported_nor_billed(start):
    rig = start(power_mw=590_000, limit_mw=160_000, pids=[os.getpid()])
    for joules in range(0, 40 * 590, 2 * 590):
        rig.nvml.set(0, energy_mj=1000 * joules)
        rig.advance(2)
    assert job_split(rig).working > 50
    for name in "gpu_power_watts", "gpu_power_window_watts", "job_energy_joules_total":
        assert not rig.samples(f"gpumond_{name}")
    assert "mean_power_watts" not in rig.store.status()["gpus"][0]["readings"]


def test_new_thresholds_lose_no_time_and_count_none_twice(rig):
    config, began = rig.store.config, rig.store.status()["jobs"][0]["start"]
    for seconds in 400, 500:
        before = gpu_split(rig)
        detect = dataclasses.replace(config.detect, hang_after=seconds)
        rig.pipeline.reconfigure(dataclasses.replace(config, detect=detect))
        rig.advance(6)
        assert all(new >= old for new, old in zip(gpu_split(rig), before, strict=True))
    rig.nvml.set(0, pids=[])
    rig.nvml.set(1, pids=[])
    rig.until(lambda: rig.store.status()["jobs"][0]["end"])
    # The end closes the buckets. The job was last seen a tick before it.
    elapsed = rig.store.status()["jobs"][0]["end"] - began
    assert gpu_split(rig).observed == pytest.approx(elapsed, abs=1)
    assert job_split(rig).observed == pytest.approx(2 * (elapsed - 2), abs=2)


def test_new_thresholds_keep_the_failure_counters_that_are_zero(rig):
    config, before = rig.store.config, rig.samples("gpumond_check_failures_total")
    detect = dataclasses.replace(config.detect, hang_after=400)
    rig.pipeline.reconfigure(dataclasses.replace(config, detect=detect))
    rig.advance(6)
    assert before and rig.samples("gpumond_check_failures_total") == before


def pause(rig):
    rig.pipeline.pause(60)
    rig.advance(2)


def lose_the_driver(rig):
    rig.nvml.set(DRIVER, error=DRIVER_NOT_LOADED)
    rig.advance(2)


def get_stuck(rig):
    rig.pipeline.clock.skew += 16


@pytest.mark.parametrize(
    ("blind", "remedy"),
    [(pause, "`gpumond resume`"), (lose_the_driver, "`gpumond doctor`"), (get_stuck, "poll loop")],
)
def test_a_blind_daemon_says_so_once_and_keeps_its_counters(rig, blind, remedy):
    before = gpu_split(rig)
    blind(rig)
    status = rig.store.status()
    [sentence] = status["unchecked"]
    assert remedy in sentence and "No findings" not in overview(status)
    assert status["gpus"][0]["recent"]["working_seconds"] is None
    assert not rig.samples("gpumond_gpu_waiting_ratio")
    assert gpu_split(rig).working >= before.working


def test_what_is_open_about_one_gpu_is_left_out_with_it(start):
    rig = start(before=lambda nvml: nvml.set(1, error=NO_PERMISSION), pids=[os.getpid()])
    rig.advance(60)
    status = rig.store.status()
    [sentence] = status["unchecked"]
    assert sentence.startswith("GPU 1 ")
    assert [select(status, gpu)["unchecked"] for gpu in "01"] == [[], [sentence]]
    assert status["jobs"][0]["unchecked"] == []


def test_a_check_that_raises_is_seen_everywhere_and_costs_no_other(monkeypatch, tmp_path):
    def broken(*_):
        raise ValueError("demo1's doing")

    monkeypatch.setattr("gpumond.detect.detector.gpu_faults", broken)
    rig = Rig(Config(demo="hang", metrics=MetricsSettings(hide_users=True)))
    with capture_logs() as lines:
        journal = Journal(structlog.get_logger(), 0)
        for _ in range(3):
            rig.advance(10)
            journal.note(rig.store.snapshot, 0)
    [line] = [line for line in lines if line["event"] == "check failed"]
    assert line["check"] == "gpu_fault" and "demo1" in line["error"]
    failed = [s.labels["check"] for s in rig.samples("gpumond_check_failures_total") if s.value]
    assert failed == ["gpu_fault"] and rig.findings() == [("hang", None, [5])]
    status = rig.store.status()
    assert "gpu_fault" in status["unchecked"][0] and "demo1" not in str(status)
    assert [p.level for p in problems(status, Context(status["time"], True))] == [Level.UNKNOWN]
    notes = examine_gpus(NodeStatus(status, "daemon"), str(tmp_path), tmp_path)
    assert [note.topic for note in notes if note.level == "FAIL"] == ["detector"]
