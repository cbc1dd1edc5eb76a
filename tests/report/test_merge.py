import pytest

from gpumond.history.runs.nodes import InputFile
from gpumond.model.errors import UserError
from gpumond.model.job import Allocation
from gpumond.model.snapshot import Origin
from gpumond.views.report.document import document
from tests.support.runs import GPM, START, frames, kinds, play, source, summary_of

HEALTHY = play("gpt-healthy", 20.2)


def merged(*sources):
    return document(summary_of(*sources))


def seconds(report):
    return {(gpu["node"], gpu["index"]): round(gpu["seconds"]) for gpu in report["gpus"]}


def left_open(report):
    """But for the note that these readings, which have no power samples, miss short waits."""
    return [sentence for sentence in report["unchecked"] if "Waits under" not in sentence]


def with_cards(run, **changes):
    for frame in run:
        gpus = tuple(gpu._replace(card=gpu.card._replace(**changes)) for gpu in frame.gpus)
        yield frame._replace(gpus=gpus, allocation=Allocation())


def test_healthy_nodes_add_up_and_get_no_advice():
    report = merged(source(HEALTHY, node="n10"), source(HEALTHY, node="n9", start=START + 0.07))
    assert list(seconds(report).items()) == [(("n9", 0), 20), (("n10", 0), 20)]
    assert kinds(report) == []


@pytest.mark.parametrize(("shift", "total"), [(0, 20), (0.07, 20), (10.1, 30), (25, 40), (900, 40)])
def test_a_gpu_in_two_files_counts_once_and_not_between_them(shift, total):
    report = merged(source(HEALTHY), source(HEALTHY, start=START + shift))
    assert seconds(report) == {("n1", 0): total}
    assert report["total"]["energy_joules"] == pytest.approx(572 * total, rel=0.03)


def test_a_slow_log_beside_a_recording_counts_once():
    log = InputFile("log", Origin("n1"), with_cards(frames(HEALTHY, every=25), uuid=None))
    assert seconds(merged(log, source(HEALTHY))) == {("n1", 0): 20}


def test_a_uuid_ties_files_together_whatever_they_call_the_node():
    others = [InputFile("log", Origin(node), frames(HEALTHY)) for node in (None, "container")]
    assert seconds(merged(source(HEALTHY), *others)) == {("n1", 0): 20}


def test_logs_that_name_nothing_are_nodes_of_their_own():
    logs = [InputFile(name, Origin(), with_cards(frames(HEALTHY), uuid=None)) for name in "ab"]
    assert seconds(merged(*logs)) == {("a", 0): 20, ("b", 0): 20}


def test_confined_tasks_that_each_see_a_gpu_0_get_their_minors():
    tasks = [
        InputFile(
            "task", Origin("n1"), with_cards(frames(HEALTHY, first_index=n), index=0, minor=n)
        )
        for n in (5, 2)
    ]
    assert seconds(merged(*tasks)) == {("n1", 2): 20, ("n1", 5): 20}


def test_the_tasks_of_one_node_are_compared():
    parts = enumerate(["gpt-waiting-1", "gpt-stalled-1", "gpt-waiting-1"])
    tasks = [source(play(p, 150), first_index=n, start=START + n / 9, every=2) for n, p in parts]
    assert [finding["suspects"] for finding in merged(*tasks)["findings"]] == [[1]]


@pytest.mark.parametrize("jobs", [("7", "7"), ("pid-1", "pid-2")])
def test_a_node_waits_for_a_gpu_of_another(jobs):
    waiter, staller = play("gpt-waiting-1", 200), play("gpt-stalled-1", 200)
    report = merged(
        source(waiter, waiter, job=jobs[0], every=3),
        source(waiter, staller, job=jobs[1], every=3, node="n2", start=START + 0.3),
    )
    (advice,) = report["advice"]
    assert advice["title"] == "GPU 1 on n2 holds the rest up"
    assert "GPUs 0, 1 on n1" in advice["evidence"]
    assert advice["seconds_at_stake"] == pytest.approx(300, rel=0.2)
    assert report["gpus"][0]["waiting_seconds"] == pytest.approx(100, rel=0.2)
    assert left_open(report) == []


def test_the_other_nodes_file_answers_what_one_node_leaves_open():
    start = play("gpt-healthy", 120)
    waiter, staller = (start + play(part, 300) for part in ("gpt-waiting-3", "gpt-stalled-3"))
    assert "no GPU here" in merged(source(waiter, waiter, every=10))["unchecked"][0]
    report = merged(source(waiter, waiter, every=10), source(waiter, staller, every=10, node="n2"))
    assert (kinds(report), left_open(report)) == (["slow_rank"], [])


def test_waiting_that_only_another_node_shows_is_counted_in_its_phase():
    start, end = play("idle-no-process", 30), play("gpt-healthy", 100)
    gpus = [
        play(p, 200, (*GPM, "memory_activity_ratio")) for p in ("gpt-waiting-1", "gpt-stalled-1")
    ]
    options = {"every": 5, "phases": [("train", 30), ("eval", 230)]}
    waiter, staller = (start + gpu + end for gpu in gpus)
    assert merged(source(waiter, **options))["total"]["waiting_seconds"] == 0
    report = merged(source(waiter, **options), source(staller, node="n2", **options))
    ours, on_one_node = (
        {phase["name"]: phase["waiting_seconds"] for phase in each["gpus"][0]["phases"]}
        for each in (report, merged(source(waiter, staller, **options)))
    )
    assert ours == pytest.approx(on_one_node, abs=2)
    assert ours["train"] > 60 > 5 > ours["eval"] + ours[None]


def test_a_hang_has_every_nodes_time_at_stake():
    start = play("gpt-healthy", 60)
    spinning, asleep = (start + play(part, 420) for part in ("hang-spinning", "hang-asleep"))
    report = merged(source(spinning, spinning, every=10), source(asleep, node="n2", every=10))
    (advice,) = report["advice"]
    assert advice["seconds_at_stake"] == pytest.approx(3 * 420, rel=0.05)
    assert "the rank on GPU 0 on n2" in advice["action"]


def test_a_hole_in_one_nodes_file_is_unknown_time_of_that_node_alone():
    run = play("gpt-healthy", 301)
    holed = (frame for frame in frames(run, every=5) if not 100 < frame.time - START < 201)
    report = merged(InputFile("n1", Origin("n1"), holed), source(run, node="n2", every=5))
    assert [gpu["unknown_seconds"] for gpu in report["gpus"]] == [100, 0]
    assert [sentence[:24] for sentence in report["unchecked"]] == ["On n1: Nothing is known "]


def test_other_jobs_are_not_compared():
    light, heavy = play("gpt-waiting-1", 200), play("gpt-healthy", 200)
    report = merged(source(light, every=5), source(heavy, job="8", node="n2", every=5))
    assert "slow_rank" not in kinds(report)


def test_a_log_without_dates_cannot_lie_beside_one_with():
    with pytest.raises(UserError, match="dmon has no dates"):
        merged(source(HEALTHY), InputFile("dmon", Origin(dated=False), frames(HEALTHY)))
