"""Logs in which a guess could pass for a fact, or one event for two."""

import json
from pathlib import Path

import pytest

from gpumond.cli.main import main
from gpumond.views.report.document import document
from tests.support.runs import kinds, play, report_of, source, summary_of

FOLDER = Path(__file__).parents[1] / "data"


@pytest.fixture
def report(capsys):
    def report(name, folder="guesses"):
        assert main(["report", str(FOLDER / folder / f"{name}.csv.gz"), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return report


def findings(report):
    return [(one["kind"], one["suspects"]) for one in report["findings"]]


def test_a_clock_that_falls_explains_the_low_power(report):
    result = report("clock-falls")
    assert findings(result) == [("throttled", [0])]
    assert "799 MHz after 2281" in result["findings"][0]["evidence"]
    assert result["total"]["waiting_seconds"] == 0


def test_the_first_minutes_of_a_hang_are_no_imbalance(report):
    result = report("hang-every-10s")
    assert (findings(result), kinds(result)) == ([("hang", [3])], ["hang"])


def test_an_imbalance_before_a_hang_ends_where_that_starts():
    waits = play("gpt-waiting-1", 300) + play("hang-spinning", 400)
    stalls = play("gpt-stalled-1", 300) + play("hang-asleep", 400)
    imbalance, hang = report_of(waits, waits, stalls, every=10)["findings"]
    assert (hang["kind"], imbalance["end"]) == ("hang", hang["start"])
    assert imbalance["waiting_ratio"] == pytest.approx(0.47, abs=0.1)


def test_a_hung_node_does_not_also_wait_for_one_that_works_on():
    hung = source(play("gpt-healthy", 200) + play("hang-spinning", 600), node="n1", every=10)
    working = source(play("gpt-healthy", 800), node="n2", every=10)
    assert kinds(document(summary_of(hung, working))) == ["hang"]


def test_spinning_that_is_no_hang_gets_its_true_reason(report):
    [reason] = report("spins-25-minutes")["unchecked"]
    assert "varies more than a hung card's" in reason


def test_a_slow_pace_is_no_gap(report):
    result = report("every-1000-s")
    assert (result["total"]["unknown_seconds"], result["total"]["seconds"]) == (0, 39000)


def test_a_gap_between_two_runs_is_told(report):
    [reason] = report("seven-minute-gap")["unchecked"]
    assert "no readings" in reason


def test_gpus_that_fall_idle_apart_have_their_own_spans(report):
    result = report("idle-span")
    assert findings(result) == [("idle_allocation", [3]), ("idle_allocation", [0, 1, 2])]


def test_a_hang_gives_the_power_of_the_work_alone(report):
    evidence = report("hang-never-ends", "cases")["findings"][-1]["evidence"]
    assert 560 < int(evidence.partition("after working at ")[2].split()[0]) < 620


def test_stray_kernels_do_not_make_a_pause_a_stall():
    stray = (play("hang-asleep", 9.8) + play("hang-asleep", 0.2, utilization_ratio=0.02)) * 20
    assert kinds(report_of(play("gpt-healthy", 100) + stray + play("gpt-healthy", 100))) == []
