"""Where the time goes: from samples of stacks to shares, groups, text and files."""

import json
import random

import pytest

from gpumond.analysis.stack_time.groups import time_groups
from gpumond.analysis.stack_time.log import MAX_EXITED, MAX_STACKS, StackLog
from gpumond.analysis.stack_time.work import work_of
from gpumond.analysis.why import Answer
from gpumond.cli.main import main
from gpumond.model.rank import Call, NodeSamples, RankSample, Round, TaskSample, Thread
from gpumond.views.why.document import document
from gpumond.views.why.screen import screen
from gpumond.views.why.stacks import whole_stacks
from gpumond.wording.stack_time import shares_json, summary_line
from tests.support.stacks import COLLECTIVE, DATA, SAVE, rank, record, stack


def groups_of(rounds):
    log = StackLog("n1")
    for time, samples in rounds:
        log.add(time, samples)
    return time_groups(log.result())


def shares_of(rounds):
    return [shares_json(group) for group in groups_of(rounds)]


def answer_of(rounds):
    return Answer("7", [NodeSamples("n1", tuple(Round(t / 4, tuple(s)) for t, s in rounds))])


FORWARD, STEP = "torch/nn/modules/module.py:_call_impl", "torch/optim/optimizer.py:wrapper"


@pytest.mark.parametrize(
    "work, calls",
    [
        ("forward", [FORWARD, "model.py:forward", "torch/utils/checkpoint.py:checkpoint"]),
        ("backward", ["torch/autograd/__init__.py:backward", FORWARD]),
        ("optimizer", [STEP, "torch/optim/adam.py:step"]),
        ("other", [STEP, "model.py:training_step"]),
        ("forward", [STEP, "model.py:training_step", FORWARD]),
        ("data", ["torch/utils/data/dataloader.py:__next__", "torch/serialization.py:load"]),
        ("checkpoint", ["transformers/trainer.py:_save_checkpoint", "mine.py:upload"]),
        ("collective", ["lightning/t.py:save_checkpoint", "torch/distributed/c10d.py:barrier"]),
        ("synchronize", ["torch/cuda/__init__.py:synchronize"]),
        ("imports", ["<frozen importlib._bootstrap>:_load", "torch/optim/adam.py:<module>"]),
        ("imports", ["torch/optim/adam.py:__init__", "<frozen importlib._bootstrap>:_load"]),
        ("other", ["<frozen importlib._bootstrap>:_load", "mine.py:train"]),
    ],
)
def test_the_kind_of_work(work, calls):
    assert work_of(stack(1, *calls), in_loader=False) == work


def test_samples_are_weighed_by_time():
    """It is a suspect in the first fifth, and so is sampled ten times as often."""
    rounds = [
        (t, [rank(0, DATA if t < 200 else COLLECTIVE if t % 10 == 0 else None)])
        for t in range(1001)
    ]
    [group] = shares_of(rounds)
    assert group["shares"] == pytest.approx({"collective": 0.8, "data": 0.2}, abs=0.005)
    assert (group["samples"], group["seconds"]) == (281, 1000)
    assert group["margin"] == pytest.approx(122**-0.5, rel=0.02)
    assert [line["where"] for line in group["lines"]] == [
        "all_reduce, train.py:31",
        "__next__, train.py:20",
    ]


def test_time_that_was_not_seen_goes_to_no_line():
    before = [(t, [rank(0, DATA)]) for t in range(30)]
    after = [(5000 + t, [rank(0, "failed" if t < 30 else COLLECTIVE)]) for t in range(60)]
    [group] = shares_of(before + after)
    thirds = dict.fromkeys(("data", "unread", "collective"), 1 / 3)
    assert group["shares"] == pytest.approx(thirds, abs=0.01) and group["samples"] == 60


def test_too_few_samples_give_no_shares():
    few, many = ([rank(n, DATA) for n in range(ranks)] for ranks in (1, 100))
    for samples in few, many:  # ranks in step at one moment are one sample
        [group] = shares_of((t, samples) for t in range(6))
        assert (group["margin"], group["shares"], group["lines"]) == (None, {}, [])
        assert summary_line(group).endswith("samples in 5 s, too few for shares)")


def test_a_rank_that_was_hardly_seen_does_not_get_the_shares_of_its_peers():
    seen, unseen = shares_of(
        (t, [rank(0, DATA), rank(1, DATA if t == 9 else None)]) for t in range(50)
    )
    assert (seen["ranks"], unseen["ranks"], unseen["shares"]) == ([0], [1], {})


def test_chance_does_not_part_a_thousand_ranks_and_a_real_difference_does():
    draw = random.Random(1)
    usual = [DATA] * 3 + [COLLECTIVE] * 6 + [stack(5)]
    rounds = [
        (t, [rank(n, SAVE if n == 7 and t % 2 else draw.choice(usual)) for n in range(1000)])
        for t in range(16)
    ]
    odd, rest = shares_of(rounds)
    assert odd["ranks"] == [7] and len(rest["ranks"]) == 999
    assert rest["shares"] == pytest.approx({"collective": 0.6, "data": 0.3, "other": 0.1}, abs=0.02)


def test_a_long_run_keeps_few_stacks_and_the_right_shares():
    """Every stack is new, and the second kind of work begins late."""
    draw, log = random.Random(1), StackLog(None)
    for t in range(8000):
        leaf = Call("f", "/lib/python3.12/x.py", draw.randrange(10**6))
        log.add(t, [rank(0, (leaf, *(DATA if t < 6000 else SAVE)))])
    [group] = time_groups(log.result())
    stacks = group.stacks()
    assert len(stacks) <= MAX_STACKS and sum(stacks.values()) == pytest.approx(7999)
    assert dict(group.shares()) == pytest.approx({"data": 0.75, "checkpoint": 0.25}, abs=0.001)
    late = sum(seconds for its, seconds in stacks.items() if its[1:] == SAVE)
    assert late == pytest.approx(2000, rel=0.1)


