"""What drains a node and what never does, through `check` and the scripts around it."""

import argparse
import os
import shlex
import subprocess
import time
from pathlib import Path

import pytest

from gpumond.daemon import layers
from gpumond.daemon.config import Config
from gpumond.detect.hardware.settings import Expectations
from gpumond.health import check as health
from gpumond.health.draining import OPTIONAL_DRAINS, drains, supersedes
from gpumond.health.node_status import NodeStatus
from gpumond.health.problems import Context, Level, Problem, problems
from tests.cli.test_check import slurm  # noqa: F401
from tests.support.daemon import GPUMOND
from tests.support.slurm_node import write
from tests.support.standin import DRIVER, GPU_LOST, NO_PERMISSION, VERSION_MISMATCH

SCRIPTS = Path(__file__).parents[2] / "deploy/slurm"
NOT_LOADED = 9


@pytest.fixture
def node(slurm):  # noqa: F811
    write(slurm.proc / "uptime", "9000.0 1.0\n")
    return slurm


def reason(node):
    return next((call.partition("reason=")[2] for call in node.calls() if "update" in call), None)


@pytest.mark.parametrize(
    ("error", "uptime", "expected", "job", "code"),
    [
        (NOT_LOADED, 9000, 2, "", 2),
        (VERSION_MISMATCH, 9000, 2, "", 2),
        (NOT_LOADED, 590, 2, "", 3),
        (NOT_LOADED, 9000, 0, "", 3),
        (NOT_LOADED, 9000, 2, "7", 3),
        (NO_PERMISSION, 9000, 2, "", 3),
    ],
)
def test_a_driver_that_is_down(call, nvml, node, monkeypatch, error, uptime, expected, job, code):
    nvml.set(DRIVER, error=error)
    write(node.proc / "uptime", f"{uptime}.0 1.0\n")
    monkeypatch.setenv("SLURM_JOB_ID", job)
    assert call("check", "--drain", "--expect-gpus", expected).code == code
    assert (reason(node) or "").startswith("gpumond: NVIDIA driver: ") == (code == 2)


def test_the_daemons_expectation_counts_but_not_in_a_pause(start, node, monkeypatch):
    def code():
        status = rig.store.status() | {"time": time.time()}
        monkeypatch.setattr(health, "read_status", lambda *_: NodeStatus(status, "daemon"))
        return health.check(config, False, ())[0][0].level

    config = layers.load(Config, argparse.Namespace())
    down = lambda nvml: nvml.set(DRIVER, error=NOT_LOADED)  # noqa: E731
    rig = start(Config(expect=Expectations(gpus=2)), before=down)
    assert code() == 2
    rig.pipeline.pause(600)
    rig.advance(2)
    assert code() == 3


def test_a_driver_that_crashes_has_five_minutes(start):
    def is_due():
        status = rig.store.status()
        context = Context(status["time"], True, expected_gpus=2, booted=True)
        return bool(problems(status, context)[0].drain_reason)

    rig = start(before=lambda nvml: nvml.set(DRIVER, crashes=1))
    assert rig.store.status()["nvml"]["fault"] == "silent" and not is_due()
    rig.pipeline.clock.skew += 300
    rig.advance(2)
    assert is_due()


@pytest.mark.parametrize(
    ("dark", "uptime", "expected", "is_due"),
    [
        ((0, 1), 9000, 2, True),
        ((0, 1), 60, 2, False),
        ((0, 1), 9000, 0, False),
        ((1,), 9000, 2, False),
    ],
)
def test_every_nvlink_down(call, nvml, node, dark, uptime, expected, is_due):
    write(node.proc / "uptime", f"{uptime}.0 1.0\n")
    for index in dark:
        nvml.set(index, links_down=0b1111)
    call("check", "--drain", "--expect-gpus", expected)
    assert (reason(node) or "").startswith("gpumond: GPUs 0, 1 all_links_down") == is_due


