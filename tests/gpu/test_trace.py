"""`profile --trace` of unchanged programs, against PyTorch's profiler in a run of its own."""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import mean

import pytest

pytestmark = pytest.mark.gpu

TRACED = Path(__file__).with_name("traced.py")
PEER_STEPS = 20


def python(*words, cwd):
    done = subprocess.run(
        [sys.executable, *map(str, words)], cwd=cwd, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("kind", ["torch", "cupy"])
def test_the_kernel_table_agrees_with_another_profiler(kind, tmp_path):
    python(TRACED, kind, 1, "peer.json", cwd=tmp_path)
    peer = defaultdict(list)
    for event in json.loads((tmp_path / "peer.json").read_text())["traceEvents"]:
        if event.get("cat") == "kernel":
            peer[event["name"]].append(event["dur"] / 1e6)

    profile = "-m", "gpumond", "profile", "-o", "out/", "--trace", "--", sys.executable
    said = python(*profile, TRACED, kind, 13, cwd=tmp_path).stderr
    print(said)
    assert "in 1 process: steady work" in " ".join(said.split())
    (recording,) = tmp_path.glob("out/*.jsonl.gz")
    report = json.loads(python("-m", "gpumond", "report", "--json", recording, cwd=tmp_path).stdout)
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
        # A CuPy program's stretch need not end with a step.
        assert row["calls"] == pytest.approx(each_step * steps, abs=each_step * (kind == "cupy"))
        assert average == pytest.approx(mean(seconds), rel=0.1, abs=1e-6)
        ours, theirs = ours + row["seconds"] / steps, theirs + sum(seconds) / PEER_STEPS
    print(
        f"{kind}: {len(peer)} kernels, {steps} steps, kernel time {ours / theirs:.4f} of the peer's"
    )
    assert ours == pytest.approx(theirs, rel=0.03)
