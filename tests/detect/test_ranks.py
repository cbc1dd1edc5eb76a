"""Diagnoses of a recorded torchrun job, and of made-up ranks that spin as under NCCL.

tests/data/torchjob.json.gz has 20 sweeps of `tests.support.torchjob` for each cause, taken on two
crowded cores, both by the job's owner and by another user.
"""

import functools
import gzip
import json
import random
from pathlib import Path

import pytest

from gpumond.detect import constants
from gpumond.detect.ranks.history import RankHistory
from gpumond.detect.ranks.places import spot_of
from gpumond.model.evidence import Imbalance, Load, Standstill, Unused
from gpumond.model.finding import Finding
from gpumond.model.gpu import Card
from gpumond.model.rank import Call, RankSample, TaskSample
from gpumond.wording.findings import finding_json

CARDS = tuple(map(Card, range(4)))
LIB = "/v/lib/python3.12"
TORCH = f"{LIB}/site-packages/torch"


def stall(start=0, cause="host_stall"):
    evidence = Imbalance(60, Load(1, 340), Load(0.4, 340))
    kind = "power_util_mismatch"
    return Finding(kind, "warning", CARDS, CARDS[2:3], start, start + 5, evidence, cause, "7", 0.6)


def hang(*suspects):
    resting = tuple(CARDS[index] for index in suspects)
    spinning = tuple(card for card in CARDS if card not in resting)
    evidence = Standstill(300, spinning, resting, (), Load(1, 125), 600, None)
    return Finding("hang", "critical", CARDS, resting, 0, 15, evidence, job_id="pid-9", launcher=9)


def named(processes):
    return {one.pid % 100: one.cause for one in processes if one.suspect or one.cause}


@functools.cache
def recording():
    file = Path(__file__).parents[1] / "data/torchjob.json.gz"
    return json.loads(gzip.decompress(file.read_bytes()))


def recorded(planted, view):
    def task(pid, state, cpu, queue, polling, reading, stack):
        calls = recording()["stacks"][stack] if stack is not None and view == "stacks" else ()
        stack = tuple(Call(*call) for call in calls) or None
        return TaskSample(pid, state, cpu, queue, polling, stack, reading=reading)

    def sample(index, rank, cpus, loader_cpus, main, *loaders):
        loaders = tuple(task(*one) for one in loaders)
        main = task(100 + index, *main[1:])
        return RankSample(main, loaders, rank, (str(index),), cpus, None, loader_cpus)

    history = RankHistory()
    for time, owners, others in recording()["sweeps"][planted]:
        ranks = others if view == "another user" else owners
        history.add(time, [sample(index, *rank) for index, rank in enumerate(ranks)])
    return history


@pytest.mark.parametrize(
    ("planted", "cause", "function", "without_stacks", "for_another_user"),
    [
        ("healthy", None, None, None, None),
        ("storage", "storage", "read_sample", "storage", None),
        ("short_of_cpu", "short_of_cpu", "decode", "short_of_cpu", "short_of_cpu"),
        ("busy_loader", "busy_loader", "decode", "busy_loader", "busy_loader"),
        ("slow_logging", "own_code", "log_metrics", "own_code", None),
        ("stopped", "stopped", "log_metrics", "stopped", "stopped"),
        ("mismatch", "other_collective", "train", None, None),
    ],
)
def test_the_recorded_job(planted, cause, function, without_stacks, for_another_user):
    causes = {"stacks": cause, "owner": without_stacks, "another user": for_another_user}
    for view, expected in causes.items():
        history = recorded(planted, view)
        assert named(history.diagnose()) == ({2: expected} if expected else {}), view
        processes = history.explain(hang(2) if planted == "mismatch" else stall()).processes
        assert named(processes) == {2: expected}, view
        if view == "stacks" and cause:
            assert processes[2].place.own.function == function


def test_a_finding_reads_as_rank_cause_and_line():
    finding = finding_json(recorded("storage", "stacks").explain(stall()), "n1")
    assert finding["evidence"].startswith(
        "Ranks 0, 1, 3 wait about 60% of the time for rank 2 (GPU 2, pid 102). Its data loader is "
        "blocked on storage: 95% of samples are in read_sample, torchjob_train.py:34. Over 60 s"
    )
    assert finding["processes"][2] == {
        "pid": 102,
        "gpu": 2,
        "rank": 2,
        "suspect": True,
        "cause": "storage",
        "location": "/home/a/torchjob_train.py:34",
    }
    assert (finding["cause"], "gpumond why" in finding["advice"]) == ("host_stall", False)


def test_advice_differs_by_cause_and_says_what_the_owner_would_learn():
    def advice(planted, view, **changes):
        finding = recorded(planted, view).explain(stall()._replace(**changes))
        return finding_json(finding, None)["advice"]

    assert len({advice(one, "owner") for one in ("storage", "short_of_cpu", "slow_logging")}) == 3
    assert "`gpumond why 7` adds the cause and the line" in advice("storage", "another user")
    assert "gpumond why" not in advice("storage", "another user", end=9)


