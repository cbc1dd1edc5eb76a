"""status.json is from release 0.1's demo node, without its readings and links."""

import json
import types
from contextlib import closing
from pathlib import Path

import pytest

from gpumond.daemon import state_file
from gpumond.daemon.clock import Clock
from gpumond.daemon.control import Control
from gpumond.daemon.handover import hand_over
from gpumond.wording.findings import finding_json

STATUS = json.loads((Path(__file__).parents[1] / "data/release-0.1/status.json").read_text())


def handed_over(folder, **changes):
    answer = json.dumps(STATUS | {"source": "nvml"} | changes).encode()
    with closing(Control(folder, types.SimpleNamespace(status_json=lambda uid: answer))) as control:
        control.start()
        hand_over(folder)
    return state_file.read(folder, Clock())


def test_accounts_and_their_findings_outlast_the_upgrade(tmp_path):
    accounts = handed_over(tmp_path).accounts
    assert any(job["findings"] for job in STATUS["jobs"])
    for (usage, until), job in zip(accounts, STATUS["jobs"], strict=True):
        assert (usage.job.id, usage.start, until) == (job["job_id"], job["start"], STATUS["time"])
        assert [hold.gpu for hold in usage.job.holds] == [
            STATUS["gpus"][index]["uuid"] for index in job["gpus"]
        ]
        for name in usage.figures().keys() & job.keys():
            assert usage.figures()[name] == pytest.approx(job[name], abs=0.01)
        for ours, theirs in zip(usage.findings, job["findings"], strict=True):
            kept = finding_json(ours, STATUS["node"])
            assert {key: kept[key] for key in theirs} == theirs | {"end": STATUS["time"]}


def test_time_that_was_never_read_stays_unknown_and_a_pause_goes_on(tmp_path):
    unread = dict.fromkeys(["working_seconds", "waiting_seconds", "idle_seconds", "energy_joules"])
    job = STATUS["jobs"][0] | unread
    state = handed_over(tmp_path, jobs=[job], paused_until=5e9)
    figures = state.accounts[0].usage.figures()
    assert {name: figures[name] for name in unread} == unread
    assert figures["unknown_seconds"] == pytest.approx(job["allocated_seconds"], abs=0.01)
    assert state.paused_until == 5e9


@pytest.mark.parametrize("changes", [{"version": "0.2.0"}, {"source": "demo"}])
def test_nothing_is_taken_from_a_later_or_a_simulated_daemon(tmp_path, changes):
    assert handed_over(tmp_path, **changes) is None
