"""`profile --trace` as a user runs it, with a stand-in for CUDA and one for nsys."""

import gzip
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support.daemon import GPUMOND, gpumond

pytestmark = pytest.mark.system

CUPY = """
import ctypes, sys, time, types
driver = ctypes.PyDLL("libcuda.so.1")  # it holds the GIL, as some of CUDA's callers do
cuda = types.SimpleNamespace(runtime=types.SimpleNamespace(runtimeGetVersion=lambda: 13000))
ADD, WARM, NCCL = b"_Z3addPfi", b"warm", b"ncclDevKernel_AllReduce"
def start():
    driver.cuInit(0)
    until = time.time() + 3
    while not driver.is_traced() and time.time() < until:  # as making a context takes time
        time.sleep(0.01)
    time.sleep(0.05)
def launch(name, times=1):
    for _ in range(times):
        driver.launch(name)
"""
TRAINING = """
import torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
compiled = torch.compile(lambda: optimizer.step(), backend="eager")
model(torch.ones(4)).sum().backward()
compiled()
trace = sys.modules["_gpumond_trace"]
trace.FIRST_SECONDS = trace.STRETCH_SECONDS = trace.GRID_SECONDS = 0.3
start()
launch(WARM, 9)
for batch in torch.utils.data.DataLoader(torch.ones(10**5, 4), num_workers=1):
    launch(ADD, 3)
    optimizer.step()
    time.sleep(0.01)
    if not trace._tracer._thread.is_alive():
        break
with torch._dynamo.config.patch(error_on_recompile=True):
    compiled()
"""
WAITING = """
import threading, torch
weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight], lr=0.1)
trace = sys.modules["_gpumond_trace"]
trace.FIRST_SECONDS = trace.STRETCH_SECONDS = trace.GRID_SECONDS = trace._CALL_SECONDS = 0.5
start()
def train():
    while trace._tracer._thread.is_alive():
        launch(ADD, 3)
        ctypes.CDLL("libcuda.so.1").synchronize(50_000)
        optimizer.step()
"""
IN_A_THREAD = "thread = threading.Thread(target=train); thread.start(); thread.join()"
PHASED = """
import gpumond
driver.cuInit(0)
for _ in range(5):
    launch(WARM)
    with gpumond.phase("forward"), gpumond.phase("inner"):
        launch(ADD, 2)
    time.sleep(0.01)
"""
COLLECTIVES = """
ctypes.c_int.in_dll(driver, "kernel_ns").value = 2 * 10**9
start()
launch(NCCL)
time.sleep(3)
"""
OWN_PROFILER = """
import torch
start()
launch(ADD)
with torch.profiler.profile() as own:
    assert not driver.is_traced()
    torch.ones(2).sum()
assert own.events()
"""
NSYS = """#!/bin/sh
[ "$1" = profile ] || exit 0
until [ "$1" = -o ]; do shift; done
echo export >"$2.sqlite"; shift 2; exec "$@"
"""


def python(code):
    return [sys.executable, "-c", f"from cupy import *\n{code}"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """They run at once, to save time."""
    root = tmp_path_factory.mktemp("trace")
    source = Path(__file__).parents[1] / "support/cupti.c"
    library = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", root / "libcuda.so.1"
    subprocess.run(["gcc", *library, source], check=True)
    (root / "nvidia/cu13/lib").mkdir(parents=True)
    (root / "nvidia/cu13/lib/libcupti.so.13").symlink_to(root / "libcuda.so.1")
    (root / "cupy.py").write_text(CUPY)
    (root / "nsys").write_text(NSYS)
    (root / "nsys").chmod(0o755)
    (root / "tmp").mkdir()
    short = python("start(); launch(ADD, 3000); sys.exit(3)")
    two = ["sh", "-c", 'RANK=0 "$@" & RANK=1 "$@"; wait', "sh", *short]
    cases = {
        "ranks": (["--trace", "--", *two], {}),
        "killed": (
            [
                "--trace",
                "--",
                *python("start(); launch(ADD, 9); import os; os.kill(os.getpid(), 9)"),
            ],
            {},
        ),
        "collectives": (["--trace", "--", *python(COLLECTIVES)], {}),
        "training": (["--trace", "--", *python(TRAINING)], {}),
        "waiting": (["--trace", "--", *python(WAITING + "train()")], {}),
        "thread": (["--trace", "--", *python(WAITING + IN_A_THREAD)], {}),
        "phase": (["--trace-phase", "forward", "--", *python(PHASED)], {}),
        "own": (["--trace", "--", *python(OWN_PROFILER)], {}),
        "refused": (["--trace", "--", *short], {"CUPTI_REFUSES": "1"}),
        "nsys": (["--trace", "--", "/bin/false"], {"PATH": str(root)}),
        "no-nsys": (["--trace", "--", "/bin/false"], {"PATH": str(root / "tmp")}),
    }
    common = os.environ | dict.fromkeys(("LD_LIBRARY_PATH", "PYTHONPATH"), str(root))
    common |= {"GPUMOND_DEMO": "healthy", "TMPDIR": str(root / "tmp")}
    started = {
        name: subprocess.Popen(
            [*GPUMOND, "profile", "--no-stacks", "-o", f"{name}-/", *words],
            cwd=root,
            env=common | more,
            stderr=subprocess.PIPE,
            text=True,
        )
        for name, (words, more) in cases.items()
    }
    said = {
        name: " ".join(run.communicate(timeout=120)[1].split()) for name, run in started.items()
    }
    assert not list(root.glob("tmp/gpumond-*"))
    return {name: (run.returncode, said[name], root / f"{name}-") for name, run in started.items()}


def reported(path):
    return json.loads(gpumond("report", "--json", path, check=True).stdout)


def events(folder):
    (path,) = folder.glob("*.json.gz")
    return json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]


