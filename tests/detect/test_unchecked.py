"""The detector's third answer: that it could not judge, and why."""

from typing import get_args

import pytest

from gpumond.model.finding import Reason, Unchecked
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation, Hold, Job
from gpumond.wording.unchecked import sentence
from tests.detect.made_up import frames, h100, replay

WORKING = 1, 600, h100(0.5)
LIMITED = {"power_limit_watts": 700}


def always(*reading):
    return lambda gpu, time: reading


def turns(before, after):
    return lambda gpu, time: before if time < 300 else after


def questions(verdict):
    return [(one.reason, [card.index for card in one.gpus]) for one in verdict.unchecked]


def test_healthy_work_leaves_nothing_open():
    verdict = replay(frames(always(*WORKING)))[-1]
    assert (verdict.findings, verdict.unchecked) == ((), ())
    assert set(verdict.failures.values()) == {0}


@pytest.mark.parametrize(
    ("reason", "gpus", "reading", "seconds"),
    [
        ("few_readings", [0, 1], always(*WORKING), 10),
        ("no_utilization", [0, 1], always(None, 600), 120),
        ("no_power", [0, 1], always(1, None), 120),
        ("spinning", [0, 1], turns(WORKING, (1, 125, h100(0))), 500),
        ("spin_or_work", [0, 1], always(0.99, 125, h100(0)), 600),
        ("unsplit", [0, 1], always(1, 125), 600),  # no sign of a hang
        ("no_suspect", [0, 1], turns(WORKING, (1, 365, h100(0.25))), 500),
        ("unsplit", [0, 1], turns((1, 600, LIMITED), (1, 365, LIMITED)), 500),
    ],
)
def test_readings_that_leave_a_question_open(reason, gpus, reading, seconds):
    verdict = replay(frames(reading, seconds=seconds))[-1]
    assert (questions(verdict), verdict.findings) == ([(reason, gpus)], ())


def test_a_stall_or_a_cap_is_left_open_without_the_limit():
    verdict = replay(frames(lambda gpu, time: (1 if gpu else 0.6, 630), seconds=600))[-1]
    assert (questions(verdict), verdict.findings) == ([("unsplit", [0]), ("stall_or_cap", [1])], ())


def test_a_gpu_that_never_answers():
    run = frames(always(*WORKING), seconds=120)
    verdict = replay(f._replace(gpus=(f.gpus[0], Gpu(Card(1), fault="lost"))) for f in run)[-1]
    assert questions(verdict) == [("unread", [1])]
    assert verdict.totals["1"].observed == 0 and verdict.waiting_ratio("1") is None


def test_a_gpu_that_two_jobs_share():
    jobs = Allocation((Job("1", (Hold("0"),)), Job("2", (Hold("0"),))))
    verdict = replay(frames(always(*WORKING), gpus=1, seconds=120, allocation=jobs))[-1]
    assert questions(verdict) == [("shared", [0])]


def test_a_check_that_raises_costs_only_its_own_findings_and_is_counted():
    def reading(gpu, time):
        return 1 if gpu else 0.5, 365, h100(0.25, row_remap_failed=gpu)

    def run(links):
        for frame in frames(reading, seconds=300):
            bad = links if frame.time - start < 200 else ()
            yield frame._replace(gpus=tuple(gpu._replace(links=bad) for gpu in frame.gpus))

    start = next(frames(reading)).time
    sound, broken = replay(run(())), replay(run((object(),)))  # which no source would give
    assert [v.findings for v in broken] == [v.findings for v in sound]
    failed = [v for v in broken if ("check_failed", []) in questions(v)]
    assert {f.kind for f in failed[-1].findings} == {"power_util_mismatch", "gpu_fault"}
    assert "nvlink_degraded: AttributeError" in sentence(failed[-1].unchecked[-1])
    assert {name: n for name, n in broken[-1].failures.items() if n} == {
        "nvlink_degraded": len(failed)
    }
    assert broken[-1].unchecked == ()


def test_each_reason_has_a_sentence_of_its_own():
    reasons = get_args(Reason)
    assert len({sentence(Unchecked(reason, (Card(0),), 60)) for reason in reasons}) == len(reasons)