def at(line, *inner):
    return (*inner, Call("train", "/home/a/train.py", line))


def collective(name, line):
    wrapper = Call("wrapper", f"{TORCH}/distributed/c10d_logger.py", 8)
    return at(line, Call(name, f"{TORCH}/distributed/distributed_c10d.py", 9), wrapper)


ALL_REDUCE, BARRIER = collective("all_reduce", 31), collective("barrier", 28)
ITEM, LOG = at(40), at(50)  # `loss.item()`, where a rank spins for its GPU; and the user's code


def spinning(rank, time, stack=None, cpu=1.0, queue=0.0, state="running", **fields):
    polling = False if state == "sleeping" else None
    main = TaskSample(100 + rank, state, 1 + cpu * time, queue * time, polling, stack)
    return RankSample(main, (), rank, (str(rank),), **{"cpus": (0, 1, 2, 3), "parent": 9} | fields)


def watched(sample, ranks=4, sweeps=20, history=None, start=0):
    history = history or RankHistory()
    for time in range(start, start + sweeps):
        history.add(time, [one for rank in range(ranks) if (one := sample(rank, time))])
    return history


@pytest.mark.parametrize(
    ("stacks", "expected"),
    [
        ([ALL_REDUCE, ALL_REDUCE, BARRIER, ALL_REDUCE], {2: "other_collective"}),
        ([ITEM, ITEM, BARRIER, ITEM], {2: "other_collective"}),
        ([ITEM, ITEM, LOG, ITEM], {2: "own_code"}),
        ([ALL_REDUCE, LOG], {1: "own_code"}),
        ([ITEM, LOG], {}),
        ([ALL_REDUCE, BARRIER] * 2, {}),
        ([ALL_REDUCE] * 4, {}),
    ],
)
def test_a_hang_where_no_gpu_stands_out(stacks, expected):
    history = watched(lambda rank, time: spinning(rank, time, stacks[rank]), len(stacks))
    assert named(history.diagnose()) == expected
    once = watched(lambda r, t: spinning(r, t, stacks[r] if t == 19 else None), len(stacks))
    assert named(once.explain(hang()).processes) == expected


def test_of_two_ranks_the_one_that_spins_waits_for_the_one_that_sleeps():
    """As in a real NCCL hang, where the waiting rank has left its collective's call."""

    def sample(rank, time):
        return spinning(1, time, LOG, cpu=0, state="sleeping") if rank else spinning(0, time, ITEM)

    history = watched(sample, 2)
    assert named(history.diagnose()) == {1: "own_code"}
    assert named(history.explain(hang()).processes) == {1: "own_code"}


def test_the_steps_just_before_a_hang_do_not_hide_a_mismatch():
    stuck = [ALL_REDUCE, ALL_REDUCE, BARRIER, ALL_REDUCE]
    history = watched(lambda rank, time: spinning(rank, time, stuck[rank] if time > 4 else LOG))
    assert named(history.explain(hang()).processes) == {2: "other_collective"}


def test_an_even_split_shows_both_groups():
    history = watched(lambda rank, time: spinning(rank, time, [ALL_REDUCE, BARRIER][rank % 2]))
    finding = finding_json(history.explain(hang()), None)
    assert finding["evidence"].endswith(
        "Ranks 0, 2: all_reduce, train.py:31; ranks 1, 3: barrier, train.py:28."
    )
    assert "different collectives" in finding["advice"]


