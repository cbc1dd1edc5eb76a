"""Who is late, among made-up ranks. tests/system/test_late_ranks.py has the real jobs."""

import random

import pytest

from gpumond.analysis.why import Answer
from gpumond.host.procfs import Procfs
from gpumond.model.gpu import Card, Gpu, Process
from gpumond.model.rank import Call, NodeSamples, Round
from gpumond.stacks.node import with_gpus
from gpumond.wording.why import verdict, where
from tests.detect.test_ranks import (
    ALL_REDUCE,
    CARDS,
    ITEM,
    LIB,
    LOG,
    TORCH,
    at,
    hang,
    named,
    spinning,
    watched,
)
from tests.support.stacks import pretend_ranks

BACKWARD = at(35, Call("backward", f"{TORCH}/_tensor.py", 1))
RECEIVE = at(36, Call("recv", f"{TORCH}/distributed/distributed_c10d.py", 1))


def answer(sample, ranks=4, rounds=24, busy=()):
    """Eight ranks are on each node."""
    nodes = [
        NodeSamples(
            f"n{first}",
            tuple(
                Round(t, tuple(sample(r, t) for r in range(ranks)[first : first + 8]))
                for t in range(rounds)
            ),
            gpu_busy=dict(enumerate(busy, 100)),
        )
        for first in range(0, ranks, 8)
    ]
    return Answer("7", nodes)


def late(found):
    return {one.rank for one in found.suspects}


def asleep(rank, time, stack):
    sample = spinning(rank, time, stack, cpu=0.01, state="sleeping")
    return sample._replace(main=sample.main._replace(polling=stack == ALL_REDUCE))


def one_spins(others):
    return lambda rank, time: spinning(3, time, ITEM) if rank == 3 else asleep(rank, time, others)


@pytest.mark.parametrize(
    ("others", "busy", "expected"),
    [
        (LOG, [0, 0, 0, 1], {0, 1, 2}),
        (ALL_REDUCE, [0, 0, 0, 1], {3}),  # they wait on the host, for a kernel that never ends
        (LOG, [0.3, 0.3, 0.3, 1], set()),
        (LOG, [0, 0, 0, 0], {3}),
    ],
)
def test_a_rank_that_waits_on_its_gpu_is_no_suspect(others, busy, expected):
    assert late(answer(one_spins(others), busy=busy)) == expected


def one_computes(rank, time):
    return spinning(rank, time, LOG if rank == 3 else ITEM)


@pytest.mark.parametrize(
    ("sample", "ranks", "busy", "expected"),
    [
        (one_spins(LOG), "3210", [1, 0, 0, 0], {0, 1, 2}),
        (one_spins(LOG), ["cuda"] * 4, [0, 0, 0, 1], set()),
        (one_spins(LOG), ["0,1,2,3"] * 4, [0, 0, 0, 1], set()),
        (one_spins(LOG), ["cuda"] * 4, [0, 0, 0, 1, 1, 1, 1], set()),  # beside another container
        (one_spins(LOG), ["cuda"] * 4, [0, 0, 0, 0], {3}),
        (one_spins(ALL_REDUCE), ["cuda"] * 4, [0, 0, 0, 1], {3}),
        (one_computes, ["cuda"] * 4, [1, 1, 1, 0], {3}),
    ],
)
def test_where_pids_are_the_hosts_no_wrong_rank_is_named(
    monkeypatch, sample, ranks, busy, expected
):
    pretend_ranks(monkeypatch, by_pid := dict(enumerate(ranks, 100)))
    gpus = [
        Gpu(Card(index), {"utilization_ratio": ratio}, processes=(Process(2**30 + index),))
        for index, ratio in enumerate(busy)
    ]
    found = Answer("7", [with_gpus(answer(sample).nodes[0], Procfs(), [*by_pid], gpus)])
    assert late(found) == expected
    assert verdict(found).startswith("It cannot be told which rank") == (not expected)
    assert expected or not any(one.cause for one in found.diagnoses)


@pytest.mark.parametrize(("others", "expected"), [(LOG, [0, 1, 2]), (ALL_REDUCE, [3]), (None, [3])])
def test_stacks_correct_the_suspect_of_a_hang(others, expected):
    finding = watched(one_spins(others)).explain(hang(0, 1, 2)._replace(suspects=CARDS[3:]))
    assert [card.index for card in finding.suspects] == list(named(finding.processes)) == expected


