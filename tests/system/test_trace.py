"""`profile --trace` as a user runs it, with PyTorch's real profiler and made-up kernels."""

import gzip
import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.support.daemon import GPUMOND, gpumond, wait_for

pytestmark = [pytest.mark.system, pytest.mark.alone]

# The profiler runs as on a GPU. As it finds no kernels here, its result is replaced.
KERNELS = """
import json, os, sys, threading, time, types, torch
ADD, WARM, NCCL = "add(float*, int)", "warm", "ncclDevKernel_AllReduce"
api, launched, calls = torch._C._autograd, [], []
enable, disable = api._enable_profiler, api._disable_profiler
def enabled(*arguments):
    enable(*arguments); launched.clear(); calls.append("start")
def disabled():
    disable(); calls.append("detach" if getenv(b"TEARDOWN_CUPTI") == b"1" else "stop")
    events = launched[:]
    ran = [types.SimpleNamespace(name=lambda e=e: e["name"], device_type=lambda: GPU)
           for e in events if e["cat"] == "kernel"]
    def save(path):
        with open(path, "w") as file:
            json.dump({"traceEvents": events, "baseTimeNanoseconds": BASE}, file)
    return types.SimpleNamespace(events=lambda: ran, save=save)
api._enable_profiler, api._disable_profiler = enabled, disabled
import ctypes
getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p
GPU, BASE, ids = api.DeviceType.CUDA, time.time_ns(), iter(range(1, 10**9))
trace = sys.modules.get("_gpumond_trace")
def start(seconds=None):
    if seconds:
        tracer = trace._helper("tracer")
        tracer.FIRST_SECONDS = tracer.STRETCH_SECONDS = tracer.GRID_SECONDS = seconds
    trace._helper("kineto")._threads = set  # there is no CUDA runtime to call
    for call, _ in torch.cuda._queued_calls:
        if call.__module__ == trace.__name__:
            call()
def is_tracing():
    return not trace._tracer._ended.is_set()
def launch(name, times=1, microseconds=5):
    for _ in range(times):
        call = {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "tid": 1, "dur": 0.001}
        call |= {"ts": (time.time_ns() - BASE) / 1000, "args": {"correlation": next(ids)}}
        args = call["args"] | {"device": 0, "stream": 7}
        kernel = {"cat": "kernel", "name": name, "dur": microseconds, "args": args}
        launched.extend([call, call | kernel])
"""
TRAINING = """
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
compiled = torch.compile(lambda: optimizer.step(), backend="eager")
model(torch.ones(4)).sum().backward()
compiled()
start(0.5)
launch(WARM, 9)
for batch in torch.utils.data.DataLoader(torch.ones(10**5, 4), num_workers=1):
    launch(ADD, 3)
    optimizer.step()
    time.sleep(0.01)
    if not is_tracing():
        break
with torch._dynamo.config.patch(error_on_recompile=True):
    compiled()
assert calls[-2:] == ["start", "detach"] and calls.count("detach") == 1
assert getenv(b"TEARDOWN_CUPTI") is getenv(b"KINETO_LOG_LEVEL") is None
with torch.profiler.profile() as own:
    torch.ones(2).sum()
assert own.events()
"""
SHORT = """
start()
launch(ADD, 3000)
for thread in threading.enumerate():
    if thread is not threading.current_thread():
        thread.join()
if not os.fork():
    sys.exit(7)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
sys.exit(3)
"""
PHASED = """
import gpumond
start()
for _ in range(5):
    launch(WARM)
    with gpumond.phase("forward"), gpumond.phase("inner"):
        launch(ADD, 2)
    time.sleep(0.01)
"""
COLLECTIVES = "start(); launch(NCCL, microseconds=2e6); time.sleep(3)"
DURING = """
start()
launch(ADD)
with torch.profiler.profile() as own:
    assert calls[-1] == "detach" and not is_tracing()
    torch.ones(2).sum()
assert own.events()
"""
BEFORE = """
with torch.profiler.profile() as own:
    start()
    torch.ones(2).sum()
assert own.events() and not calls
"""
LIBRARY = """
start()
launch(ADD)
ctypes.CDLL("./libclient.so")
assert calls[-1] == "detach"
"""
EARLY_LIBRARY = "import ctypes; ctypes.CDLL('./libclient.so')"
BUSY = """
start(0.2)
trace._helper("tracer").MAX_STRETCHES = 1
def work():
    while is_tracing():
        launch(ADD)
        time.sleep(0.01)
    assert "detach" not in calls
    ctypes.CDLL("./libclient.so")
    calls.append(calls[-1] + "ed when asked")
(thread := threading.Thread(target=work)).start()
thread.join()
assert calls[-1] == "detached when asked"
"""
MONITOR = """
start()
launch(ADD)
import contextlib, torch.profiler._cupti_monitor as monitor
assert is_tracing()  # PyTorch imports it for any optimizer
os.environ[monitor._LIBCUPTI_PATH_ENV] = "./libclient.so"
with contextlib.suppress(Exception):  # it has no CUPTI to go on with
    monitor.start_collection("monitor")
assert calls[-1] == "detach"
"""
NSYS = """#!/bin/sh
[ "$1" = profile ] || exit 0
until [ "$1" = -o ]; do shift; done
echo export >"$2.sqlite"; shift 2; "$@"
"""


