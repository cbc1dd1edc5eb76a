import pytest

from gpumond.daemon.config import Config
from gpumond.daemon.pacing import Pacer, tick_seconds
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation
from gpumond.model.poll import TierResult
from gpumond.model.readings import TIER_SECONDS, Tier
from tests.support.slurm_node import Node
from tests.support.standin import uuid


def reads(interval, costs, seconds=3600):
    """How often each tier of 8 GPUs is read, and the share of the clock that this takes."""
    pacer, counts, spent = Pacer(interval, 60, TIER_SECONDS), dict.fromkeys(Tier, 0), 0
    pacer.follow([Gpu(Card(index)) for index in range(8)], Allocation())
    step = tick_seconds(interval)
    for tick in range(round(seconds / step)):
        due = pacer.due(tick * step)
        results = [TierResult(k, tier, seconds=costs.get(tier, 0)) for k in due for tier in due[k]]
        pacer.note(results, tick * step)
        spent += sum(result.seconds for result in results)
        for tier in due["0"]:
            counts[tier] += 1
    return {tier: seconds / count for tier, count in counts.items()}, spent / seconds


@pytest.mark.parametrize(
    ("interval", "expected"), [(0.5, [0.5, 15, 15, 60]), (2, [2, 15, 15, 60]), (180, [180] * 4)]
)
def test_the_interval_speeds_up_the_cheap_tier_alone(interval, expected):
    assert list(reads(interval, {})[0].values()) == pytest.approx(expected, rel=0.1)


def test_a_slow_driver_stretches_the_slow_tiers_first():
    intervals, share = reads(2, {Tier.CHEAP: 0.001, Tier.ACTIVITY: 0.05})
    assert intervals[Tier.CHEAP] == 2 and intervals[Tier.ACTIVITY] > 25 and share < 0.02
    intervals, share = reads(2, {Tier.CHEAP: 0.05, Tier.ACTIVITY: 0.05})
    assert intervals[Tier.CHEAP] > 20 and share < 0.02


def test_a_free_gpu_gets_a_tenth_of_the_calls_and_a_new_job_wakes_it(start, tmp_path, monkeypatch):
    node = Node(tmp_path, monkeypatch).install_slurm()
    node.start(7, "gpu:1(IDX:0)")
    rig = start(Config(slurm=node.settings()), gpus=2)
    rig.until(lambda: rig.samples("gpumond_gpu_job_info", job_id="7", uuid=uuid(0)))
    rig.advance(10)
    before = [rig.nvml.get(index, "calls") for index in (0, 1)]
    rig.advance(600)
    held, free = (rig.nvml.get(index, "calls") - before[index] for index in (0, 1))
    assert 0 < free <= held / 10
    assert rig.value("gpumond_gpu_up", gpu="1") == 1

    polls = rig.nvml.get(1, "polls")
    node.start(8, "gpu:1(IDX:1)")
    rig.advance(4)
    assert rig.nvml.get(1, "polls") > polls
    assert rig.value("gpumond_gpu_interval_seconds", gpu="1") == 2
