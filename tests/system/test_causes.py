"""What holds a rank of a real torchrun job up, by `why` and by the report of its `profile`."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.daemon import gpumond, wait_for
from tests.support.followed import FollowedJob
from tests.support.torchjob import CAUSES, SUSPECT, location

pytestmark = [pytest.mark.system, pytest.mark.alone]

# For each job, a hang that it gets over and one that it does not.
HANGS = ("loader_lock", "main_ended"), ("flock", "raised"), ("download", "out_of_batches")
ONE_AT_A_TIME = threading.Lock()
HEALTHY_SECONDS = 4  # of work, which a hang is measured against
PATIENCE = 90
BARRIER = "another collective", "raised an exception", "run out of batches"
WORDS = {
    "loader_lock": ("data loader", "waits for a lock", "holds the lock"),
    "flock": ("waits for a lock", "lslocks"),
    "download": ("waits for the network", "timeout"),
    "prefetch": ("that thread's busy samples are in prefetch", "Make that thread's line faster"),
    "main_ended": ("its main thread has ended", "read its traceback"),
    "raised": BARRIER,
    "out_of_batches": BARRIER,
}


def why(job):
    """One look at a time, and again if a crowded machine gave it too few stacks."""
    for _ in range(3):
        with ONE_AT_A_TIME:
            answer = json.loads(gpumond("why", "--json", "--pid", job.process.pid).stdout)
        if any(one["suspect"] for one in answer["processes"]):
            break
    return answer


def hang_twice(job, causes):
    answers = []
    for number, planted in enumerate(causes, 1):
        if answers:
            job.plant("healthy")
            time.sleep(12)  # a whole bucket of work ends a hang
        job.plant(planted)
        time.sleep(1)  # a step or two
        answers.append(why(job))
        wait_for(lambda n=number: job.said.count("The job hangs") >= n, PATIENCE)
    job.kill_ranks()
    job.process.wait(PATIENCE)
    hangs = [one for one in job.report()["findings"] if one["kind"] == "hang"]
    return zip(causes, zip(answers, hangs, strict=True), strict=True)


def slow_down(job):
    job.plant("prefetch")
    time.sleep(30)  # no finding comes sooner
    answer, deadline = why(job), time.monotonic() + PATIENCE
    while not (findings := job.report()["findings"]):
        assert time.monotonic() < deadline, "the recording shows no finding"
        time.sleep(3)  # seldom, since reading it takes a core
    return answer, findings[0]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """The jobs mostly sleep, so they run together."""
    folder = tmp_path_factory.mktemp("causes")
    jobs = [FollowedJob(folder / causes[0]) for causes in HANGS]
    jobs.append(FollowedJob(folder / "prefetch"))
    jobs[-1].env["TORCHJOB_PREFETCH"] = "1"
    with ExitStack() as stack, ThreadPoolExecutor(len(jobs)) as pool:
        for job in jobs:
            stack.enter_context(job).launch()
        for job in jobs:
            job.wait_for_ranks()
        time.sleep(HEALTHY_SECONDS)
        slow, hung = pool.submit(slow_down, jobs[-1]), pool.map(hang_twice, jobs, HANGS)
        return dict(pair for pairs in hung for pair in pairs) | {"prefetch": slow.result()}


@pytest.mark.parametrize("planted", WORDS)
def test_the_cause_and_its_line(seen, planted):
    look, finding = seen[planted]
    for answer, text in (look, look["verdict"]), (finding, finding["evidence"]):
        named = [one for one in answer["processes"] if one["suspect"] or one["cause"]]
        assert [(one["rank"], one["suspect"], one["cause"], one["location"]) for one in named] == [
            (SUSPECT, True, CAUSES[planted], location(planted))
        ]
        assert all(words in f"{text} {answer['advice']}" for words in WORDS[planted])
        assert not any(wrong in f"{text} {answer['advice']}" for wrong in ("storage", "own code"))
