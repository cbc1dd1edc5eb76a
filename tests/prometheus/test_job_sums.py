"""The arithmetic of `job`, on a node of two GPUs that a job holds for an hour."""

from typing import get_args

import pytest

from gpumond.analysis.job.report import job_report
from gpumond.detect.thresholds import Thresholds
from gpumond.history.prometheus.client import Series
from gpumond.history.prometheus.counters import STATES, TIMES, completed, metric
from gpumond.history.prometheus.job_history import ENERGY, GpuHistory, JobHistory, NodeHistory
from gpumond.history.prometheus.job_runs import JobRun, counted
from gpumond.history.prometheus.promql import Labels
from gpumond.model.finding import Kind
from gpumond.model.gpu import Card
from gpumond.model.readings import LIMIT, POWER, UTILIZATION
from gpumond.views.report.job import job_document

START, HOUR, STEP = 1_700_000_000, 3600, 30
SCRAPES = list(range(START, START + HOUR + 1, STEP))
COUNTERS = {"allocated": 7200, "working": 4320, "waiting": 1440, "idle": 1440, "unknown": 0}


def gpu(index, watts, busy=0.8, scrapes=SCRAPES, read_watts=None):
    curves = {
        UTILIZATION: dict.fromkeys(scrapes, busy),
        POWER: dict.fromkeys(scrapes, read_watts or watts),
        ENERGY: {time: 5e9 + watts * (time - START) for time in scrapes},
    }
    return GpuHistory(Card(index), curves, {LIMIT: 700})


def node(*gpus, name="a", without=(), **figures):
    gpus = gpus or (gpu(0, 500), gpu(1, 500))
    figures |= completed({key: n for key, n in COUNTERS.items() if key not in without})
    by_label = {str(one.card.index): one for one in gpus}
    return NodeHistory(
        name, gpus=by_label, figures=figures, absent=list(without), scrapes=SCRAPES, start=START
    )


def report(*nodes, compared=True):
    history = JobHistory(JobRun("7", "", START, START + HOUR), list(nodes), STEP, compared)
    found = job_report(history, Thresholds(), START + 2 * HOUR)
    return job_document(found, "7", [history.run], [])[1]


def split(figures):
    return [figures[f"{state}_seconds"] for state in STATES]


def energies(found):
    return [row["energy_joules"] for row in found["gpus"]]


def test_a_counter_is_added_up_across_resets():
    assert counted([(1, 10), (2, 20), (3, 4), (4, 9), (5, 1)], resets=[3, 5]) == 30


def test_the_rows_have_equal_times_and_add_up_to_the_counters():
    found = report(node(gpu(0, 500, busy=1), gpu(1, 500, busy=0.6)))
    assert split(found["total"]) == pytest.approx([4320, 1440, 1440, 0], abs=0.01)
    assert [row["seconds"] for row in found["gpus"]] == pytest.approx([HOUR, HOUR], rel=0.01)
    assert [row["idle_seconds"] for row in found["gpus"]] == pytest.approx([0, 1440], abs=20)
    assert not found["unchecked"]


@pytest.mark.parametrize("name", TIMES)
def test_one_missing_counter_is_given_by_the_others(name):
    found = report(node(without=[name]))
    assert split(found["total"]) == pytest.approx([4320, 1440, 1440, 0], abs=0.01)
    [note] = found["unchecked"]
    assert metric(name) in note


def test_the_time_of_two_missing_counters_is_unknown():
    found = report(node(without=["waiting", "idle"]))
    assert split(found["total"]) == pytest.approx([4320, 0, 0, 2880], abs=0.01)
    [note] = found["unchecked"]
    assert "48 min of GPU time is unknown" in note and found["verdict"]["state"] != "fine"


def test_a_rows_energy_is_its_own_counters():
    # A share of the job's energy by the power readings would give the first card 779 W.
    found = report(node(gpu(0, 690), gpu(1, 500, read_watts=364), energy=1190 * HOUR))
    assert energies(found) == [690 * HOUR, 500 * HOUR]
    assert found["total"]["energy_joules"] == 1190 * HOUR