def test_processes_that_come_and_go_are_forgotten_and_so_is_the_launcher():
    launcher = [(t, [RankSample(TaskSample(9, "running", stack=DATA))]) for t in range(3)]
    rounds = [(t, [rank(0, DATA)._replace(parent=9), rank(t, SAVE)]) for t in range(3, 300)]
    assert all(9 not in one["pids"] for one in shares_of(launcher + rounds[:20]))
    assert sum(len(one["pids"]) for one in shares_of(rounds)) == MAX_EXITED + 2


def test_loader_workers_have_their_own_shares_without_their_parents_frames():
    forked = "/lib/python3.12/multiprocessing/process.py:_bootstrap"
    loop = "torch/utils/data/_utils/worker.py:_worker_loop"
    reads = stack(20, forked, loop, "torch/utils/data/_utils/fetch.py:fetch", "data.py:read")
    idle = stack(20, forked, loop)
    workers = TaskSample(7, "running", stack=reads), TaskSample(8, "sleeping", stack=idle)
    _, group = groups_of((t, [rank(0, DATA)._replace(loaders=workers)]) for t in range(21))
    said = shares_json(group)
    assert said["name"] == "loader workers of rank 0"
    assert said["shares"] == {"data": 0.5, "idle": 0.5}
    assert [line["where"] for line in said["lines"]] == ["read, data.py:1"]
    assert {its[-1].function for its in group.stacks()} == {"_worker_loop"}


def test_why_gives_the_shares_of_a_single_process():
    answer = answer_of((t, [rank(0, DATA if t % 4 == 1 else stack(5))]) for t in range(17))
    assert (
        "Where the time goes:\n"
        "  rank 0 (17 samples in 4 s, +/-25 points): other 75%, data 25%\n"
        "    75% train, train.py:5; 25% __next__, train.py:20"
    ) in screen(answer)
    assert document(answer)["time_shares"][0]["shares"] == {"other": 0.75, "data": 0.25}


@pytest.mark.parametrize("ranks", range(1, 30, 2))
def test_why_fits_a_screen_however_many_groups_there_are(ranks):
    answer = answer_of((t, [rank(n, stack(n)) for n in range(ranks)]) for t in range(16))
    assert len(screen(answer).splitlines()) <= 24


def test_many_ranks_that_move_leave_room_for_their_shares():
    draw = random.Random(1)
    rounds = [(t, [rank(n, stack(draw.randrange(99))) for n in range(64)]) for t in range(16)]
    text = screen(answer_of(rounds))
    assert "ranks 0-63 (1024 samples" in text and len(text.splitlines()) <= 24


def test_whole_stacks_are_grouped_and_have_all_threads():
    threads = (Thread("pre\x1bfetch", stack(7, "data.py:fill")),)
    samples = [rank(0, DATA, threads=threads), rank(1, COLLECTIVE), rank(2, COLLECTIVE)]
    text = whole_stacks(answer_of((t, samples) for t in range(16)))
    assert text.count("all_reduce") == 1
    assert "ranks 1, 2, main thread:\n  train (/home/u/train.py:31)\n  all_reduce (" in text
    assert "rank 0, thread pre\\x1bfetch:\n  train (/home/u/train.py:7)\n  fill (" in text


@pytest.fixture
def recording(tmp_path):
    rounds = ([rank(0, SAVE if t % 4 == 1 else DATA), rank(1, COLLECTIVE)] for t in range(101))
    return record(tmp_path / "run.jsonl.gz", rounds)


def report(*arguments):
    return main(["report", *map(str, arguments)])


def test_a_recording_with_no_gpu_has_shares(recording, capsys):
    assert report(recording) == 0
    assert (
        "  rank 0 (101 samples in 100 s, +/-10 points): data 75%, checkpoint 25%\n"
        "     75%  data         __next__, train.py:20\n"
        "     25%  checkpoint   save, train.py:40\n"
        "  rank 1 (101 samples in 100 s, +/-10 points): collective 100%\n"
    ) in capsys.readouterr().out


def test_files_with_stacks_are_private_even_if_they_were_there(recording, tmp_path):
    page, saved = tmp_path / "run.html", tmp_path / "run.speedscope.json"
    for _ in range(2):
        assert report(recording, "--html", page, "--speedscope", saved) == 0
        for path in page, saved:
            assert path.stat().st_mode & 0o777 == 0o600
            path.chmod(0o644)
    file = json.loads(saved.read_text())
    first, frames = file["profiles"][0], file["shared"]["frames"]
    names = [tuple(frames[n]["name"] for n in sample) for sample in first["samples"]]
    assert first["name"] == "rank 0"
    assert dict(zip(names, first["weights"], strict=True)) == {
        ("train", "__next__"): 75,
        ("train", "save"): 25,
    }


def test_speedscope_overwrites_nothing_else(recording, tmp_path, capsys):
    trace, link = tmp_path / "trace.json", tmp_path / "link.json"
    trace.write_text('{"traceEvents": []}')
    link.symlink_to(recording)
    for path in recording, trace, link:
        before = path.read_bytes()
        assert report(recording, "--speedscope", path) != 0
        assert path.read_bytes() == before and "would overwrite" in capsys.readouterr().err


def test_speedscope_needs_stacks(tmp_path, capsys):
    recording = record(tmp_path / "run.jsonl.gz", [[rank(0, None)]] * 20)
    assert report(recording, "--speedscope", tmp_path / "out.json") != 0
    assert "no Python stacks" in capsys.readouterr().err and not (tmp_path / "out.json").exists()
