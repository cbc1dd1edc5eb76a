"""Ten steps, each with a kernel from the main thread and one from autograd's, as raw records."""

import json
import struct

import pytest

from gpumond.cli.main import main
from gpumond.profile.records import chrome_trace

STEP, STUCK = 10**6, 999  # nanoseconds; a correlation id
LAUNCH, GET_DEVICE, GRAPH, CAPTURE = 1, 2, 3, 4
CALLS = "cudaLaunchKernel", "cudaGetDevice", "cudaGraphLaunch", "cudaStreamBeginCapture"
FACTS = {
    "sizes": {"5": 40, "10": 112},
    "kernels": {"1": "forward", "2": "backward"},
    "calls": {f"5 {number}": name for number, name in enumerate(CALLS, 1)},
    "steps": [n * STEP for n in range(1, 12)],
    "ended": 12 * STEP,
    "stretch": "steady",
    "loads": [],
    "clock": 0,
    "pid": 1,
    "rank": None,
    "major": 9,
}
STARTS = [n * STEP + 1000 for n in range(12)]  # the first and the last are of no whole step


def call(start, correlation, name=LAUNCH, finished=True):
    return struct.pack("<IIQQ4xII4x", 5, name, start, (start + 50) * finished, 1, correlation)


def kernel(start, correlation, name=2):
    return struct.pack("<I12xQQ60xI8xQ", 10, start + 100, start + 200, correlation, name)


def convert(*backward):
    forward = (call(at, n) + kernel(at, n, 1) for n, at in enumerate(STARTS, 1))
    pieces, kernels, missing = chrome_trace(FACTS, b"".join([*forward, *backward]), "node")
    return "".join(pieces), kernels, missing


@pytest.mark.parametrize(
    "calls",
    [
        [call(at, STUCK) for at in STARTS],
        [call(1, STUCK, GET_DEVICE, finished=False), *(call(at, STUCK) for at in STARTS)],
        [call(1, STUCK, GET_DEVICE)],
        [],
    ],
    ids=["all calls", "after an unfinished call", "one call", "no call"],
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