@pytest.mark.parametrize("counter", [{}, dict.fromkeys(SCRAPES, 0) | {SCRAPES[9]: 1e12}])
def test_without_a_usable_energy_counter_the_power_readings_give_it(counter):
    first = gpu(0, 600)
    first.curves[ENERGY] = counter
    found = report(node(first, gpu(1, 400)))
    assert energies(found) == [600 * HOUR, 400 * HOUR]
    assert found["total"]["energy_joules"] == 1000 * HOUR


def test_energy_that_was_not_measured_for_a_row_is_absent():
    late = [gpu(index, 500, scrapes=SCRAPES[60:]) for index in range(2)]
    found = report(node(*late, energy=1000 * HOUR))
    assert (energies(found), found["total"]["energy_joules"]) == ([None, None], 1000 * HOUR)
    assert energies(report(node(energy=500 * HOUR))) == [None, None]  # shared with another job
    assert report(node(), node(*late, name="b"))["total"]["energy_joules"] is None


def test_without_the_rules_nodes_are_not_compared_and_one_node_needs_none():
    found = report(node(), node(name="b"), compared=False)
    [note] = found["unchecked"]
    assert note.startswith("Could not compare the job's nodes")
    assert not report(node(), compared=False)["unchecked"]
    assert not report(node(), node(name="b"))["unchecked"]


def finding_on(one, began=START, **labels):
    for index, role in enumerate(["suspect", "affected"]):
        own = {"gpu": str(index), "role": role, "severity": "warning"} | labels
        one.events["start"].append(Series(Labels(own), [(t, began) for t in SCRAPES if t >= began]))
    return one


@pytest.mark.parametrize("cause", [{}, {"cause": "{of_a_later_version}"}])
@pytest.mark.parametrize("kind", get_args(Kind))
def test_every_kind_is_worded_whatever_its_cause(kind, cause):
    others = [node(name="b")] * (kind == "network_fault")
    [finding] = report(finding_on(node(), kind=kind, **cause), *others)["findings"]
    assert finding["kind"] == kind and "GPU" in finding["evidence"] and finding["advice"]


@pytest.mark.parametrize("kind", ["waiting", "hang"])
def test_a_port_is_blamed_only_for_a_job_that_spans_nodes(kind):
    faulty = finding_on(finding_on(node(), kind=kind), kind="network_fault", cause="port_flapping")
    for cause, downs in ("port_down", 3), ("port_flapping", 4):
        points = [(time, downs) for time in SCRAPES]
        faulty.events["ports"].append(Series(Labels(port="mlx5_3", cause=cause), points))
    assert "network_fault" not in str(alone := report(faulty)) and "mlx5_3" not in str(alone)
    both = report(faulty, node(name="b"))
    assert "mlx5_3 on a went down 4 times" in str(both["advice"])
    assert sorted(one["kind"] for one in both["findings"]) == sorted([kind, "network_fault"])


@pytest.mark.parametrize(("rank", "name"), [("2", "Rank 2 (GPU 0)"), ("", "The rank on GPU 0")])
def test_a_rank_is_named_without_a_pid(rank, name):
    found = report(finding_on(node(), kind="hang", host_cause="stopped", rank=rank))
    assert f"{name} is stopped" in found["advice"][0]["evidence"]
    assert [one["pid"] for one in found["findings"][0]["processes"]] == [None]


@pytest.mark.parametrize(("named_after", "left"), [(120, []), (1200, [(START, START + 1200)])])
def test_waiting_ends_where_a_suspect_on_another_node_explains_it(named_after, left):
    late = finding_on(node(name="b"), kind="straggler", began=START + named_after)
    found = report(finding_on(node(), kind="waiting", role="affected"), late)
    assert [(f["start"], f["end"]) for f in found["findings"] if f["kind"] == "waiting"] == left
    [advice] = [one for one in found["advice"] if one["kind"] == "slow_rank"]
    assert "GPUs 0, 1 on a" in advice["evidence"]
