"""A cause needs evidence, from the kernel or from the stacks. Without it there is only a line."""

import pytest

from gpumond.model.rank import Call, TaskSample, Thread
from gpumond.wording.ranks import cause_text, remedy
from tests.detect.test_ranks import ITEM, LIB, LOG, TORCH, at, spinning, watched


def library(function, file):
    return Call(function, f"{LIB}/{file}", 1)


WAIT = library("wait", "threading.py")
QUEUE = at(50, WAIT, library("get", "queue.py"))
DOWNLOAD = at(50, library("readinto", "socket.py"), library("urlopen", "urllib/request.py"))
FILELOCK = at(50, library("acquire", "site-packages/filelock/_api.py"))
BUILD = at(50, Call("wait", f"{TORCH}/utils/file_baton.py", 1), Call("load", f"{TORCH}/u.py", 1))
SHUTDOWN = (library("_shutdown", "threading.py"),)
STARVING = at(20, Call("_try_get_data", f"{TORCH}/utils/data/dataloader.py", 1))
RESTING = (Call("_worker_loop", f"{TORCH}/utils/data/_utils/worker.py", 1),)
FETCHING = Call("fetch", f"{TORCH}/utils/data/_utils/fetch.py", 1), *RESTING

# What the kernel shows, what the stack shows, and the cause. With `polling` None, wchan is hidden.
SLEEPS = [
    ({"polling": False, "asleep_for": "lock"}, LOG, "lock"),
    ({"polling": True, "at_lock": True}, LOG, "lock"),
    ({"at_lock": True}, LOG, "lock"),
    ({"polling": False}, FILELOCK, "lock"),
    ({"polling": False}, BUILD, "lock"),
    ({"polling": False, "reading": True, "asleep_for": "network"}, LOG, "network"),
    ({"polling": True}, DOWNLOAD, "network"),
    ({}, DOWNLOAD, "network"),
    ({"polling": False, "reading": True}, LOG, "storage"),
    ({"polling": False, "reading": True, "asleep_for": "other"}, LOG, None),
    ({"polling": True}, LOG, None),
    ({}, LOG, None),
]


def asleep(stack, pid=102, **seen):
    return TaskSample(pid, "sleeping", 1, 0, stack=stack, **seen)


def diagnosis(main, loaders=lambda time: (), ranks=4, peers_threads=()):
    """Of rank 2, or of the only one. The others spin, as under NCCL."""

    def sample(rank, time):
        one = spinning(rank, time, ITEM)
        if rank == 2 or ranks == 1:
            return one._replace(main=main, loaders=loaders(time))
        return one._replace(main=one.main._replace(threads=peers_threads))

    found = watched(sample, ranks).diagnose()
    assert [one.suspect for one in found] == [rank == 2 for rank in range(ranks)]
    return found[min(2, ranks - 1)]


@pytest.mark.parametrize(("seen", "stack", "cause"), SLEEPS)
def test_what_a_rank_sleeps_for(seen, stack, cause):
    found = diagnosis(asleep(stack, **seen))
    assert (found.cause, found.place.own.line, bool(remedy(found))) == (cause, 50, bool(cause))
    assert diagnosis(asleep(stack, **seen), ranks=1).cause == cause


@pytest.mark.parametrize(("seen", "stack", "cause"), [*SLEEPS, ({"polling": False}, LOG, None)])
def test_what_one_of_its_workers_sleeps_for(seen, stack, cause):
    def loaders(time):
        workers = asleep(RESTING, 7, polling=True), asleep((*stack, *FETCHING), 8, **seen)
        return tuple(one.with_stack(None) for one in workers) if time % 4 else workers

    found = diagnosis(asleep(STARVING, polling=True), loaders)
    assert (found.cause, found.in_loader, found.place.own.line) == (cause, True, 50)
    assert cause_text(found).startswith("Its data loader " + "is behind: " * (not cause))


def thread(function, line, *inner, running=False):
    own = Call(function, "/home/a/data.py", line)
    return Thread("", (*inner, own, library("run", "threading.py")), running)


HEARTBEAT, PREFETCH = thread("beat", 5), thread("prefetch", 9)
AHEAD = thread("prefetch", 10, WAIT, library("put", "queue.py"))


@pytest.mark.parametrize(
    ("threads", "ranks", "line"),
    [
        ((HEARTBEAT, PREFETCH), 4, 9),
        ((HEARTBEAT,), 4, None),  # the prefetch thread has died
        ((PREFETCH, thread("log", 3, WAIT)), 1, 9),
        ((HEARTBEAT, thread("prefetch", 9, running=True)), 1, 9),
        ((HEARTBEAT, PREFETCH), 1, None),
    ],
)
def test_the_thread_that_a_rank_waits_for(threads, ranks, line):
    main = asleep(QUEUE, polling=True, threads=threads)
    found = diagnosis(main, ranks=ranks, peers_threads=(HEARTBEAT, AHEAD))
    expected = ("slow_thread", line) if line else (None, 50)
    assert (found.cause, found.place.own.line) == expected


def loader_at_work(share, stacks):
    """It computes for this share of its time. `stacks` has those that were taken, by their time."""
    return lambda time: (TaskSample(7, "sleeping", share * time, 0, True, stack=stacks(time)),)


DECODING = *at(48), *FETCHING


@pytest.mark.parametrize(
    ("threads", "expected"), [((PREFETCH,), ("slow_thread", 9)), ((), (None, 50))]
)
def test_one_stack_does_not_blame_a_loader_that_mostly_rests(threads, expected):
    loaders = loader_at_work(0.03, {1: DECODING, 4: RESTING}.get)
    found = diagnosis(asleep(QUEUE, polling=True, threads=threads), loaders)
    assert (found.cause, found.place.own.line, found.in_loader) == (*expected, False)


PINNED = at(20, WAIT, library("get", "queue.py"), STARVING[0])


@pytest.mark.parametrize(("stack", "cause"), [(QUEUE, "slow_thread"), (PINNED, "busy_loader")])
def test_a_busy_thread_and_a_half_busy_loader_are_told_apart_by_the_wait(stack, cause):
    loaders = loader_at_work(0.5, lambda time: DECODING if time % 2 else RESTING)
    assert diagnosis(asleep(stack, polling=True, threads=(PREFETCH,)), loaders).cause == cause


@pytest.mark.parametrize("ranks", [1, 4])
def test_a_main_thread_that_has_ended(ranks):
    assert diagnosis(asleep(SHUTDOWN), ranks=ranks).cause == "main_ended"
