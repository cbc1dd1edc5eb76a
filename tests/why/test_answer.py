"""From what nodes send to what the user reads."""

import itertools
import json
import random

import pytest

from gpumond.analysis.why import Answer
from gpumond.model.gpu import Card
from gpumond.model.rank import Call, NodeSamples, RankSample, Round, TaskSample, Thread
from gpumond.stacks import wire
from gpumond.views.why.document import document
from gpumond.views.why.screen import screen
from gpumond.wording.why import verdict

C10D = "/venv/lib/python3.12/site-packages/torch/distributed/distributed_c10d.py"


def at(line, callee=None, file="/home/u/train.py"):
    return (*[Call(callee, C10D, 9)] * bool(callee), Call("step", file, line))


def look(stacks, node="n1", rounds=12, size=None, first_pid=100, **more):
    """`stacks` has each rank's stack, or the reason for none."""
    samples = tuple(
        RankSample(
            TaskSample(pid, "sleeping", 1.0, 0.0, True)._replace(
                **{"refusal" if isinstance(stack, str) else "stack": stack}
            ),
            rank=rank,
        )
        for pid, (rank, stack) in enumerate(stacks.items(), first_pid)
    )
    sizes = {sample.main.pid: size for sample in samples}
    return NodeSamples(
        node, tuple(Round(n / 4, samples) for n in range(rounds)), sizes=sizes, **more
    )


def fits(text):
    return len(text.splitlines()) <= 24 and max(map(len, text.splitlines())) <= 100


WAITING = at(31, "all_reduce")


def test_the_odd_rank_comes_first_though_pids_repeat_across_nodes():
    second = look({2: at(28, "barrier"), 3: WAITING}, "n2", cards={100: Card(0)})
    found = Answer("7", [look({0: WAITING, 1: WAITING}), second])
    text = screen(found)
    assert text.startswith("Rank 2 (GPU 0, pid 100) on n2 is the odd one of 4.")
    assert (
        "  rank 2: barrier, train.py:28  <- odd: n2 pid 100 GPU 0\n"
        "  ranks 0, 1, 3: all_reduce, train.py:31\n"
    ) in text
    odd = document(found)["processes"][2]
    assert (odd["node"], odd["cause"]) == ("n2", "other_collective")
    assert odd["location"] == "/home/u/train.py:28" and odd["stack"][0]["function"] == "barrier"


@pytest.mark.parametrize(
    "looks, unanswered, start",
    [
        ([look({0: WAITING, 1: WAITING})], {}, "No odd rank: none"),
        ([], {"n1": "no answer in time"}, "Could not look at job 7: no node answered"),
        ([NodeSamples("n1")], {}, "Could not look at job 7: none of its processes"),
        ([look({0: WAITING, 1: WAITING}, size=3)], {"n2": "late"}, "No odd rank was found, but"),
        ([look({0: "yama", 1: "yama"})], {}, "No odd rank was found, but"),
        ([look({0: WAITING, 1: WAITING}, rounds=2)], {}, "No odd rank was found, but"),
        ([look({0: WAITING, 2: WAITING}, size=3)], {}, "No process is left of rank 1"),
        ([look({0: WAITING, 1: at(28, "barrier")})], {}, "The ranks stand still in different"),
    ],
)
def test_only_a_whole_look_at_ranks_that_agree_is_all_clear(looks, unanswered, start):
    assert verdict(Answer("7", looks, unanswered, all_nodes=True)).startswith(start)


def test_a_rank_that_waits_for_data_is_shown_at_its_line_with_its_loader():
    data = "/venv/lib/python3.12/site-packages/torch/utils/data/"
    starved = (Call("_get_data", f"{data}dataloader.py", 1), *at(20))
    reading = (Call("read_sample", "/home/u/data.py", 88), Call("fetch", f"{data}fetch.py", 1))
    node = look({0: WAITING, 1: WAITING, 2: starved})
    *peers, late = node.rounds[0].samples
    late = late._replace(loaders=(TaskSample(7, "disk", stack=reading),))
    rounds = tuple(one._replace(samples=(*peers, late)) for one in node.rounds)
    lines = screen(Answer("7", [node._replace(rounds=rounds)])).splitlines()
    assert lines[4] == "  rank 2: _get_data, train.py:20  <- odd: n1 pid 102"
    assert lines[7] == "  1 worker of rank 2: read_sample, data.py:88"


def test_the_ranks_of_separate_steps_are_not_compared():
    training = look({0: WAITING, 1: WAITING, 2: WAITING}, steps=dict.fromkeys(range(100, 103), "0"))
    found = Answer("7", [training, look({0: at(5)}, "n2", steps={100: "1"})])
    assert verdict(found).startswith("No odd rank: none")
    assert "step 1, rank 0: step, train.py:5" in screen(found)


@pytest.mark.parametrize(
    "stack_of",
    [
        lambda rank: at(rank, file=f"/home/u/{'long' * 40}.py"),
        lambda rank: WAITING if rank % 3 else at(rank),
    ],
    ids=["all differ", "a third are odd"],
)
def test_1024_ranks_fit_one_screen(stack_of):
    looks = [
        look({r: stack_of(r) for r in range(8 * n, 8 * n + 8)}, f"n{n}", 3, nccl=("x " * 99,))
        for n in range(128)
    ]
    found = Answer("7", looks, {f"down{n}": f"reason {n}" for n in range(50)})
    text = screen(found)
    assert fits(text) and "1024 ranks on 128 nodes" in text and "more places" in text
    assert "Nothing from node down0" in text
    assert sum(len(group["ranks"]) for group in document(found)["groups"]) == 1024


def test_names_stay_text():
    stack = (Call("f\x1b[2J\nrank 9: fine", "/home/u/\x07a.py", 1),)
    found = Answer("7", [look({0: stack, 1: WAITING, 2: WAITING}, "n\x1b1")], {"n2": "\x1b"})
    lines = screen(found).split("\n")
    assert all(line.isprintable() for line in lines) and "f\\x1b[2J\\nrank 9" in lines[4]
    assert json.dumps(document(found)).isascii()


def test_looks_come_through_srun_mixed_and_among_other_lines():
    noise = random.Random(1)
    looks = [
        look({0: at(1, file=noise.randbytes(900).hex()), 1: "yama"}, node, cards={100: Card(3)})
        for node in ("n1", "n2")
    ]
    (first, *others), threads = looks[0].rounds, (Thread("a", at(2)), Thread("b", WAITING, True))
    samples = tuple(s._replace(main=s.main._replace(threads=threads)) for s in first.samples)
    looks[0] = looks[0]._replace(rounds=(first._replace(samples=samples), *others))
    sent = [list(wire.lines(one)) for one in looks]
    assert len(sent[0]) > 2 and max(map(len, sent[0])) < 1000
    receiver = wire.Receiver()
    for line in itertools.chain(*itertools.zip_longest(*sent, ["Welcome to n1"], fillvalue="")):
        assert receiver.take(line) == line.startswith("gpumond-why")
    assert list(receiver.received.values()) == looks

    for line in "gpumond-why 1 new AAAA", "gpumond-why 3 torn AAAA", "gpumond-why 3 torn .":
        receiver.take(line)
    assert "another release" in receiver.unread["new"] and "damaged" in receiver.unread["torn"]
