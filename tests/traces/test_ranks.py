import pytest

from gpumond.analysis.run.summary import Summary
from gpumond.traces.formats import read_traces
from gpumond.traces.split import PARTS
from gpumond.views.report.document import document
from gpumond.views.report.text import full
from tests.support.traces import BF16, LOADER, NCCL, PAGEABLE, event, write_trace


def report(*paths):
    return document(Summary(), read_traces(paths))


def parts(rank):
    return [round(rank[f"{part}_seconds"] * 1e6) for part in PARTS]


def job(folder, delays, cause=("kernel", BF16), transfer=50):
    """`delays` has each rank's in each step. A collective ends once the last rank has arrived."""
    paths = []
    for rank, own in enumerate(delays):
        events, now = [], 1e9 * (rank + 1)  # the clocks disagree
        for step, delay in enumerate(own):
            length = 500 + max(each[step] for each in delays) + transfer
            events += [
                event("user_annotation", f"ProfilerStep#{step}", now, length),
                event(*cause, now, delay),
                event("kernel", BF16, now + delay, 500),
                event("kernel", NCCL, now + delay + 500, length - delay - 500),
            ]
            now += length
        paths.append(write_trace(folder, *events, rank=rank))
    return paths


def test_each_moment_counts_once(tmp_path):
    path = write_trace(
        tmp_path,
        event("user_annotation", "ProfilerStep#1", 1000, 1000),
        event("gpu_user_annotation", "ProfilerStep#1", 1150, 700),
        event("user_annotation", "ProfilerStep#2", 2000, 3),  # the profiler is stopped
        event("user_annotation", LOADER, 1000, 150),
        event("gpu_memcpy", PAGEABLE, 1100, 150),
        event("kernel", BF16, 1200, 400),
        event("kernel", NCCL, 1500, 400),
        event("kernel", "before the steps", 100, 400),
    )
    (rank,) = report(path)["trace_ranks"]["ranks"]
    assert (rank["steps"], rank["step_seconds"], parts(rank)) == (1, 1e-3, [400, 300, 200, 100])


def test_steps_last_until_the_gpu_has_caught_up(tmp_path):
    events = [
        each
        for n in range(2)
        for each in (
            event("user_annotation", f"ProfilerStep#{n}", 100 + 10 * n, 10),
            event("cuda_runtime", "cudaLaunchKernel", 100 + 10 * n, 5),
            event("kernel", BF16, 100 + 1000 * n, 1000),
        )
    ]
    assert report(write_trace(tmp_path, *events))["trace_ranks"]["ranks"][0]["step_seconds"] == 1e-3


@pytest.mark.parametrize(
    ("cause", "words"),
    [
        (("kernel", BF16), "computing"),
        (("user_annotation", LOADER), "loading data"),
        (("user_annotation", "log"), "idle"),
    ],
)
def test_the_late_rank_is_named_with_its_cause(tmp_path, cause, words):
    found = report(*job(tmp_path, [[0, 0], [450, 450]], cause))
    assert found["verdict"]["text"] == "Rank 1 holds the rest up"
    (advice,) = found["advice"]
    assert "waits about 45%" in advice["evidence"] and f"It is {words}" in advice["evidence"]


@pytest.mark.parametrize(
    ("delays", "late"),
    [
        ([[0, 0], [300, 300], [0, 0], [310, 290]], [1, 3]),
        ([[0, 0], [10, 10], [5, 0]], []),
        ([[400, 0], [0, 400]], []),  # they take turns
        ([[0, 0, 0, 90, 90], [300, 300, 300, 0, 0]], []),  # as often as chance would have it
        ([[0, 0, 0], [900, 0, 0]], []),  # one profiler started late
        ([[n * 40] * 2 for n in range(8)], []),  # none stands apart
    ],
)
def test_a_rank_is_named_only_on_evidence(tmp_path, delays, late):
    assert report(*job(tmp_path, delays))["trace_ranks"]["stragglers"] == late


def test_a_cut_off_rank_is_not_taken_for_late(tmp_path):
    paths = job(tmp_path, [[0, 0], [0, 0]], transfer=500)
    cut = tmp_path / "worker1.json"
    cut.write_text(cut.read_text().rpartition(NCCL)[0])
    assert report(*paths)["trace_ranks"]["stragglers"] == []


def test_communication_that_all_ranks_pay_gets_advice(tmp_path):
    found = report(*job(tmp_path, [[0], [0]], transfer=1500))
    assert [each["kind"] for each in found["advice"]] == ["communication"]
    assert "takes 75%" in found["advice"][0]["evidence"]
    assert found["trace"]["kernels"][0]["calls"] == 2


def test_many_ranks_fit_a_screen(tmp_path):
    text = full(report(*job(tmp_path, [[400 * (n == 37)] for n in range(64)])))
    assert text.startswith("Rank 37 holds") and "\n37 " in text and "mean of 56 more" in text
    assert text.count("\n") < 30


def test_a_trace_of_the_cpu_alone_has_steps_and_operators(tmp_path):
    path = write_trace(
        tmp_path,
        event("user_annotation", "Optimizer.step#SGD.step", 90, 10),
        event("user_annotation", LOADER, 100, 100),
        event("cpu_op", "aten::stack", 150, 50),
        event("cpu_op", "aten::linear", 200, 400),
        event("cpu_op", "aten::addmm", 250, 300),
        event("user_annotation", "gloo:all_reduce", 550, 200),
        event("user_annotation", "Optimizer.step#SGD.step", 1000, 100),
    )
    found = report(path)
    assert parts(found["trace_ranks"]["ranks"][0]) == [400, 150, 100, 350]
    assert [round(row["seconds"] * 1e6) for row in found["operators"]] == [300, 100, 50]
    assert "no CUDA events" in found["verdict"]["text"]


def test_a_trace_with_no_flaw_says_what_it_could_show(tmp_path):
    assert report(*job(tmp_path, [[0] * 4] * 3))["verdict"]["text"].startswith(
        "The trace shows no stall, late rank, slow communication or costly copying: compute takes"
    )
