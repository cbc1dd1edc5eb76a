"""Ten steps, each with a kernel from the main thread and one from autograd's."""

import json

import pytest

from gpumond.cli.main import main
from gpumond.profile.records import chrome_trace

STEP, STUCK = 10**6, 999  # nanoseconds; a correlation id
LAUNCH, GET_DEVICE = "cudaLaunchKernel", "cudaGetDevice"
GRAPH, CAPTURE = "cudaGraphLaunch", "cudaStreamBeginCapture"
FACTS = {
    "steps": [n * STEP for n in range(1, 12)],
    "ended": 12 * STEP,
    "stretch": "steady",
    "loads": [],
    "pid": 1,
    "rank": None,
}
STARTS = [n * STEP + 1000 for n in range(12)]  # the first and the last are of no whole step


def call(start, correlation, name=LAUNCH):
    event = {"cat": "cuda_runtime", "name": name, "ts": start / 1000, "dur": 0.05, "tid": 1}
    return event | {"args": {"correlation": correlation}}


def kernel(start, correlation, name="backward"):
    event = call(start + 100, correlation, name) | {"cat": "kernel"}
    return event | {"args": {"correlation": correlation, "device": 0, "stream": 7}}


def convert(*backward, finished=12):
    calls = [call(at, n) for n, at in enumerate(STARTS, 1)]
    forward = [kernel(at, n, "forward") for n, at in enumerate(STARTS[:finished], 1)]
    text = json.dumps({"traceEvents": [*calls, *forward, *backward]})
    pieces, kernels, missing = chrome_trace(FACTS, iter([text]), "node")
    return "".join(pieces), kernels, missing


def test_steps_that_the_gpu_had_not_finished_are_left_out():
    text, kernels, missing = convert(finished=6)
    assert (text.count("ProfilerStep"), kernels, missing) == (5, 5, 0)


@pytest.mark.parametrize(
    "calls",
    [
        [call(at, STUCK) for at in STARTS],
        [call(1, STUCK, GET_DEVICE)],
        [],
    ],
    ids=["all calls", "one call", "no call"],
)
def test_a_stuck_id_loses_no_kernel(calls):
    assert convert(*calls, *(kernel(at, STUCK) for at in STARTS))[1:] == (20, 0)


def test_a_graphs_kernels_count_for_the_step_that_launched_them():
    late = [kernel(at + 12 * STEP, 100) for at in STARTS[:3]]
    text, kernels, _ = convert(call(STARTS[5], 100, GRAPH), *late)
    assert kernels == 13
    assert sum(e["args"].get("correlation") == 100 for e in json.loads(text)["traceEvents"]) == 4


def test_launches_with_no_kernel_are_counted_and_the_report_says_so(tmp_path, capsys):
    lost = [call(at, n) for n, at in enumerate(STARTS, 100)]
    text, kernels, missing = convert(*lost)
    assert (kernels, missing) == (10, 10)
    (tmp_path / "trace.json").write_text(text)
    assert main(["report", str(tmp_path / "trace.json")]) == 0
    assert "lacks the kernels of 10 launches" in " ".join("".join(capsys.readouterr()).split())
    assert convert(*lost, call(STARTS[1], 200, CAPTURE))[2] == 0
