"""Real torchrun jobs under `gpumond profile`: from the GPU to the rank to the line of code."""

import json
import os
import stat
import time
from contextlib import ExitStack

import pytest

from gpumond.history.options import LogOptions
from gpumond.history.reader import read_log
from tests.support.daemon import children, gpumond, wait_for
from tests.support.followed import SETTINGS, FollowedJob
from tests.support.torchjob import CAUSES, RANKS, SUSPECT, location

pytestmark = [pytest.mark.system, pytest.mark.alone]

SLOW = "storage", "slow_logging", "short_of_cpu"
HEALTHY_SECONDS, SLOW_SECONDS = 4, 35  # no finding comes sooner
# It fails at the first hang, and ends the job at the second.
ON_HANG = """
n=$GPUMOND_HANG_NUMBER
cp "$GPUMOND_HANG_STACKS" seen-$n; cp "$GPUMOND_HANG_RECORDING" recorded-$n.gz
echo "$GPUMOND_HANG_RANKS $GPUMOND_HANG_RANK_PIDS $GPUMOND_HANG_CAUSE" >> facts
[ $n = 2 ] || exit 3
kill $GPUMOND_HANG_PID
"""


def start(stack, jobs):
    for job in jobs:
        stack.enter_context(job).launch()
    for job in jobs:
        job.wait_for_ranks()
    time.sleep(HEALTHY_SECONDS)


def hang_twice(job):
    job.plant("stopped")
    wait_for(lambda: "command failed" in job.said, 60)
    job.plant("healthy")
    time.sleep(12)  # a whole bucket of work ends a hang
    job.plant("mismatch")
    job.process.wait(60)


def starve(job):
    job.plant("short_of_cpu")
    (loader,) = children(job.pids[SUSPECT])
    wait_for(lambda: children(loader))
    os.setpriority(os.PRIO_PROCESS, loader, 4)  # below its rivals, for a finding in half the time


def finish_with_finding(job):
    """Reads the recording as it grows. If nothing comes, the job's own test says so."""
    deadline = time.monotonic() + 40
    while not job.report()["findings"] and time.monotonic() < deadline:
        time.sleep(3)
    assert job.finish() == 0


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """All have ended. They mostly sleep, so all run together but the one that fills a core."""
    folder = tmp_path_factory.mktemp("ranks")
    jobs = {name: FollowedJob(folder / name) for name in ("healthy", *SLOW)}
    jobs["hung"] = FollowedJob(folder / "a $(b) c", "--on-hang", ON_HANG)
    with ExitStack() as stack:
        start(stack, [job for name, job in jobs.items() if name != "short_of_cpu"])
        end = time.monotonic() + SLOW_SECONDS
        for name in "storage", "slow_logging":
            jobs[name].plant(name)
        hang_twice(jobs["hung"])
        time.sleep(max(0, end - time.monotonic()))
        for name in "storage", "slow_logging":
            finish_with_finding(jobs[name])
        assert jobs["healthy"].finish() == 0
        start(stack, [last := jobs["short_of_cpu"]])
        starve(last)
        time.sleep(SLOW_SECONDS)
        finish_with_finding(last)
    return jobs


def suspects(finding):
    fields = "rank", "gpu", "pid", "cause", "location"
    return [tuple(map(one.get, fields)) for one in finding["processes"] if one["suspect"]]


def short(planted):
    return location(planted).rpartition("/")[2]


@pytest.mark.parametrize("planted", SLOW)
def test_a_slow_rank_is_named_with_its_cause_and_line(jobs, planted, tmp_path):
    job = jobs[planted]
    report, pid = job.report(), job.pids[SUSPECT]
    (finding,), advice = report["findings"], report["advice"][0]
    assert suspects(finding) == [(SUSPECT, SUSPECT, pid, CAUSES[planted], location(planted))]
    assert [one["pid"] for one in finding["processes"]] == job.pids
    assert (advice["kind"], suspects(advice)) == ("slow_rank", suspects(finding))
    text = gpumond("report", job.recording, "--html", tmp_path / "page.html").stdout
    for view in job.said, " ".join(text.split()), (tmp_path / "page.html").read_text():
        assert f"rank 2 (gpu 2, pid {pid})" in view.lower()
        assert short(planted) in view


def test_advice_differs_by_cause_and_blames_the_loader_only_with_evidence(jobs):
    advice = {name: jobs[name].report()["advice"][0] for name in SLOW}
    assert len({one["action"] for one in advice.values()}) == len(SLOW)
    for word, causes in ("loader", {"storage", "short_of_cpu"}), ("storage", {"storage"}):
        said = {name for name, one in advice.items() if word in one["evidence"] + one["action"]}
        assert said == causes


def test_a_healthy_job_is_sampled_and_gets_no_finding(jobs):
    report = jobs["healthy"].report()
    assert report["findings"] == []
    # On a crowded machine its GPUs may rightly read as idle between steps.
    assert {advice["kind"] for advice in report["advice"]} <= {"host_bound"}
    assert not any(suspects(advice) for advice in report["advice"])
    frames = read_log(str(jobs["healthy"].recording), LogOptions())[1]
    stacked = {one.main.pid for frame in frames for one in frame.ranks if one.main.stack}
    assert stacked >= set(jobs["healthy"].pids)


def hangs(report):
    return [finding for finding in report["findings"] if finding["kind"] == "hang"]


def test_a_stopped_rank_and_a_mismatched_collective_are_named(jobs):
    job = jobs["hung"]
    stopped, mismatch = hangs(job.report())
    rank = SUSPECT, SUSPECT, job.pids[SUSPECT]
    assert [one[:4] for one in suspects(stopped)] == [(*rank, "stopped")]
    assert suspects(mismatch) == [(*rank, "other_collective", location("mismatch"))]
    waiting = [one["location"] for one in mismatch["processes"] if not one["suspect"]]
    assert waiting == [location("waiting")] * (RANKS - 1)
    summary = job.said.rpartition("gpumond on")[2]
    assert "The job hung" in summary
    for text in summary, gpumond("report", job.recording, env=SETTINGS).stdout:
        assert not any(live in text for live in ("py-spy", "gpumond why", "kill -CONT"))


def test_each_hang_is_said_once_and_its_command_can_end_the_job(jobs):
    job = jobs["hung"]
    _, _, second = job.said.rpartition("gpumond on")[0].split("The job hangs")
    assert f"Ranks 0, 1, 3: all_reduce, {short('waiting')}" in second
    assert f"barrier, {short('mismatch')}" in second
    facts = [f"2 {job.pids[SUSPECT]} {cause}" for cause in ("stopped", "other_collective")]
    assert (job.folder / "facts").read_text().splitlines() == facts
    assert job.said.count("command failed (exit code 3)") == 1
    assert job.process.returncode != 0


def test_all_is_on_disk_before_the_command_runs_and_for_the_owner_alone(jobs):
    job = jobs["hung"]
    stacks = (job.folder / "seen-2").read_text()
    assert stacks.count("'s loader, pid") == stacks.count("_worker_loop") == RANKS
    assert stacks.count(f"train, {location('waiting')}") == RANKS - 1
    assert f"train, {location('mismatch')}" in stacks
    cut = gpumond("report", "--json", job.folder / "recorded-2.gz", env=SETTINGS)
    assert suspects(hangs(json.loads(cut.stdout))[-1])[0][-1] == location("mismatch")
    for path in job.recording, job.folder / "run-stacks-2.txt":
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
