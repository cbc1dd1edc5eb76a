import pytest

from gpumond.model.errors import UserError
from gpumond.model.job import Allocation
from gpumond.model.snapshot import Origin
from gpumond.report.document import document
from gpumond.report.nodes import Source
from tests.support.runs import START, frames, kinds, play, source, summary_of

HEALTHY = play("gpt-healthy", 20.2)


def merged(*sources):
    return document(summary_of(*sources))


def seconds(report):
    return {(gpu["node"], gpu["index"]): round(gpu["seconds"]) for gpu in report["gpus"]}


def with_cards(run, **changes):
    for frame in run:
        gpus = tuple(gpu._replace(card=gpu.card._replace(**changes)) for gpu in frame.gpus)
        yield frame._replace(gpus=gpus, allocation=Allocation())


def test_healthy_nodes_add_up_and_get_no_advice():
    report = merged(source(HEALTHY, node="n10"), source(HEALTHY, node="n9", start=START + 0.07))
    assert list(seconds(report).items()) == [(("n9", 0), 20), (("n10", 0), 20)]
    assert kinds(report) == []


@pytest.mark.parametrize(("shift", "total"), [(0, 20), (0.07, 20), (10.1, 30), (25, 40)])
def test_a_gpu_in_two_files_counts_once_and_not_between_them(shift, total):
    report = merged(source(HEALTHY), source(HEALTHY, start=START + shift))
    assert seconds(report) == {("n1", 0): total}
    assert report["total"]["energy_joules"] == pytest.approx(572 * total, rel=0.03)


def test_a_slow_log_beside_a_recording_counts_once():
    log = Source("log", Origin("n1"), with_cards(frames(HEALTHY, every=25), uuid=None))
    assert seconds(merged(log, source(HEALTHY))) == {("n1", 0): 20}


def test_a_uuid_ties_files_together_whatever_they_call_the_node():
    others = [Source("log", Origin(node), frames(HEALTHY)) for node in (None, "container")]
    assert seconds(merged(source(HEALTHY), *others)) == {("n1", 0): 20}


def test_logs_that_name_nothing_are_nodes_of_their_own():
    logs = [Source(name, Origin(), with_cards(frames(HEALTHY), uuid=None)) for name in "ab"]
    assert seconds(merged(*logs)) == {("a", 0): 20, ("b", 0): 20}


def test_confined_tasks_that_each_see_a_gpu_0_get_their_minors():
    tasks = [
        Source("task", Origin("n1"), with_cards(frames(HEALTHY, first_index=n), index=0, minor=n))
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


def test_other_jobs_are_not_compared():
    light, heavy = play("gpt-waiting-1", 200), play("gpt-healthy", 200)
    report = merged(source(light, every=5), source(heavy, job="8", node="n2", every=5))
    assert "slow_rank" not in kinds(report)


def test_a_log_without_dates_cannot_lie_beside_one_with():
    with pytest.raises(UserError, match="dmon has no dates"):
        merged(source(HEALTHY), Source("dmon", Origin(dated=False), frames(HEALTHY)))
