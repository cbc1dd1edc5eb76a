"""A quick share of the accuracy benchmark, and cases that its recordings cannot play."""

import random

import pytest

from benchmarks.accuracy import CONDITIONS, detect, judge
from benchmarks.accuracy_frames import T0, Conditions, compose, recording
from benchmarks.accuracy_scenarios import scenarios
from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from gpumond.model.job import Allocation, Hold, Job
from gpumond.wording.evidence import describe
from gpumond.wording.next_steps import next_step
from tests.detect.made_up import frames, h100

H200 = [s.name for s in scenarios(recording("h200")) if s.name.startswith("gpt/")]
CASES = [
    *(("h200", "every 2 s", name) for name in H200),
    ("h200", "ranks in lock-step", "resnet/host-stall-1-x8"),
    ("h200", "utilization and power alone", "resnet/more-work-1-x2"),
    ("h200", "every 15 s", "working-day"),
    ("h200", "every 3 min", "gpt/host-stall-3-x2"),
    ("h200", "power rescaled to a GB200", "gpt/hang-one-asleep"),
    ("nccl-h200", "as the daemon reads it", "gpt/host-stall-1-x8"),
    ("nccl-h200", "as the daemon reads it", "gpt/hang-one-asleep"),
    ("nccl-h200", "as the daemon reads it", "gpt/evaluation-58%-61s"),
    ("h200", "as the daemon reads it", "gpt/evaluation-15%-108s"),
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


@pytest.mark.slow
@pytest.mark.parametrize(("card", "label", "name"), CASES)
def test_composed_jobs(card, label, name):
    assert judge(*composed(card, label, name)).wrong is None


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_hang_in_a_sparse_log_says_what_it_cannot_see_and_is_not_raised_again():
    _, findings = composed("h200", "every 15 s", "gpt/checkpoints-98%-108s")
    [hang] = (finding for finding in findings if finding.kind == "hang")
    assert describe(hang).endswith("Work that fits between readings, 15 s apart, would not show.")


def verdicts(*args, **options):
    findings = detect(frames(*args, **options))
    return [(f.kind, f.cause, [card.index for card in f.suspects]) for f in findings]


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

    assert sorted(verdicts(reading, gpus=4)) == [
        ("straggler", "slowed", [2]),
        ("throttled", "thermal", [2]),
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
    assert (
        list(map(verdict.waiting_ratio, verdict.states))
        == [pytest.approx(source.waiting(parts[1]), abs=0.15)] * 4
    )


def test_recurring_pauses_are_named_and_page_nobody():
    def script(gpu, time):
        return "gpt-healthy" if time % 150 < 50 else "hang-spinning" if gpu else "hang-asleep"

    [finding] = detect(compose(recording("h200"), script, gpus=4, seconds=1200))
    assert (finding.severity, finding.cause) == (
        "info",
        "pauses",
    ) and "checkpoint" in next_step(finding)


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


@pytest.mark.parametrize("spin", ["", "-barrier", "-narrow", "-widest"])
@pytest.mark.parametrize("gpus", [1, 4])
def test_a_real_nccl_hang_is_found_though_it_polls_and_ends_when_work_resumes(spin, gpus):
    def script(gpu, time):
        if not 240 <= time < 720:
            return "gpt-healthy"
        return "hang-asleep" if gpu == 2 else f"hang-spinning{spin}"

    run = list(compose(recording("nccl-h200"), script, gpus, 840, Conditions(traffic=True)))
    assert run[250].gpus[0].values["pcie_receive_bytes_per_second"] > 30 * 2**20
    [hang] = (finding for finding in detect(run) if finding.kind == "hang")
    assert [card.index for card in hang.suspects] == ([2] if gpus > 1 else [])
    assert 540 <= hang.raised - T0 <= 600 and 700 <= hang.end - T0 <= 740


@pytest.mark.parametrize("part", ["all-reduce-only", "copy-bound"])
@pytest.mark.parametrize("onset", [0, 240])
def test_work_that_only_moves_data_is_no_hang(part, onset):
    def script(gpu, time):
        return "gpt-healthy" if time < onset else part

    assert detect(compose(recording("nccl-h200"), script, 4, 900, Conditions(traffic=True))) == []


@pytest.mark.slow
@pytest.mark.parametrize("card", ["h200", "nccl-h200", "h100"])
@pytest.mark.parametrize("label", ["no memory activity", "utilization and power alone"])
def test_a_staggered_start_without_memory_activity_is_no_finding(card, label):
    for job in recording(card).jobs:
        assert composed(card, label, f"{job}/staggered-start")[1] == []


@pytest.mark.parametrize("faster_for", [30, 60, 120])
@pytest.mark.parametrize("memory", [True, False])
def test_a_replica_that_speeds_up_and_finishes_holds_nobody_up(faster_for, memory):
    rng = random.Random(0)

    def reading(gpu, time):
        busy, watts, activity = 1, 330, 0.3
        if gpu == 0 and time >= 300:
            busy, watts, activity = (1, 560, 0.55) if time < 300 + faster_for else (0, 122, 0)
        more = h100(activity) if memory else {"power_limit_watts": 700}
        return busy, watts * rng.uniform(0.97, 1.03), more

    assert verdicts(reading, gpus=4, seconds=1000) == []


@pytest.mark.parametrize("period", [5, 7, 10, 13, 20, 30, 40])
@pytest.mark.parametrize("label", ["every 2 s", "no memory activity"])
def test_a_stall_of_40_percent_is_reported_within_3_minutes(period, label):
    def script(gpu, time):
        if time < 240 or (time - 240) % period >= 0.4 * period:
            return "gpt-healthy"
        return "hang-asleep" if gpu == 1 else "hang-spinning"

    conditions = CONDITIONS[label]._replace(step=2.03)  # no poll keeps in phase with a job
    [finding] = detect(compose(recording("h200"), script, 4, 700, conditions))
    assert (finding.kind, [card.index for card in finding.suspects]) == ("power_util_mismatch", [1])
    assert 0 < finding.raised - T0 - 240 <= 180
    assert finding.waiting_ratio == pytest.approx(0.4, abs=0.1)