def inside(*functions, collective=None):
    calls = [
        Call(name, f"{LIB}/site-packages/any/loop.py", 1) for name in ("fit", "loop", *functions)
    ]
    calls += [Call(collective, f"{TORCH}/distributed/distributed_c10d.py", 1)] * bool(collective)
    return at(19, *reversed(calls))


@pytest.mark.parametrize(
    ("peers", "name"), [(inside("log", collective="all_gather"), "all_gather"), (inside(), "loop")]
)
def test_ranks_at_one_line_are_named_where_they_part(peers, name):
    """The late rank moves among more frames than a tally keeps."""

    def sample(rank, time):
        return spinning(
            rank, time, peers if rank else inside("save", "store", f"write{time}", "pack")
        )

    found = answer(sample, rounds=100)
    assert late(found) == {0}
    assert [where(group[0]) for group in found.groups] == [
        "save > store, train.py:19",
        f"{name}, train.py:19",
    ]


@pytest.mark.parametrize(("crowd", "odd"), [(ALL_REDUCE, LOG), (ITEM, LOG), (BACKWARD, RECEIVE)])
@pytest.mark.parametrize("rounds", [2, 3, 12])
def test_one_rank_of_200(crowd, odd, rounds):
    def sample(rank, time):
        is_torn = (rank, time) == (5, 0)
        return spinning(rank, time, at(1) if is_torn else odd if rank == 137 else crowd)

    assert late(answer(sample, 200, rounds)) == {137}


@pytest.mark.parametrize(
    ("state", "usual", "ranks"),
    [(asleep, ALL_REDUCE, 2), (asleep, ALL_REDUCE, 4), (spinning, ITEM, 8)],
)
def test_ranks_take_turns(state, usual, ranks):
    def sample(rank, time):
        return state(rank, time, LOG if rank == time // 3 % ranks else usual)

    assert verdict(answer(sample, ranks)) == (
        "The ranks take turns to be late. While others wait, 100% of the late rank's samples are "
        "in train, train.py:50."
    )


def test_ranks_in_step_or_at_lines_by_chance_take_no_turns():
    choose = random.Random(1).choices
    for _ in range(30):
        by_chance = answer(lambda r, t: spinning(r, t, choose([ITEM, LOG, at(60)], [6, 1, 1])[0]))
        assert by_chance.outcome == "alike"
    assert answer(lambda r, t: asleep(r, t, ALL_REDUCE if t % 3 else LOG)).outcome == "alike"


@pytest.mark.parametrize(("pauses", "expected"), [(range(6), {0}), (range(1), set())])
def test_recurring_pauses_are_given_at_the_line_that_peers_never_reach(pauses, expected):
    def sample(rank, time):
        model = Call("forward", "/home/a/model.py", time % 5)
        if time % 30 < 12 / len(pauses) + 1 and time // 30 in pauses:
            return asleep(rank, time, ALL_REDUCE if rank else at(70, model))
        return asleep(rank, time, at(20, model))

    found = answer(sample, rounds=180)
    assert late(found) == expected
    assert [one.place.own.line for one in found.suspects] == [70] * len(expected)


def test_a_frameworks_recurring_checkpoint_is_given_with_its_own_share():
    def sample(rank, time):
        if time % 30 >= 3:
            return asleep(rank, time, inside("step"))
        saving = asleep(rank, time, inside(collective="barrier") if rank else inside("save"))
        return saving._replace(main=saving.main._replace(polling=rank > 0))

    [odd] = answer(sample, rounds=180).suspects
    assert (odd.rank, odd.place.callee, odd.place.share) == (0, "save", pytest.approx(0.1))


def test_six_pauses_early_in_a_long_run_are_not_forgotten():
    def sample(rank, time):
        if time < 1500 and time % 250 < 50:
            return asleep(rank, time, ALL_REDUCE if rank else LOG)
        return asleep(rank, time, at(20))

    first, second = watched(sample, ranks=2, sweeps=3000).delays(0, 3000)
    assert (first.suspect, second.suspect, first.place.own.line) == (True, False, 50)
    assert first.waited == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize(("queue", "outcome"), [(0, "turns"), (0.2, "alike")])
def test_being_last_to_get_a_core_is_no_turn(queue, outcome):
    def sample(rank, time):
        one = asleep(rank, time, LOG if time % 2 and rank == time // 2 % 4 else ALL_REDUCE)
        return one._replace(main=one.main._replace(queue_seconds=queue * time))

    assert answer(sample).outcome == outcome
