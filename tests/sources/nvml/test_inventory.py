"""What a GPU is, and when it comes, slows down or needs a reset."""

import os
import time

import pytest

from gpumond.daemon.config import Config
from gpumond.daemon.pacing import Pacer
from gpumond.export.compat import dcgm
from gpumond.health.problems import Context, problems
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation
from gpumond.model.poll import TierResult
from gpumond.model.readings import TIER_SECONDS, Tier
from gpumond.sources.nvml import worker
from gpumond.sources.nvml.inventory import Inventory
from tests.support.standin import GPU_LOST, RESET_REQUIRED, UNSUPPORTED, uuid


def gpus(rig, field):
    return [gpu[field] for gpu in rig.store.status()["gpus"]]


def test_the_serial_is_exported_where_there_is_one(start):
    rig = start(before=lambda nvml: nvml.set(0, serial=UNSUPPORTED))
    assert gpus(rig, "serial") == [None, "1650000000001"]
    [info] = rig.samples("gpumond_gpu_serial_info")
    assert info.labels == {"gpu": "1", "uuid": uuid(1), "serial": "1650000000001"}


def test_a_gpu_that_is_listed_late_is_picked_up_with_no_alarm(start):
    rig = start(gpus=3, before=lambda nvml: nvml.set(1, absent=1))
    assert gpus(rig, "uuid") == [uuid(0), uuid(2)]
    rig.nvml.set(1, absent=0)

    def all_are_up():
        assert not rig.findings()
        return gpus(rig, "up") == [True] * 3

    rig.until(all_are_up, 30)
    assert gpus(rig, "uuid") == [uuid(0), uuid(1), uuid(2)] and all(gpus(rig, "xids_watched"))
    assert rig.value("gpumond_nvml_restarts_total") == 0


def test_a_gpu_that_only_the_kernel_lists_is_looked_for_and_is_no_fault():
    inventory = Inventory()
    inventory.begin_enumeration(0)
    inventory.note_kernel_count(1, now=5)
    assert inventory.next_retry(5, ())[0] is None and not inventory.gpus()
    inventory.note_kernel_count(0, now=15)
    assert not inventory.next_retry(15, ())


def test_a_gpu_that_needs_a_reset_is_not_lost_and_drains(start):
    rig = start()
    rig.nvml.set(1, error=RESET_REQUIRED)
    rig.until(lambda: rig.findings() == [("gpu_fault", "reset_needed", [1])], 14)
    assert gpus(rig, "fault") == [None, "reset_needed"]
    status = rig.store.status()
    [problem] = problems(status, Context(status["time"], True))
    assert "until it has been reset" in problem.drain_reason
    assert "nvidia-smi -r" in str(status["findings"])


def test_compute_instances_have_their_own_processes_and_share_dcgm_series(start):
    rig = start(gpus=1, mig_instances=2, compute_instances=2, pids=[0, os.getpid()])
    rig.advance(4)
    assert [bool(one["job_ids"]) for one in gpus(rig, "mig")[0]] == [False, True, False, False]
    [used] = [one for one in dcgm(rig.store.snapshot) if one.name == "DCGM_FI_DEV_FB_USED"]
    found = [(labels[5:7], value) for labels, value in used.samples]
    assert found == [(("3g.40gb", "1"), 100), (("3g.40gb", "2"), 200)]


def test_a_slow_gpu_alone_is_read_less_often_until_it_is_quick_again():
    pacer = Pacer(2, 60, TIER_SECONDS)
    pacer.follow([Gpu(Card(index)) for index in range(8)], Allocation())
    for now in range(10):
        costs = {key: 3 if key == "5" else 0.001 for key in pacer.intervals}
        pacer.note([TierResult(k, t, seconds=costs[k]) for k in costs for t in Tier], now)
    usual = {**TIER_SECONDS, Tier.CHEAP: 2}
    assert [key for key, tiers in pacer.intervals.items() if tiers != usual] == ["5"]
    pacer.note([TierResult("5", Tier.CHEAP, seconds=0.001)], 10)
    assert pacer.intervals["5"] == usual


@pytest.mark.system
def test_others_pass_a_slow_gpu_whose_recovery_and_loss_are_seen_before_it_is_due(start):
    def tick_until(condition):
        for _ in range(100):
            if condition():
                return
            polls = rig.nvml.get(1, "polls")
            rig.advance(0.5)
            assert rig.nvml.get(1, "polls") > polls
            time.sleep(0.05)
        raise AssertionError("not within 100 ticks")

    def slow_down():
        rig.nvml.set(0, delay_us=60_000)
        tick_until(lambda: gpus(rig, "interval_seconds")[0] > 20)
        assert gpus(rig, "interval_seconds")[1] == 0.5
        return rig.pipeline.clock()

    rig = start(Config(interval=0.5), links=0)
    rig.advance(3)
    since = slow_down()
    rig.nvml.set(0, delay_us=0)
    tick_until(lambda: gpus(rig, "interval_seconds") == [0.5, 0.5])
    assert rig.pipeline.clock() - since < 15
    since = slow_down()
    rig.nvml.set(0, error=GPU_LOST)
    tick_until(lambda: gpus(rig, "fault") == ["lost", None])
    assert rig.pipeline.clock() - since < 15


@pytest.mark.system
def test_a_slow_gpu_that_then_hangs_is_the_one_blamed(start, monkeypatch):
    monkeypatch.setattr(worker, "CALL_TIMEOUT", 1.5)
    rig = start(gpus=3, links=0)
    rig.nvml.set(1, delay_us=100_000)
    rig.advance(2)  # its read goes on after the poll
    rig.nvml.set(1, hangs=1)
    rig.until(lambda: gpus(rig, "fault") == [None, "hung", None], 20)
