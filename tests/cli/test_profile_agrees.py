"""`report` says what `profile` said, without the settings that `profile` had."""

import json

import pytest

from gpumond.cli.main import main
from gpumond.daemon import state_file
from gpumond.daemon.pacing import Clock
from gpumond.daemon.state import State
from tests.support.daemon import gpumond
from tests.support.standin import DRIVER, StandIn


@pytest.fixture
def nvml(tmp_path):
    return StandIn(tmp_path, gpus=3)


@pytest.fixture
def agreed(tmp_path, nvml, capsys):
    """Runs both commands, checks that they agree, and returns the summary's words."""

    def run(seconds, **variables):
        path = str(tmp_path / "run.jsonl.gz")
        env = nvml.env | variables
        done = gpumond("profile", "-o", path, "--", "sleep", str(seconds), env=env)
        summary = done.stderr.rpartition("gpumond on ")[2]  # a hang's alarm comes before it
        *lines, last = summary.partition(": ")[2].splitlines()
        assert last.startswith("For more")
        assert main(["report", path]) == 0
        printed = capsys.readouterr()
        assert not printed.err
        reported = printed.out.splitlines()
        assert lines[0] == reported[0]
        assert [line for line in lines if line not in reported] == []
        return " ".join(" ".join(lines).split())

    return run


@pytest.mark.slow
def test_a_healthy_run(agreed):
    assert "3 GPUs" in agreed(3, CUDA_VISIBLE_DEVICES="0,1,2")


@pytest.mark.slow
def test_a_hang_that_only_the_runs_own_threshold_shows(agreed, tmp_path, capsys):
    (config := tmp_path / "site.toml").write_text('[detect]\nhang-after = "10s"\n')
    assert "The job hung." in agreed(25, GPUMOND_DEMO="hang", GPUMOND_CONFIG=str(config))
    for flags, is_found in ([], True), (["--detect.hang-after=5m"], False):
        assert main(["analyze", str(tmp_path / "run.jsonl.gz"), "--json", *flags]) == 0
        findings = json.loads(capsys.readouterr().out)["findings"]
        assert any(finding["kind"] == "hang" for finding in findings) == is_found


@pytest.mark.slow
def test_a_driver_that_crashes_does_not_make_the_gpus_unused(agreed, nvml):
    nvml.set(DRIVER, crashes=1)
    summary = agreed(0)
    assert summary.startswith("No verdict")
    assert "could not be read" in summary


def test_a_pause_does_not_make_the_gpus_unused(agreed, tmp_path, capsys):
    clock = Clock()
    state_file.write(tmp_path, State(paused_until=clock() + 600), clock)
    summary = agreed(0, GPUMOND_STATE_DIR=str(tmp_path))
    assert summary.startswith("No verdict")
    assert "gpumond is paused" in summary
    assert main(["analyze", str(tmp_path / "run.jsonl.gz")]) == 0
    assert "gpumond is paused" in capsys.readouterr().out
