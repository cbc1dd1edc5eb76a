"""Folders, separate runs and --compare."""

import gzip
import json
import os
import threading
from pathlib import Path

import pytest

from gpumond.cli.main import main
from gpumond.history.runs.grouping import Extent, split_runs, split_traces
from gpumond.model.snapshot import Origin
from gpumond.views.report.compare import comparison
from tests.support.runs import START, frames, play, record, report_of
from tests.support.traces import BF16, event, write_trace

BUSY = {"utilization_ratio": 1.0, "power_watts": 650.0, "power_limit_watts": 700}


def file(node="a", start=0, seconds=100, job="7", gpu=0, command="train", dated=True):
    """A job of None makes it a node's log."""
    extent = Extent("", Origin(node, command if job else None, dated=dated))
    begin, readings = start + START * dated, [BUSY] * (5 * seconds + 1)
    options = {"every": 5 * seconds, "job": job or "none", "first_index": gpu}
    list(extent.watch(frames(readings, node=node, start=begin, **options)))
    return extent


def log(*place, **options):
    return file(*place, job=None, **options)


CASES = {
    "nodes of a job": ([file(), file("b", 3)], [[0, 1]]),
    "tasks of a job": ([file(), file(gpu=1, command="serve")], [[0, 1]]),
    "two jobs on a node at once": ([file(), file(gpu=1, job="8")], [[0], [1]]),
    "requeued on another node": ([file(), file("b", 220)], [[0], [1]]),
    "a short job with skewed clocks": ([file(seconds=2), file("b", 5, 2)], [[0, 1]]),
    "two steps": ([file(), file("a", 102), file("b"), file("b", 101)], [[0, 2], [1, 3]]),
    "nodes with no scheduler": ([file(job="pid-1"), file("b", job="pid-2", command="x")], [[0, 1]]),
    "tasks with no scheduler": ([file(job="pid-1"), file(gpu=1, job="pid-2")], [[0, 1]]),
    "two programs": ([file(job="pid-1"), file(gpu=1, job="pid-2", command="x")], [[0], [1]]),
    "logs that overlap": ([log(), log("b", 150), log("c", 80)], [[0, 1, 2]]),
    "logs of two days": ([log("a", 86400), log()], [[1], [0]]),
    "a log beside a run": ([file(start=10), log(seconds=500)], [[0, 1]]),
    "a log through two runs": ([log("a", -9, 500), file(), file(start=200)], [[0], [1], [2]]),
    "undated logs of two nodes": ([log(dated=False), log("b", dated=False)], [[0, 1]]),
    "undated logs of one GPU": ([log(dated=False), log(dated=False)], [[0], [1]]),
    "dated and undated": ([log(dated=False), log("b")], [[0], [1]]),
}


@pytest.mark.parametrize("case", CASES)
def test_which_files_are_one_run(case):
    files, runs = CASES[case]
    assert [list(map(files.index, run)) for run in split_runs(files)] == runs


def test_a_ranks_second_trace_is_of_another_run():
    rows = [{"file": f"{run}/{n}", "rank": n, "device": n} for n in (0, 1) for run in "ab"]
    assert split_traces(rows) == [["a/0", "a/1"], ["b/0", "b/1"]]
    assert len(split_traces([row | {"rank": None} for row in rows])) == 1


def save(path, part, seconds, **options):
    run = frames(play(part, seconds), every=5, phases=[("train", 0)], **options)
    return record(path, Origin("n1", "train.py"), run)


@pytest.fixture
def folder(tmp_path):
    save(tmp_path / "slow.jsonl.gz", "gpt-stalled-3", 21)
    save(tmp_path / "fast.jsonl.gz", "gpt-stalled-3", 11, start=START + 500, job="8")
    trace = Path(write_trace(tmp_path, event("kernel", BF16, 5, 9)))
    (tmp_path / "fast-trace-0.json.gz").write_bytes(gzip.compress(trace.read_bytes()))
    trace.unlink()
    (tmp_path / "slow-stacks-1.txt").write_text("rank 0\n")
    (tmp_path / "notes.md").write_text("try a larger batch\n")
    return tmp_path


