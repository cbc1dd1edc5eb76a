"""Who is late, and at which line, in real jobs: `why` and `profile` must give the same answer."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.daemon import gpumond, wait_for
from tests.support.followed import SETTINGS
from tests.support.late import LateJob, line

pytestmark = [pytest.mark.system, pytest.mark.alone]

HUNG, MOVING = ("stuck", "trainer", "lightning"), ("garbage", "lengths", "even")


def look(job, *flags):
    words, env = job.why
    job.answer = json.loads(gpumond(*words, "--json", *flags, env=env).stdout)


def watch_hang(job):
    wait_for(lambda: "The job hangs" in job.said, 150)
    look(job)
    job.kill_ranks()


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """All have ended. They mostly sleep, so they run together."""
    folder = tmp_path_factory.mktemp("late")
    jobs = {kind: LateJob(folder / kind, kind) for kind in (*HUNG, *MOVING, "evaluation")}
    with ExitStack() as stack, ThreadPoolExecutor(len(HUNG)) as pool:
        for job in jobs.values():
            stack.enter_context(job).launch()
        for job in jobs.values():
            job.wait_for_ranks()
        list(pool.map(watch_hang, (jobs[kind] for kind in HUNG)))
        # These come once the rank that spins is gone, since time without a core is no turn.
        list(pool.map(lambda kind: look(jobs[kind], "--for", "15s"), MOVING))
        assert jobs["evaluation"].process.wait(150) == 0
        assert [jobs[kind].finish() for kind in MOVING] == [0] * len(MOVING)
    return jobs


def suspects(result):
    return [
        (one["pid"], one["location"].rpartition("/")[2])
        for one in result["processes"]
        if one["suspect"]
    ]


def reports(job):
    """What `profile` said at its end, and what `report` says."""
    text = gpumond("report", job.recording, env=SETTINGS).stdout
    return job.said.rpartition("gpumond on")[2], " ".join(text.split())


def test_the_rank_that_spins_waits_for_three_with_idle_gpus(jobs):
    job = jobs["stuck"]
    report = job.report()
    for result in job.answer, report["findings"][-1], report["advice"][0]:
        assert suspects(result) == [(pid, line("stuck")) for pid in job.pids[:3]]
    for text in job.answer["verdict"], job.said, *reports(job):
        assert "short of CPU" not in text and not re.search(r"(suspect|out is) GPU 3", text)


@pytest.mark.parametrize(("framework", "wait"), [("trainer", "backward"), ("lightning", "barrier")])
def test_a_checkpoint_is_told_from_the_wait_for_it(jobs, framework, wait):
    job, at = jobs[framework], line(framework)
    assert suspects(job.answer) == suspects(job.report()["advice"][0]) == [(job.pids[0], at)]
    saving, waiting = (group["where"] for group in job.answer["groups"])
    assert re.fullmatch(rf".*save_checkpoint.*, {at}", saving)
    assert re.fullmatch(rf".*{wait}, {at}", waiting)
    for text in reports(job):
        assert saving in text and waiting in text


@pytest.mark.parametrize("kind", ["garbage", "lengths"])
def test_ranks_that_take_turns_are_given_with_their_line(jobs, kind):
    job = jobs[kind]
    assert job.answer["seconds"] >= 15
    assert suspects(job.answer) == suspects(job.report()["advice"][0]) == []
    for text in job.answer["verdict"], *reports(job):
        assert "take turns to be late" in text and line(kind) in text


def test_an_even_job_has_no_turns_and_no_suspect(jobs):
    job = jobs["even"]
    assert job.answer["verdict"].startswith("No odd rank")
    assert {advice["kind"] for advice in job.report()["advice"]} <= {"host_bound"}


def test_six_evaluations_on_rank_0_are_given_with_their_line(jobs):
    job = jobs["evaluation"]
    advice = job.report()["advice"][0]
    assert (advice["kind"], suspects(advice)) == ("slow_rank", [(job.pids[0], line("evaluation"))])
    assert all(line("evaluation") in text for text in reports(job))