def python(code, first=""):
    return [sys.executable, "-c", f"{first}\nfrom kernels import *\n{code}"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("trace")
    library = "gcc", "-shared", "-fPIC", "-xc", "-o", root / "libclient.so", "-"
    subprocess.run(library, input=b"void cuptiSubscribe(void) {}", check=True)
    (root / "kernels.py").write_text(KERNELS)
    (root / "arrays.py").write_text("if False: import cupy")
    (root / "nsys").write_text(NSYS)
    (root / "nsys").chmod(0o755)
    (root / "tmp").mkdir()
    return root


@pytest.fixture(scope="module")
def runs(root):
    """They run at once, to save time."""
    two = ["sh", "-c", 'RANK=0 "$@" & RANK=1 "$@"; code=$?; wait; exit $code', "sh"]
    nsys, no_nsys = {"PATH": f"{root}:/bin"}, {"PATH": str(root / "tmp")}
    programs = {
        "ranks": ([*two, *python(SHORT)], {}),
        "killed": (python("start(); launch(ADD, 9); os.kill(os.getpid(), 9)"), {}),
        "collectives": (python(COLLECTIVES), {}),
        "training": (python(TRAINING), {}),
        "before": (python(BEFORE), {}),
        "during": (python(DURING), {}),
        "library": (python(LIBRARY), {}),
        "early-library": (python("start(); assert not calls", EARLY_LIBRARY), {}),
        "busy": (python(BUSY), {}),
        "monitor": (python(MONITOR), {}),
        "under-nsys": (["/bin/false"], nsys | {"NSYS_PROFILING_SESSION_ID": "1"}),
        "own-nsys": (["nsys", "status"], nsys),
        "nsys": (["/bin/false"], nsys),
        "no-nsys": (["/bin/false"], no_nsys),
        "cupy": ([sys.executable, "arrays.py"], nsys),
        "cupy-no-nsys": ([sys.executable, "arrays.py"], no_nsys),
    }
    cases = {name: (["--trace", "--", *words], more) for name, (words, more) in programs.items()}
    cases["phase"] = ["--trace-phase", "forward", "--", *python(PHASED)], {}
    common = os.environ | {"GPUMOND_DEMO": "healthy", "TMPDIR": str(root / "tmp")}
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
        name: " ".join(run.communicate(timeout=240)[1].split()) for name, run in started.items()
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


def test_a_short_program_that_forks_and_joins_its_threads_is_traced_whole_on_every_rank(runs):
    code, said, folder = runs["ranks"]
    assert code == 3, said
    assert said.startswith("gpumond on ")  # the profiler has printed nothing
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


def test_a_phase_has_its_own_launches_only(runs):
    assert names(runs["phase"][2]) == {
        "add(float*, int)": 10,
        "cudaLaunchKernel": 10,
        "ProfilerStep": 5,
    }


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("before", 0, "none, as it runs its own profiler"),
        ("during", 0, "cut short, as it runs its own profiler"),
        ("library", 0, "cut short, as it has a profiler of its own in libclient.so"),
        ("early-library", 0, "none, as it has a profiler of its own in libclient.so"),
        ("monitor", 0, "cut short, as it has a profiler of its own in"),
        ("busy", 0, "stayed attached"),
        ("under-nsys", 1, "it has another profiler, by NSYS_PROFILING_SESSION_ID"),
        ("own-nsys", 0, "it has another profiler, by nsys"),
        ("cupy-no-nsys", 0, "For CuPy and other programs, install nsys"),
        ("killed", -9, "none, as it was killed"),
        ("no-nsys", 1, "without nsys, which is not in PATH"),
    ],
)
def test_what_stops_a_trace_is_said_and_leaves_the_program_alone(runs, name, code, words):
    assert runs[name][0] == code, runs[name][1]
    assert words in runs[name][1]


def test_kill_9_reaches_the_program_under_nsys(root, tmp_path):
    words = "profile", "--trace-nsys", "--", "sh", "-c", "echo started; exec sleep 100"
    variables = os.environ | {"PATH": f"{root}:/bin", "GPUMOND_DEMO": "healthy"}
    run = subprocess.Popen([*GPUMOND, *words], cwd=tmp_path, env=variables, stdout=subprocess.PIPE)
    assert run.stdout.readline() == b"started\n"
    wait_for(lambda: list(tmp_path.glob("*.gz")))
    run.kill()
    assert run.communicate(timeout=30)[0] == b""  # the program has closed its end


@pytest.mark.parametrize(("name", "expected"), [("nsys", 1), ("cupy", 0)])
def test_a_program_without_pytorch_runs_under_nsys(runs, name, expected):
    code, said, folder = runs[name]
    assert code == expected
    assert "Traced with nsys" in said
    assert "The summary leaves the traces out" in said  # this export is no database
    assert [path.read_text() for path in folder.glob("*-trace-nsys.sqlite")] == ["export\n"]