def report(capsys, *words):
    assert main(["report", "--json", *map(str, words)]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_folders_runs_are_each_reported_as_if_alone(capsys, folder):
    result = report(capsys, folder)
    assert "total" not in result
    assert [(run["job_id"], bool(run["trace"])) for run in result["runs"]] == [
        ("7", False),
        ("8", True),
    ]
    for run in result["runs"]:
        alone = report(capsys, run["files"][0])
        assert run == alone | {"files": run["files"], "job_id": run["job_id"]}
    assert report(capsys, folder, "--merge")["total"]["seconds"] == pytest.approx(30, abs=1)


def test_a_pipe_among_separate_runs(capsys, folder):
    os.mkfifo(pipe := folder / "pipe")
    data = (folder / "slow.jsonl.gz").read_bytes()
    threading.Thread(target=pipe.write_bytes, args=[data], daemon=True).start()
    runs = report(capsys, pipe, folder / "fast.jsonl.gz")["runs"]
    assert [run["total"]["seconds"] for run in runs] == [20, 10]


def test_a_damaged_trace_beside_a_recording_costs_only_the_tables(capsys, folder):
    (folder / "fast-trace-0.json.gz").write_bytes(b"")
    assert main(["report", str(folder / "fast.jsonl.gz")]) == 0
    assert "its traces are left out" in capsys.readouterr().err


def test_compare_as_text(capsys, folder):
    assert main(["report", "--compare", str(folder)]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("Duration went from 20 s to 10 s (-50%).")
    assert "The run before has no trace" in out
    assert "notes.md" in err
    assert "stacks" not in err
    assert main(["report", "--compare", str(folder), str(folder / "fast.jsonl.gz")]) == 2
    assert "BEFORE holds 2 separate runs" in capsys.readouterr().err


def changed(result):
    return {figure["name"] for figure in result["changes"]["figures"] if figure["changed"]}


def test_noise_is_no_change_but_a_cure_is():
    starved = report_of(play("gpt-stalled-3", 20))
    again = comparison(starved, report_of(play("gpt-stalled-3", 20.6)))
    assert (changed(again), again["warnings"]) == (set(), [])
    cured = comparison(starved, report_of([BUSY] * 60, [BUSY] * 60, every=5))
    assert changed(cured) >= {"duration_seconds", "working_ratio", "idle_ratio"}
    assert "peak_memory_bytes" not in changed(cured)  # which the second did not read
    assert cured["changes"]["advice"] == [{"kind": "host_bound", "status": "went"}]
    assert "1 GPU (NVIDIA H200) before, and 2 GPUs" in cured["warnings"][0]


def test_kernels_are_compared_whatever_the_traces_length(capsys, tmp_path):
    def trace(name, calls, **lengths):
        kernels = list(lengths.items()) * calls
        events = (event("kernel", k, 1000 * (n + 1), dur) for n, (k, dur) in enumerate(kernels))
        return Path(write_trace(tmp_path, *events)).rename(tmp_path / name)

    before, after = trace("a", 3, same=100, cut=400, old=50), trace("b", 9, same=102, cut=200)
    kernels = report(capsys, "--compare", before, after)["changes"]["kernels"]
    assert {k["name"]: (k["changed"], k["status"]) for k in kernels} == {
        "same": (False, "stayed"),
        "cut": (True, "stayed"),
        "old": (None, "went"),
    }


@pytest.mark.parametrize(("after", "is_change"), [((70, 72), True), ((70, 110), False)])
def test_a_step_time_within_the_steps_scatter_is_no_change(capsys, tmp_path, after, is_change):
    def trace(name, steps):
        events, start = [], 1000
        for n, length in enumerate(steps):
            events.append(event("user_annotation", f"ProfilerStep#{n}", start, length))
            events.append(event("kernel", BF16, start + 1, length - 2))
            start += length
        return Path(write_trace(tmp_path, *events)).rename(tmp_path / name)

    result = report(capsys, "--compare", trace("a", (100, 104)), trace("b", after))
    assert result["changes"]["figures"][0]["before"] == pytest.approx(102e-6, rel=0.02)
    assert ("step_seconds" in changed(result)) is is_change
