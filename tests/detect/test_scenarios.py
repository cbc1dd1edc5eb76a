"""A quick share of the accuracy benchmark, and cases that its recordings cannot play."""

import random

import pytest

from benchmarks.accuracy import CONDITIONS, detect, judge
from benchmarks.accuracy_frames import T0, compose, one_job, recording
from benchmarks.accuracy_scenarios import scenarios
from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation, Hold, Job
from gpumond.model.snapshot import Frame

H200 = [s.name for s in scenarios(recording("h200")) if s.name.startswith("gpt/")]
CASES = [
    *(("h200", "every 2 s", name) for name in H200),
    ("h200", "ranks in lock-step", "resnet/host-stall-1-x8"),
    ("h200", "utilization and power alone", "resnet/more-work-1-x2"),
    ("h200", "every 15 s", "working-day"),
    ("h200", "every 3 min", "gpt/host-stall-3-x2"),
    ("h200", "power rescaled to a GB200", "gpt/hang-one-asleep"),
    ("h100", "power rescaled to a T4", "lstm/host-stall-4-x2"),
    ("h100", "no memory activity", "mobilenet/hang-spinning-wide-all"),
    ("h100", "no memory activity", "mobilenet/host-stall-4-suspect-changes"),
    ("h100", "every 15 s", "working-day"),
    ("h100", "every 2 s", "steady/in-cache"),
    ("h100", "every 2 s", "steady/copies"),
    ("h100", "utilization and power alone", "lstm/more-work-4-x2"),
    ("h200", "every 3 min", "gpt/checkpoints-58%-108s"),
    ("h200", "every 3 min", "gpt/hang-one-asleep"),
    ("h200", "every 15 s, with energy", "gpt/checkpoints-98%-108s"),
    ("h200", "every 15 s, with energy", "gpt/hang-one-asleep"),
]


def composed(card, label, name, seed=0):
    source, conditions = recording(card), CONDITIONS[label]
    [scenario] = (s for s in scenarios(source, max(1, conditions.step / 4)) if s.name == name)
    run = scenario.script, scenario.gpus, scenario.seconds, conditions
    return scenario, detect(compose(source, *run, seed=f"{seed} {name}"))


@pytest.mark.parametrize(("card", "label", "name"), CASES)
def test_composed_jobs(card, label, name):
    assert judge(*composed(card, label, name)).wrong is None


@pytest.mark.parametrize(
    "case",
    [
        ("h100", "every 15 s", "mobilenet/host-stall-4-suspect-changes", 1),  # nearly alike
        ("h200", "every 15 s", "gpt/host-stall-1-two-suspects", 3),  # busy in the last reading
        ("h200", "every 15 s", "resnet/more-work-1-clears", 0),  # a waiter looks like a suspect
        ("h100", "every 3 min", "mobilenet/host-stall-4-x2", 0),  # an hour of zeros
    ],
)
def test_chance_in_sparse_readings_changes_no_finding(case):
    scenario, findings = composed(*case)
    assert judge(scenario, findings).wrong is None
    assert len(findings) == len(scenario.faults)
    for finding, fault in zip(findings, scenario.faults, strict=True):
        assert abs(finding.start - T0 - fault.onset) <= 6 * CONDITIONS[case[1]].step


def test_a_hang_in_a_sparse_log_says_what_it_cannot_see_and_is_not_raised_again():
    _, findings = composed("h200", "every 15 s", "gpt/checkpoints-98%-108s")
    [hang] = (finding for finding in findings if finding.kind == "hang")
    assert hang.evidence.endswith("Work that fits between readings, 15 s apart, would not show.")


def frames(reading, gpus=2, seconds=600, step=2, allocation=None, models=None):
    """`reading(gpu, time)` gives utilization, watts and any more values."""
    allocation = allocation or one_job(gpus)
    for tick in range(int(seconds / step)):
        time, found = tick * step, []
        for index in range(gpus):
            busy, watts, *more = reading(index, time)
            values = {"utilization_ratio": busy, "power_watts": watts, **dict(*more)}
            found.append(Gpu(Card(index, model=models and models[index]), values, T0 + time))
        yield Frame(T0 + time, tuple(found), allocation)


def verdicts(*args, **options):
    findings = detect(frames(*args, **options))
    return [(f.kind, f.cause, [card.index for card in f.suspects]) for f in findings]


def h100(memory, **more):
    return {"memory_activity_ratio": memory, "power_limit_watts": 700, **more}


def founding_case(seed=0):
    rng = random.Random(seed)

    def reading(gpu, time):
        if gpu:
            return 1, rng.uniform(110, 120), {"power_limit_watts": 250}
        return (
            rng.choice([0, 0, 0, rng.random()]),
            rng.uniform(120, 240),
            {"power_limit_watts": 250},
        )

    return reading


