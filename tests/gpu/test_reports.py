"""Profiles real training runs, each with one known flaw or none, and reads their reports.

Set GPUMOND_TEST_KEEP to a folder to keep the recordings and the traces.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.averages import assert_tables_agree

pytestmark = pytest.mark.gpu

WORKLOADS = Path(__file__).with_name("workloads.py")
ADVICE = {
    "healthy": ([], "was found: once started, the GPU"),
    "starved": (["input_pipeline"], "The input pipeline starves the GPUs"),
    "copies": (["host_copies"], "copies dominate"),
    "fp32": (["tensor_cores"], "Tensor cores go unused"),
}


def gpumond(*words, cwd):
    done = subprocess.run(
        [sys.executable, "-m", "gpumond", *map(str, words)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module", params=ADVICE)
def run(request, tmp_path_factory):
    name = request.param
    folder = tmp_path_factory.mktemp(name)
    program = [sys.executable, WORKLOADS, name, "--seconds", 14, "--trace", f"{name}.json.gz"]
    done = gpumond("profile", "--", *program, cwd=folder)
    (recording,) = folder.glob("gpumond-*.jsonl*")
    recording.rename(folder / f"{name}.jsonl.gz")
    (folder / f"{name}.txt").write_text(done.stdout + done.stderr)
    if keep := os.environ.get("GPUMOND_TEST_KEEP"):
        shutil.copytree(folder, keep, dirs_exist_ok=True)
    return name, folder, done.stderr


def report(run, *flags):
    name, folder, _ = run
    return json.loads(gpumond("report", f"{name}.jsonl.gz", "--json", *flags, cwd=folder).stdout)


def test_profile_ends_with_the_right_verdict(run):
    name, _, printed = run
    assert ADVICE[name][1] in printed


def test_the_recording_alone_gives_the_right_advice(run):
    assert [advice["kind"] for advice in report(run)["advice"]] == ADVICE[run[0]][0]


def test_a_trace_names_the_loader_and_gives_pytorchs_own_figures(run):
    name, folder, _ = run
    traced = report(run, "--kernels", f"{name}.json.gz")
    expected = ["input_pipeline"] if name == "starved" else ADVICE[name][0]
    assert [advice["kind"] for advice in traced["advice"]] == expected
    assert_tables_agree(traced["trace"], json.loads((folder / f"{name}.averages.json").read_text()))
