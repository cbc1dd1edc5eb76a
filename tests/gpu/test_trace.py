"""`profile --trace` of unchanged programs, against PyTorch's profiler in a run of its own."""

import json
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import mean

import pytest

from tests.support.daemon import free_port

pytestmark = pytest.mark.gpu

TRACED = Path(__file__).with_name("traced.py")
SLOW_LOADER = TRACED.with_name("slow_loader.py")
PEER_STEPS = 20
COMPILED = """
__global__ void add(float *x) { x[threadIdx.x] += 1; }
int main() {
    float *x;
    cudaMalloc(&x, 1024);
    for (int i = 0; i < 500; i++) add<<<1, 256>>>(x);
    return cudaDeviceSynchronize();
}
"""


def python(*words, cwd):
    done = subprocess.run(
        [sys.executable, *map(str, words)], cwd=cwd, capture_output=True, text=True, timeout=90
    )
    assert done.returncode == 0, done.stderr
    return done


def trace(*program, cwd, start=(sys.executable,)):
    """What `profile` said, and the report."""
    profile = "-m", "gpumond", "profile", "-o", "out/", "--trace", "--", *start
    print(said := python(*profile, *program, cwd=cwd).stderr)
    report = python("-m", "gpumond", "report", "--json", "out/", cwd=cwd).stdout
    return " ".join(said.split()), json.loads(report)


def kernels(path):
    events = json.loads(path.read_text())["traceEvents"]
    return [event for event in events if event.get("cat") == "kernel"]


def test_the_kernel_table_agrees_with_another_profiler(tmp_path):
    kind = "torch-spin"
    python(TRACED, kind, 1, "peer.json", cwd=tmp_path)
    peer = defaultdict(list)
    for event in kernels(tmp_path / "peer.json"):
        peer[event["name"]].append(event["dur"] / 1e6)

    said, report = trace(TRACED, kind, 18, "own.json", cwd=tmp_path)
    assert "in 1 process: steady work" in said
    rows = {row["name"]: row for row in report["trace"]["kernels"]}

    assert rows.keys() == peer.keys()
    once = next(name for name in peer if len(peer[name]) == PEER_STEPS)
    steps = rows[once]["calls"]
    ours = theirs = 0
    for name, seconds in peer.items():
        row, each_step = rows[name], len(seconds) / PEER_STEPS
        average = row["seconds"] / row["calls"]
        print(
            f"{row['calls'] / steps:.2f} {each_step} {average:.3e} {mean(seconds):.3e} {name[:40]}"
        )
        assert row["calls"] == each_step * steps
        assert average == pytest.approx(mean(seconds), rel=0.1, abs=1e-6)
        if "spin_kernel" not in name:  # it would outweigh the rest
            ours, theirs = ours + row["seconds"] / steps, theirs + sum(seconds) / PEER_STEPS
    print(
        f"{kind}: {len(peer)} kernels, {steps} steps, kernel time {ours / theirs:.4f} of the peer's"
    )
    assert ours == pytest.approx(theirs, rel=0.03)
    own = kernels(tmp_path / "own.json")  # the program's own profiler still works afterwards
    assert len({event["args"]["correlation"] for event in own}) == sum(map(len, peer.values()))


@pytest.mark.parametrize("seconds", [0, 2, 9])
def test_a_program_that_profiles_itself_keeps_its_whole_profile(seconds, tmp_path):
    said, _ = trace(TRACED, "inference-spin", seconds, "own.json", cwd=tmp_path)
    assert "cut short, as it runs its own profiler" in said
    own = kernels(tmp_path / "own.json")
    assert sum("spin_kernel" in event["name"] for event in own) == PEER_STEPS
    assert len({event["args"]["correlation"] for event in own}) == len(own)


def test_work_in_another_thread_runs_on_and_keeps_its_own_profile(tmp_path):
    said, _ = trace(TRACED, "thread", 0, "own.json", cwd=tmp_path)
    assert "Traced" in said
    assert sum("spin_kernel" in e["name"] for e in kernels(tmp_path / "own.json")) == PEER_STEPS


def test_a_program_without_steps_is_traced_again_and_again(tmp_path):
    said, _ = trace(TRACED, "inference", 18, "own.json", cwd=tmp_path)
    assert "steady work" in said and "cut short, as it runs its own profiler" in said
    own = kernels(tmp_path / "own.json")
    assert len({event["args"]["correlation"] for event in own}) == len(own) >= 20 * PEER_STEPS


def test_a_launch_bound_program_keeps_the_kernels_of_autograds_thread(tmp_path):
    """That thread is often inside a CUDA call when a stretch begins or ends."""
    said, report = trace(TRACED, "torch-tiny", 15, cwd=tmp_path)
    assert "lacks the kernels" not in said
    forward, backward = (  # of ReLU
        sum(row["calls"] for row in report["trace"]["kernels"] if name in row["name"])
        for name in ("launch_clamp_scalar", "threshold_kernel")
    )
    assert forward > 100 and backward == pytest.approx(forward, rel=0.05)


@pytest.mark.parametrize(("kind", "kernel"), [("graphs", "sin_kernel"), ("compiled", "gemm")])
def test_graph_captures_and_compiled_optimizers_run_on(kind, kernel, tmp_path):
    said, report = trace(TRACED, kind, 14, "own.json", cwd=tmp_path)
    assert any(kernel in event["name"] for event in kernels(tmp_path / "own.json"))
    assert "graph break" not in said.lower()
    assert any(kernel in row["name"] for row in report["trace"]["kernels"])


def test_the_rank_that_real_all_reduces_wait_for_is_named(tmp_path):
    port = free_port()
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    said, report = trace(*torchrun, f"--master-port={port}", SLOW_LOADER, cwd=tmp_path)
    print(python("-m", "gpumond", "report", "out/", cwd=tmp_path).stdout)
    assert "in 2 processes: steady work" in said
    assert "Rank 1 holds the rest up" in said
    assert report["trace_ranks"]["stragglers"] == [1]
    waiting, late = report["trace_ranks"]["ranks"]
    assert waiting["communication_seconds"] > waiting["seconds"] / 2
    assert late["data_loading_seconds"] > late["seconds"] / 2


@pytest.mark.skipif(not all(map(shutil.which, ("nvcc", "nsys"))), reason="needs nvcc and nsys")
def test_a_compiled_program_is_traced_by_nsys(tmp_path):
    (tmp_path / "add.cu").write_text(COMPILED)
    subprocess.run(["nvcc", "-arch=native", "-o", "add", "add.cu"], cwd=tmp_path, check=True)
    said, report = trace("./add", cwd=tmp_path, start=())
    assert "Traced with nsys" in said
    (row,) = report["trace"]["kernels"]
    assert (row["name"], row["calls"]) == ("add(float *)", 500)