def test_a_check_inside_a_job_never_drains(call, nvml, node, monkeypatch):
    nvml.set(1, remap_failed=1)
    found = health.check(layers.load(Config, argparse.Namespace()), False, ())[0]
    assert found[0].drain_reason
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    call("check", "--drain")
    assert reason(node) is None


@pytest.mark.parametrize(
    ("flags", "variables", "config", "named"),
    [
        ("--drain --drain-on nvlink,ecc", {}, "", "'nvlink'"),
        ("--drain-on --drain", {}, "", "--drain-on"),
        ("--drain --expect-gpus two", {}, "", "--expect-gpus"),
        ("--drain --drainon ecc", {}, "", "--drainon"),
        ("--drian", {}, "", "--drian"),
        ("", {"GPUMOND_DRAIN": "ture"}, "", "'ture'"),
        ("", {"GPUMOND_DRIAN": "true"}, "", "GPUMOND_DRIAN"),
        ("--drain", {"GPUMOND_EXPECT_GPUS": "8x"}, "", "GPUMOND_EXPECT_GPUS"),
        ("--drain", {}, "[expect]\ngpu = 2", "did you mean expect.gpus"),
        ("--drain", {}, "[xid]\nwarn = ['l09']", "xid.warn"),
        ("--drain", {}, "[expect", "not valid TOML"),
    ],
)
def test_a_typo_is_reported_and_a_lost_gpu_still_drains(
    call, nvml, node, monkeypatch, tmp_path, flags, variables, config, named
):
    write(tmp_path / "config.toml", config)
    for name, value in (variables | {"GPUMOND_CONFIG": str(tmp_path / "config.toml")}).items():
        monkeypatch.setenv(name, value)
    nvml.set(1, error=GPU_LOST)
    done = call("check", *flags.split())
    assert done.code == 2 and named in done.out and named in done.err
    assert reason(node).startswith("gpumond: GPU 1 lost")


@pytest.mark.parametrize("flag", ["--drain=flase", "--drain=disable", "--no-drain", "--nodrain"])
def test_a_misspelt_refusal_drains_nothing(call, nvml, node, flag):
    nvml.set(1, error=GPU_LOST)
    assert call("check", flag).code == 2 and reason(node) is None


def test_the_words_beside_a_typo_still_count(call, nvml, node):
    nvml.set(1, remap_pending=1)
    assert call("check", "--drain", "--drain-on=eccc,remap_pending").code == 3
    assert reason(node).startswith("gpumond: GPU 1 remap_pending")


@pytest.mark.parametrize(
    ("kind", "cause", "is_due"),
    [
        ("gpu_fault", "xid_of_job", False),
        ("sensor_fault", "stuck_gauge", False),
        ("throttled", "low_clock", False),
        ("throttled", "thermal", True),
        ("throttled", "hot_idle", True),
        ("stray_process", "no_job", False),
        ("stray_process", "held_memory", True),
        ("network_fault", "port_flapping", True),
        ("network_fault", "port_unreadable", False),
    ],
)
def test_what_drain_on_can_add(kind, cause, is_due):
    assert drains({"kind": kind, "cause": cause}, {"gpus": []}, OPTIONAL_DRAINS, True) == is_due


@pytest.mark.parametrize(
    ("old", "is_replaced"),
    [
        ("gpumond: GPU 1 remap_pending: GPU 1 has a bad row. [root@2026-01-01T00:00:00]", True),
        ("gpumond: GPUs 0-2, 5 nvlink_degraded: Links are down.", True),
        ("gpumond: GPU 3 xid_reset: GPU 3 reported XID 119.", False),
        ("gpumond: GPU 1 lost: GPU 1 is gone.", False),
        ("gpumond: GPU missing: 7 of 8 GPUs found", False),
        ("gpumond: network_fault: mlx5_3 is down.", True),
        ("gpumond: upgrade, ask Ann", False),
        ("GPU 1 remap_pending: ticket 12", False),
    ],
)
def test_only_our_own_reason_for_a_lesser_fault_is_replaced(old, is_replaced):
    assert supersedes("xid_reset", old) == is_replaced


