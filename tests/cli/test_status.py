"""`status` and `nvlink`, with a daemon and without."""

import json
import os
import subprocess
import sys

import pytest

from gpumond.daemon import client
from gpumond.export.text import node
from gpumond.model.split import TimeSplit
from tests.support.daemon import Daemon
from tests.support.standin import DRIVER, DRIVER_NOT_LOADED, uuid


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("demo"), "--demo") as daemon:
        yield daemon


def test_the_table_has_jobs_and_findings_and_says_that_it_is_simulated(call, demo):
    code, out, _ = call("status", state_dir=demo.state_dir)
    text = " ".join(out.split())
    assert code == 0 and "SIMULATED" in out.split("\n")[0] and "blocked on storage" in text
    assert "4242 (demo1)" in out and "free" in out and "for rank 2 (GPU 2, pid 424202)" in text
    assert "SIMULATED" in call("nvlink", state_dir=demo.state_dir).out


def test_status_from_a_daemon_loads_none_of_the_daemons_libraries(demo):
    command = [sys.executable, "-X", "importtime", "-m", "gpumond", "status"]
    done = subprocess.run([*command, "--state-dir", demo.state_dir], capture_output=True, text=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.split("\n")}
    assert "gpumond.export.text.node" in loaded
    assert not loaded & {"apscheduler", "structlog", "prometheus_client", "pynvml", "jinja2"}
    assert "gpumond.views.report.document" not in loaded


def test_the_epilogs_summary(call, demo):
    out = call("status", "--job", "4242", state_dir=demo.state_dir).out
    assert "GPUs 0-3" in out and "% waiting" in out and "Energy:" in out
    assert call("status", "--job", "1", state_dir=demo.state_dir).code == 2


@pytest.mark.parametrize(("context", "share"), [("epilog_slurmd", "25%"), ("", "100%")])
def test_only_an_epilog_waits_for_the_jobs_last_seconds(call, demo, monkeypatch, context, share):
    status = demo.status()
    running = status["jobs"][0] | TimeSplit(working=2).as_json()
    ended = running | TimeSplit(working=2, idle=6).as_json() | {"end": status["time"]}
    answers = (status | {"jobs": [job]} for job in (running, ended))
    monkeypatch.setattr("gpumond.stacks.epilog.tell_daemon", lambda *_: next(answers))
    monkeypatch.setenv("SLURM_SCRIPT_CONTEXT", context)
    assert f"{share} working" in call("status", "--job", running["job_id"]).out


def test_names_cannot_steer_a_terminal(demo):
    status = json.loads(json.dumps(demo.status()).replace("demo1", r"\u001b[2J\nforged"))
    for text in node.overview(status), node.facts(status):
        assert "\x1b" not in text and "\nforged" not in text and "forged" in text


@pytest.mark.parametrize("name", ["1", "1b:00.0", "00000000:1B:00.0", uuid(1)])
def test_with_no_daemon_a_gpu_is_chosen_by_any_of_its_names(call, nvml, name):
    [gpu] = json.loads(call("status", "--json", "-i", name).out)["gpus"]
    assert gpu["uuid"] == uuid(1)


def test_a_single_poll_does_not_claim_no_findings(call, nvml):
    out = call("status").out
    assert "No daemon runs" in out and "No findings" not in out
    [sentence] = json.loads(call("status", "--json", "-i", 1).out)["unchecked"]
    assert f"unchecked {sentence}" in call("status", "-q").out.split("\n")


def test_a_daemon_that_has_yet_to_find_the_job_is_not_called_absent(call, demo, nvml, monkeypatch):
    status = demo.status() | {"source": "nvml"}
    monkeypatch.setattr(client, "ask_daemon", lambda *_: status)
    monkeypatch.setattr(client, "own_job", lambda: "77")
    [sentence] = json.loads(call("status", "--json").out)["unchecked"]
    assert "no GPU of this job yet" in sentence


def test_facts_can_be_grepped(call, nvml):
    nvml.set(1, pids=[os.getpid()])
    lines = call("status", "-q").out.split("\n")
    assert {"gpu 0 power_watts 571.5", f"gpu 1 processes 0 pid {os.getpid()}"} <= set(lines)


def test_no_driver_is_an_error_and_never_the_demo(call, nvml):
    nvml.set(DRIVER, error=DRIVER_NOT_LOADED)
    assert call("status") == (1, "", "gpumond: no readings: the NVIDIA driver is not loaded\n")


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        ("-s", "Link 0: 26.562 GB/s"),
        ("-c", "Link 0: Peer Access: true"),
        ("-p", "Link 0: 00000000:05:00.0"),
        ("-R", "Link 0: Remote Device 00000000:05:00.0: Link 32 (switch)"),
        ("-e", "Link 0: CRC Errors: 9"),
        ("-ec", "NVML has no public per-lane counters"),
        ("-gt d", "Link 0: Data Rx: 2000 KiB"),
        ("-gt r", "Link 0: Raw Tx: 3000 KiB"),
    ],
)
def test_nvlink_has_nvidia_smis_options(call, nvml, flags, line):
    nvml.set(1, link_errors=9)
    code, out, _ = call("nvlink", "-i", 1, "-l", 0, *flags.split())
    assert code == 0 and line in out and "GPU 0" not in out and "Link 1" not in out


def test_nvlink_measures_rates_with_no_daemon(call, nvml):
    nvml.set(0, link_kib_a_second=5 * 2**20, links_down=0b10)
    out = call("nvlink", "-i", 0).out
    assert "Link 1: <inactive>" in out and "GiB/s, Rx " in out


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("status -i 7", "'7'"),
        ("status --watch soon", "--watch"),
        ("nvlink -s -l 9", "no link 9"),
        ("pause", "no gpumond daemon"),
        ("run --intervall 1s", "--intervall"),
    ],
)
def test_a_mistake_gets_one_line(call, nvml, words, named):
    code, _, err = call(*words.split())
    assert code == 2 and named in err and err.count("\n") == 1