@pytest.mark.parametrize(("ranks", "sweeps"), [(2, 3), (4, 5), (4, 20), (64, 8)])
def test_ranks_at_different_lines_by_chance_are_healthy(ranks, sweeps):
    choose = random.Random(ranks * sweeps).choices
    lines, weights = [ITEM, LOG, ALL_REDUCE, at(60)], [5, 1, 3, 1]
    for _ in range(256 // ranks // 4):
        history = watched(lambda r, t: spinning(r, t, choose(lines, weights)[0]), ranks, sweeps)
        assert named(history.diagnose()) == {}


@pytest.mark.parametrize(
    ("stacks_away", "late"), [([0, 5, 3, 0], set()), ([0, 4, 15, 0], {2}), ([0, 12, 12, 0], {1, 2})]
)
def test_a_few_stacks_at_a_rare_line_single_nobody_out(stacks_away, late):
    def sample(rank, time):
        return spinning(rank, time, LOG if time < stacks_away[rank] else ALL_REDUCE)

    assert set(named(watched(sample, sweeps=16).diagnose())) == late


@pytest.mark.parametrize(
    ("odd", "fields", "shortage"),
    [
        ({2}, lambda time: {}, "run_queue"),
        ({2}, lambda time: {"cpus": (0,)}, "pinned"),
        ({2}, lambda time: {"throttled_seconds": time / 2}, "quota"),
        ({1, 2}, lambda time: {"cpus": (0,)}, "shared_cores"),
        ({0, 1, 2, 3}, lambda time: {"cpus": (0, 1), "parent_cpus": 8}, "shared_cores"),
        ({0, 1, 2, 3}, lambda time: {"cpus": (0, 1), "parent_cpus": 2}, None),  # a small machine
    ],
)
def test_why_a_rank_is_short_of_cpu(odd, fields, shortage):
    def sample(rank, time):
        if rank in odd:
            return spinning(rank, time, cpu=0.5, queue=0.5, **fields(time))
        return spinning(rank, time, throttled_seconds=0)

    processes = watched(sample).diagnose()
    assert named(processes) == dict.fromkeys(odd if shortage else (), "short_of_cpu")
    assert {processes[rank].shortage for rank in odd} == {shortage}


def test_storage_that_fails_all_ranks_is_a_cause_with_no_suspect():
    history = watched(lambda rank, time: spinning(rank, time, cpu=0, state="disk"), sweeps=5)
    assert [(one.suspect, one.cause) for one in history.diagnose()] == [(False, "storage")] * 4


def test_a_gpu_with_more_work_is_not_blamed_on_its_host():
    history = watched(lambda rank, time: spinning(rank, time, LOG if rank == 2 else ITEM))
    assert named(history.explain(stall(cause="more_work")).processes) == {2: None}


def exiting(times, stack=None):
    def sample(rank, time):
        last = times.get(rank, 10**6)
        state = "gone" if time == last else "running"
        return spinning(rank, time, stack, state=state) if time <= last else None

    return sample


def test_the_rank_that_exits_first_is_named_and_stays_so():
    history = watched(exiting({2: 3}))
    assert named(history.diagnose()) == named(history.explain(hang()).processes) == {2: "gone"}
    watched(exiting({2: 3, 0: 22, 1: 30, 3: 30}), history=history, start=20)
    finding = history.explain(hang())
    assert named(finding.processes) == {2: "gone"}
    assert "gpumond why" not in finding_json(finding, None)["advice"]


def test_ranks_that_finish_before_rank_0_are_not_missed():
    assert named(watched(exiting({1: 3, 2: 3, 3: 3}, LOG)).diagnose()) == {}


def test_a_suspended_job_has_no_suspect_and_an_idle_one_has_processes():
    history = watched(lambda rank, time: spinning(rank, time, cpu=0, state="stopped"))
    assert [(one.suspect, one.cause) for one in history.diagnose()] == [(False, "stopped")] * 4
    idle = Finding("idle_allocation", "warning", CARDS[1:2], (), 0, 9, Unused(9, 4, 2**31, False))
    evidence = finding_json(history.explain(idle), None)["evidence"]
    assert "The program is rank 1 (GPU 1, pid 101). Rank 1 is stopped" in evidence


def test_a_context_left_on_gpu_0_is_not_a_ranks_gpu():
    history = watched(lambda r, t: spinning(r, t)._replace(gpus=tuple({"0", str(r)})), sweeps=3)
    assert [one.gpu for one in history.explain(stall()).processes] == list(CARDS)


def test_history_is_bounded_and_an_ended_finding_keeps_its_diagnosis():
    def sample(rank, time):
        late = rank == 2 and time < 20
        return spinning(rank, time, cpu=0, state="sleeping") if late else spinning(rank, time)

    history, ended = watched(sample), stall()._replace(end=19)
    before = history.explain(ended)
    watched(sample, history=history, start=20, sweeps=60)
    assert named(before.processes) == {2: "own_code"}
    assert history.explain(ended) == before
    assert named(history.diagnose(30)) == {}
    assert {len(track._records) for track in history._tracks.values()} == {constants.RANK_RECORDS}
    for pid in range(200):
        history.add(100 + pid, [spinning(10 + pid, 0), spinning(9 + pid, 0, state="gone")])
    assert len(history._tracks) <= constants.EXITED_RANKS + 1


def test_the_users_own_frame():
    read, run = Call("read", f"{LIB}/pathlib.py", 1), Call("_run_code", "<frozen runpy>", 1)
    assert spot_of((*ALL_REDUCE, run))[:2] == (ALL_REDUCE[-1], "all_reduce")
    assert spot_of(at(5, read))[:2] == (at(5)[0], "read")
    assert spot_of((read, run)).own is None
    installed = Call("fit", f"{LIB}/site-packages/ours/fit.py", 7)
    command = Call("<module>", "/v/bin/ours", 8)
    assert spot_of((*BARRIER[:-1], installed, command))[:2] == (installed, "barrier")
    fork = Call("_bootstrap", f"{LIB}/multiprocessing/process.py", 3)
    assert spot_of(at(5, read, fork)).own is None  # that line is its parent's