def names(folder):
    return Counter(event["name"].partition("#")[0] for event in events(folder))


def test_a_short_program_is_traced_whole_on_every_rank(runs):
    _, said, folder = runs["ranks"]
    assert "Traced 6,000 kernels in 2 processes" in said
    assert [path.stat().st_mode & 0o777 for path in folder.glob("*-trace-rank*")] == [0o600] * 2
    for given in folder, *folder.glob("*.jsonl.gz"):
        (row,) = reported(given)["trace"]["kernels"]
        assert (row["name"], row["calls"]) == ("add(float*, int)", 6000)
        assert row["seconds"] == pytest.approx(6000 * 5e-6)


def test_the_summary_gives_the_verdict_that_only_the_traces_show(runs):
    _, said, folder = runs["collectives"]
    report = reported(folder)
    assert report["advice"][0]["kind"] == "communication"
    assert report["verdict"]["text"] in said
    assert report["advice"][0]["evidence"] in said


def test_training_gives_whole_steps_without_warm_up_and_torch_compile_is_undisturbed(runs):
    code, said, folder = runs["training"]
    assert code == 0, said
    assert "1 process: steady work" in said
    count = names(folder)
    assert count["add(float*, int)"] == 3 * count["ProfilerStep"] > 0
    assert count["enumerate(DataLoader)"] == count["ProfilerStep"]
    assert "warm" not in count


@pytest.mark.parametrize(("name", "keeps_ids"), [("waiting", True), ("thread", False)])
def test_no_kernel_is_lost_when_a_stretch_ends_within_a_call(runs, name, keeps_ids):
    code, said, folder = runs[name]
    assert code == 0, said
    kernels = [event["args"] for event in events(folder) if event["cat"] == "kernel"]
    assert len(kernels) == 3 * names(folder)["ProfilerStep"] > 0
    assert all(kernel["grid"] == [1, 2, 3] for kernel in kernels)
    ids = {kernel["correlation"] for kernel in kernels if "correlation" in kernel}
    assert len(ids) == len(kernels) * keeps_ids


def test_a_phase_has_its_own_launches_only(runs):
    assert names(runs["phase"][2]) == {
        "add(float*, int)": 10,
        "cudaLaunchKernel": 10,
        "ProfilerStep": 5,
    }


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("own", 0, "as it runs its own profiler"),
        ("refused", 3, "none, as cuptiActivityRegisterCallbacks failed with NO_PRIVILEGES"),
        ("killed", -9, "none, as it was killed"),
        ("no-nsys", 1, "without nsys, which is not in PATH"),
    ],
)
def test_what_stops_a_trace_is_said_and_leaves_the_program_alone(runs, name, code, words):
    assert runs[name][0] == code, runs[name][1]
    assert words in runs[name][1]


def test_a_compiled_program_runs_under_nsys(runs):
    code, said, folder = runs["nsys"]
    assert code == 1
    assert "Traced with nsys" in said
    assert "The summary leaves the traces out" in said  # this export is no database
    assert [path.read_text() for path in folder.glob("*-trace-nsys.sqlite")] == ["export\n"]
