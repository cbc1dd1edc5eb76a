"""The program that pip has installed, with its pages, run away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import Daemon, wait_for
from tests.support.prometheus import DEPLOY
from tests.support.standin import StandIn

pytestmark = pytest.mark.system

PROGRAM = os.environ.get("GPUMOND_TEST_PROGRAM") or Path(sys.executable).with_name("gpumond")


def test_it_serves_profiles_and_reports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = StandIn(tmp_path).env
    with Daemon(tmp_path, env=env, command=[PROGRAM]) as daemon:
        wait_for(lambda: daemon.value("gpumond_gpu_power_watts", gpu="1") == 571.5)
        assert [daemon.get(path)[0] for path in ("/", "/static/page.js")] == [200, 200]
    for words in "profile -o run.jsonl.gz -- sleep 2", "report run.jsonl.gz --html run.html":
        subprocess.run([PROGRAM, *words.split()], env=env, check=True)
    assert 'id="plotly">H4sI' in Path("run.html").read_text()


def test_it_has_the_rules_template(tmp_path):
    command = PROGRAM, "rules", "--config", os.devnull
    rules = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert rules == (DEPLOY / "prometheus/recording.yml").read_text()
