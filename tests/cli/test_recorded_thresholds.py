"""A recording is judged by the thresholds that `profile` judged it by."""

import json

import pytest

from gpumond.cli.main import main
from gpumond.daemon.layers import numbers_of
from gpumond.detect.thresholds import Thresholds
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation, Hold, Job
from gpumond.model.snapshot import Frame, Origin
from tests.support.runs import START, record

# The GPU is idle for two minutes, which only a short idle-after makes a finding.
SHORT, DEFAULT = numbers_of(Thresholds(idle_after=30)), numbers_of(Thresholds())
IDLE = {"utilization_ratio": 0, "power_watts": 70, "memory_used_bytes": 0}


@pytest.fixture
def recording(tmp_path):
    def write(thresholds, node="n1", start=START):
        card = Card(0, f"GPU-{node}")
        allocation = Allocation((Job("7", (Hold(card.key),), source="scontrol"),))
        times = range(start, start + 120, 2)
        run = (Frame(time, (Gpu(card, IDLE, time, processes=()),), allocation) for time in times)
        origin = Origin(node, "train.py", thresholds=thresholds)
        return record(tmp_path / f"{node}-{start}.jsonl.gz", origin, run)

    return write


@pytest.fixture
def run(capsys):
    def run(*words):
        assert main([*map(str, words), "--json"]) == 0
        printed = capsys.readouterr()
        notes = [line.partition("note: ")[2] for line in printed.err.splitlines()]
        return json.loads(printed.out), notes

    return run


@pytest.fixture(params=["report", "analyze"])
def judge(request, run):
    def judge(*words):
        result, notes = run(request.param, *words)
        return is_idle(result), notes

    return judge


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "site.toml").write_text('[detect]\nidle-after = "1h"\n')
    return path


def is_idle(result):
    return any(finding["kind"] == "idle_allocation" for finding in result["findings"])


def test_the_recorded_thresholds_count(judge, recording):
    assert judge(recording(SHORT)) == (True, [])
    assert judge(recording(DEFAULT)) == (False, [])


@pytest.mark.parametrize("variable", ["GPUMOND_CONFIG", "GPUMOND_DETECT_IDLE_AFTER"])
def test_the_environment_does_not_override_them(judge, recording, config, monkeypatch, variable):
    monkeypatch.setenv(variable, str(config) if variable == "GPUMOND_CONFIG" else "1h")
    note = "as it was recorded; to use your environment's 3600, give --detect.idle-after"
    assert judge(recording(SHORT)) == (True, [f"judged with detect.idle-after = 30, {note}"])


def test_a_flag_or_a_named_file_overrides_what_it_names(judge, recording, config):
    note = "judged with detect.idle-after = 3600, as you asked; it was recorded with 30"
    assert judge(recording(SHORT), "--detect.idle-after=1h") == (False, [note])
    assert judge(recording(SHORT), "--config", config) == (False, [note])
    assert judge(recording(SHORT), "--detect.pause=2m") == (True, [])


def test_a_recording_without_thresholds_takes_this_machines(judge, recording, monkeypatch):
    monkeypatch.setenv("GPUMOND_DETECT_IDLE_AFTER", "30s")
    assert judge(recording({})) == (True, [])


def test_unknown_thresholds_are_ignored_and_missing_ones_have_their_default(judge, recording):
    assert judge(recording({"idle-after": 30, "new": ["kind"]})) == (True, [])
    assert judge(recording({"pause": 30})) == (False, [])


@pytest.mark.parametrize("value", [1, -30, float("nan"), 10**400, "30s", None, True], ids=range(7))
def test_an_invalid_threshold_has_its_default_and_a_note(judge, recording, value):
    note = "judged with detect.idle-after = 1080, since the recorded value is not a valid one"
    assert judge(recording({"idle-after": value})) == (False, [note])


def test_the_files_of_a_run_are_judged_by_the_most_common_value(run, recording):
    files = recording(DEFAULT, "n1"), recording(SHORT, "n2"), recording(SHORT, "n3")
    result, notes = run("report", *files)
    assert [finding["node"] for finding in result["findings"]] == ["n1", "n2", "n3"]
    assert notes == [
        "judged with detect.idle-after = 30, like the other files; it was recorded with 1080"
    ]


def test_separate_runs_keep_their_own(run, recording):
    result, notes = run("report", recording(DEFAULT), recording(SHORT, start=START + 3600))
    assert (list(map(is_idle, result["runs"])), notes) == ([False, True], [])


@pytest.mark.parametrize("as_folder", [False, True])
def test_a_comparison_judges_both_runs_as_the_first(run, recording, tmp_path, as_folder):
    files = recording(SHORT), recording(DEFAULT, start=START + 3600)
    result, notes = run("report", "--compare", *([tmp_path] if as_folder else files))
    assert is_idle(result["before"])
    assert is_idle(result["after"])
    assert len(notes) == 1
