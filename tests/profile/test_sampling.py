import os
from collections import Counter
from itertools import islice
from types import SimpleNamespace

import pytest

from gpumond.host.procfs import Procfs
from gpumond.model.rank import Call, Dump, RankSample, TaskSample
from gpumond.profile import sampling
from gpumond.profile.sampling import Turns

STACK = Dump((Call("train", "train.py", 3),))


def job(ranks, loaders):
    """Rank 2 has pid 300, and its loaders 301 and up."""
    return tuple(
        RankSample(
            TaskSample(pid, "running"),
            tuple(TaskSample(pid + 1 + n, "sleeping") for n in range(loaders)),
            gpus=(str(pid // 100 - 1),),
        )
        for pid in range(100, 100 * ranks + 1, 100)
    )


def turns_of(samples, sweeps, suspects=(), turns=None):
    turns = turns or Turns()
    orders = (islice(turns.order(samples, suspects, ()), 3) for _ in range(sweeps))
    return Counter(pid for order in orders for pid in order)


def test_all_ranks_get_as_many_turns_as_their_loaders():
    taken = turns_of(job(4, 4), 32)
    assert {taken[pid] for pid in (100, 200, 300, 400)} == {12}
    assert {taken[pid] for pid in (101, 202, 303, 404)} == {3}


def test_a_new_suspect_goes_first_and_its_peers_are_not_forgotten():
    samples, turns = job(8, 4), Turns()
    turns_of(samples, 20, turns=turns)
    taken = turns_of(samples, 30, {"2"}, turns=turns)
    assert sum(taken[pid] for pid in range(300, 305)) > 0.6 * taken.total()
    assert all(taken[pid] for pid in range(100, 900, 100))


@pytest.fixture
def run(monkeypatch):
    """Sweeps once a second, on a clock that only /proc and py-spy move."""

    def run(samples, seconds, cost=0.01, answer=STACK, stacks=True, reading=0):
        now = [0.0]

        def take_stack(pid, seconds):
            now[0] += cost
            return answer

        def sample():
            now[0] += reading
            return samples

        clock = SimpleNamespace(monotonic=lambda: now[0], thread_time=lambda: now[0])
        monkeypatch.setattr(sampling, "time", clock)
        monkeypatch.setattr(sampling, "_cpu_seconds", clock.monotonic)
        monkeypatch.setattr(sampling, "take_stack", take_stack)
        sampler = sampling.Sampling(os.getpid(), Procfs("/proc"), stacks)
        monkeypatch.setattr(sampler, "_sample", sample)
        return [sampler.sweep(1).samples for _ in range(seconds)], now[0]

    return run


@pytest.mark.parametrize(("ranks", "loaders", "cost"), [(4, 1, 0.01), (8, 32, 0.01), (4, 1, 0.2)])
def test_stacks_keep_to_their_share_of_a_core(run, ranks, loaders, cost):
    _, spent = run(job(ranks, loaders), 30, cost)
    assert spent == pytest.approx(30 * sampling.CPU_SHARE, abs=2 * cost)


def test_stacks_are_still_taken_where_reading_proc_is_dear(run):
    sweeps, spent = run(job(4, 0), 60, cost=0.03, reading=0.1)
    assert sum(bool(one.main.stack) for sweep in sweeps for one in sweep) > 20
    assert spent < 60 * sampling.CPU_SHARE + 0.1


def test_new_loaders_do_not_crowd_out_their_ranks():
    taken = turns_of(job(4, 32), 8)
    assert min(taken[pid] for pid in (100, 200, 300, 400)) >= 2


def test_a_program_that_is_not_python_is_left_alone(run):
    sweeps, _ = run(job(1, 0), 30, answer="not_python")
    assert sum(sweep[0].main.refusal == "not_python" for sweep in sweeps) < 5


def test_without_stacks_the_host_is_still_sampled(run):
    assert run(job(2, 1), 2, stacks=False) == ([job(2, 1)] * 2, 0)