@pytest.mark.parametrize("step", [0.1, 2, 30])
def test_the_founding_case_blames_the_gpu_that_looks_idle(step):
    found = verdicts(founding_case(), step=step, seconds=300 + 40 * step)
    assert found == [("power_util_mismatch", "host_stall", [0])]


def test_gpus_of_two_jobs_or_of_a_suspended_one_are_not_compared():
    two = Allocation((Job("1", (Hold("0"),)), Job("2", (Hold("1"),))))
    suspended = Allocation((Job("1", (Hold("0"), Hold("1")), suspended=True),))
    assert verdicts(founding_case(), allocation=two) == []
    assert verdicts(founding_case(), allocation=suspended, seconds=1500) == []


def test_power_alone_shows_a_straggler():
    found = verdicts(lambda gpu, time: (1, 90) if gpu else (0.98, 246))
    assert found == [("straggler", "more_work", [0])]


def test_a_slowed_gpu_is_told_from_one_with_more_work():
    def reading(gpu, time):
        if time < 200:
            return 1, 600, h100(0.5, sm_clock_hertz=1.98e9)
        if gpu == 2:
            return 1, 330, h100(0.25, sm_clock_hertz=0.9e9, clock_reasons=0x20)
        return 1, 350, h100(0.25, sm_clock_hertz=1.98e9)

    assert verdicts(reading, gpus=4) == [
        ("throttled", "thermal", [2]),
        ("straggler", "slowed", [2]),
    ]


def test_a_narrow_pcie_link_is_named_as_the_cause():
    def reading(gpu, time):
        lanes = {"pcie_link_lanes": 16 if gpu else 2, "pcie_link_max_lanes": 16}
        return 1 if gpu else 0.4, 330, h100(0.25, **lanes)

    assert verdicts(reading, gpus=4) == [("power_util_mismatch", "link", [0])]


@pytest.mark.parametrize(
    "reading",
    [
        lambda gpu, time: (1, 196, h100(0.04)),
        lambda gpu, time: (1, 140, h100(0, nvlink_transmit_bytes_per_second=1e10)),
        lambda gpu, time: (1 if gpu else 0.65, 630, h100(0.3)),
        lambda gpu, time: (1, 600 if gpu else 520, h100(0.5)),
        lambda gpu, time: (1, 188, h100(0.1)) if gpu or time < 200 else (0, 122, h100(0)),
    ],
    ids=["light inference", "link traffic", "pipeline", "silicon", "a replica has finished"],
)
def test_healthy_jobs_that_look_sick(reading):
    assert verdicts(reading, seconds=900) == []


def test_unlike_cards_that_both_work_are_no_imbalance():
    def reading(gpu, time):
        return (1, 68, {"power_limit_watts": 70}) if gpu else (1, 650, {"power_limit_watts": 700})

    assert verdicts(reading, models=["H100", "Tesla T4"]) == []


def test_states_and_ratios_when_the_cause_is_on_another_node():
    source, detector = recording("h200"), Detector(Thresholds())
    parts = "gpt-healthy", "gpt-waiting-1"
    for frame in compose(source, lambda gpu, time: parts[time > 240], gpus=4, seconds=500):
        verdict = detector.step(frame)
    assert not verdict.findings and set(verdict.states.values()) == {"waiting"}
    assert list(verdict.waiting.values()) == [pytest.approx(source.waiting(parts[1]), abs=0.15)] * 4


def test_recurring_pauses_are_named_and_page_nobody():
    def script(gpu, time):
        return "gpt-healthy" if time % 150 < 50 else "hang-spinning" if gpu else "hang-asleep"

    [finding] = detect(compose(recording("h200"), script, gpus=4, seconds=1200))
    assert (finding.severity, finding.cause) == (
        "info",
        "pauses",
    ) and "checkpoint" in finding.advice


def test_light_work_that_waits_without_a_break_is_no_pause():
    def script(gpu, time):
        return (
            "mobilenet-healthy" if time < 240 else f"mobilenet-{'waiting' if gpu else 'stalled'}-4"
        )

    conditions = CONDITIONS["no memory activity"]
    [finding] = detect(compose(recording("h100"), script, 8, 900, conditions))
    assert (finding.severity, finding.cause) == ("warning", "host_stall")


def test_a_few_sparse_zeros_from_a_loaded_gpu_are_no_idle_allocation():
    def reading(gpu, time):
        busy = 0 if 3600 < time < 5400 else 0.5
        return busy, 175, h100(busy / 5, memory_used_bytes=2**35)

    assert verdicts(reading, step=180, seconds=9000) == []