def test_the_gravest_fault_leads_the_reason_whatever_the_texts_say():
    lesser = Problem(Level.CRITICAL, "", "GPU 0 lost: only its text", "network_fault")
    graver = Problem(Level.WARNING, "", "any words", "remap_pending")
    found = [Problem(Level.CRITICAL, "no answer"), lesser, graver]
    assert health.why_drain(found) == ("remap_pending", "any words; GPU 0 lost: only its text")
    assert health.why_drain(found[:1]) == health.why_drain([]) == ("", "")


@pytest.fixture
def healthcheck(tmp_path, nvml, node, monkeypatch):
    """The script, with its /etc in `tmp_path` and a system log that is a file."""
    text = (SCRIPTS / "gpumond-healthcheck").read_text().replace("=/etc/", f"={tmp_path}/etc/")
    programs = {
        "healthcheck": text,
        "gpumond": f'#!/bin/sh\nexec {shlex.join(map(str, GPUMOND))} "$@"\n',
        "logger": f'#!/bin/sh\necho "$@" >>{tmp_path}/syslog\n',
    }
    for name, text in programs.items():
        write(tmp_path / "tools" / name, text)
        (tmp_path / "tools" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/tools:{os.environ['PATH']}")
    monkeypatch.setenv("GPUMOND_STATE_DIR", str(tmp_path))
    return tmp_path / "tools/healthcheck"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('GPUMOND_DRAIN_ON="ecc\nGPUMOND_DRAIN=true  # on\n', "has a mistake"),
        ("GPUMOND_DRAIN = true\n", "GPUMOND_DRAIN = true"),
        ("GPUMOND_DRAIN_ON=ecc, ecc_rate\nGPUMOND_DRAIN=true\n", "not found"),
        ("GPUMOND_DRAIN=true\r\n", "expected true or false"),
    ],
)
def test_a_mistake_in_the_scripts_file(healthcheck, nvml, node, tmp_path, text, named):
    write(tmp_path / "etc/default/gpumond", text)
    subprocess.run(healthcheck, capture_output=True)
    assert named in (tmp_path / "syslog").read_text() and reason(node) is None
    nvml.set(1, error=GPU_LOST)
    assert subprocess.run(healthcheck, capture_output=True).returncode == 2
    assert reason(node).startswith("gpumond: GPU 1 lost")


@pytest.mark.slow
def test_the_script_reads_the_services_configuration(healthcheck, node, tmp_path):
    write(tmp_path / "etc/gpumond/config.toml", "expect.gpus = 3")
    assert subprocess.run([healthcheck, "--drain"], capture_output=True).returncode == 2
    assert reason(node).startswith("gpumond: GPU missing")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slots", "outcome"),
    [
        ({}, "0 resume"),
        ({"remap_pending": 1}, "0 resume"),
        ({"pids": [os.getpid()]}, "0 resume"),
        ({"error": NO_PERMISSION}, "0 :"),
        ({"links_down": 0b1111}, "0 :"),
        ({"error": GPU_LOST}, "died check_gpumond: GPU 1 lost"),
    ],
)
def test_the_check_for_nhc(healthcheck, nvml, node, tmp_path, slots, outcome):
    """With stand-ins for the two functions of NHC that it calls."""
    write(tmp_path / "etc/default/gpumond", "GPUMOND_DRAIN=true\n")
    nvml.set(1, **slots)
    script = f"""die() {{ echo "died $2"; }}; log() {{ :; }}; . {SCRIPTS}/gpumond.nhc
        ONLINE_NODE=resume GPUMOND_HEALTHCHECK={healthcheck}
        check_gpumond --expect-gpus 2; echo $? $ONLINE_NODE"""
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    assert done.stdout.startswith(outcome) and reason(node) is None
