"""Compares a report's tables with PyTorch's key_averages(), as tests/gpu/workloads.py saves it."""

import pytest


def assert_tables_agree(tables, averages):
    # On the GPU's side PyTorch also lists its own annotations, such as Optimizer.step#SGD.step.
    on_gpu = (row for row in averages if row["device"] == "CUDA")
    theirs = {row["name"]: row for row in on_gpu if not row["name"].startswith("Optimizer.")}
    ours = {row["name"]: row for row in tables["kernels"] + tables["copies"]}
    assert len(tables["kernels"]) > 10
    assert ours.keys() == theirs.keys()
    for name, row in ours.items():
        assert row["calls"] == theirs[name]["calls"], name
        assert row["seconds"] * 1e6 == pytest.approx(theirs[name]["device_us"], rel=1e-3), name

    on_host = {row["name"]: row for row in averages if row["device"] == "CPU"}
    (launches,) = (row for row in tables["api_calls"] if row["name"] == "cudaLaunchKernel")
    assert launches["calls"] == on_host["cudaLaunchKernel"]["calls"]
    assert launches["seconds"] * 1e6 == pytest.approx(
        on_host["cudaLaunchKernel"]["cpu_us"], rel=1e-2
    )
