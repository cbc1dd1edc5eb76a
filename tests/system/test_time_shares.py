"""Shares of time against a real job that times its own phases, and the files made of its stacks."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpumond.cli.main import main
from tests.support.browser import browser, page  # noqa: F401
from tests.support.stacks import COLLECTIVE, DATA, rank, record, stack

# ruff: noqa: F811
pytestmark = pytest.mark.system

SCRIPT = Path(__file__).parents[1] / "support/timed_train.py"
GPUMOND = sys.executable, "-m", "gpumond"
LOOK_SECONDS = int(os.environ.get("GPUMOND_TEST_LOOK", "25"))  # longer for docs/benchmarks.md
HOSTILE = '</script><img src=x onerror="document.title=1">{{ 7*7 }}<!--'


def gpumond(*arguments):
    command = [*GPUMOND, *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def has_shares(recording):
    groups = gpumond("report", recording, "--json")["time_shares"]
    return all(0 < (group["margin"] or 0) < 0.28 for group in groups if group["ranks"])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """It runs under `profile`, and `why` looks at it meanwhile."""
    folder = tmp_path_factory.mktemp("timed")
    command = [*GPUMOND, "profile", "-o", folder / "run.jsonl.gz", "--", sys.executable]
    command += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", SCRIPT, folder]
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as profile:
        try:
            log, deadline = folder / "phases1", time.monotonic() + 120
            while not log.exists() or "collective" not in log.read_text():
                assert profile.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            start = time.time()
            flags = "--json", "--speedscope", folder / "why.json", "--for", f"{LOOK_SECONDS}s"
            why, end = gpumond("why", "--pid", profile.pid, *flags), time.time()
            while not has_shares(folder / "run.jsonl.gz"):  # a slow machine takes fewer stacks
                assert time.time() < end + 120
                time.sleep(2)
        finally:
            (folder / "finish").touch()
        summary = profile.communicate(timeout=120)[1]
    saved = "--speedscope", folder / "report.json"
    report = gpumond("report", folder / "run.jsonl.gz", "--json", *saved)
    return SimpleNamespace(folder=folder, why=why, look=(start, end), report=report, said=summary)


def timed_seconds(job, ranks, start=0, end=float("inf")):
    seconds = Counter()
    for number in ranks:
        for line in (job.folder / f"phases{number}").read_text().splitlines():
            phase, began, ended = json.loads(line)
            seconds[phase] += max(0, min(ended, end) - max(began, start))
    return seconds


def check(group, truth):
    """Within 4.5 standard errors, so that chance does not fail it."""
    print(f"\n{group['name']}: {group['samples']} samples, margin {group['margin']:.1%}")
    for phase, share in truth.items():
        found = group["shares"].get(phase, 0)
        print(f"  {phase}: timed {share:.1%}, sampled {found:.1%}")
        error = 4.5 * (share * (1 - share)) ** 0.5 * group["margin"] + 3 * group["margin"] ** 2
        assert found == pytest.approx(share, abs=error)


def test_why_agrees_with_the_jobs_own_timers(job):
    first, second = sorted(job.why["time_shares"], key=lambda group: group["ranks"])
    for group in first, second:
        seconds = timed_seconds(job, group["ranks"], *job.look)
        check(group, {phase: each / seconds.total() for phase, each in seconds.items()})
    assert (first["lines"][0]["work"], second["lines"][0]["work"]) == ("checkpoint", "collective")
    lines = SCRIPT.read_text().splitlines()
    [data] = (line["location"] for line in first["lines"][:4] if line["work"] == "data")
    assert "the slow read" in lines[int(data.rpartition(":")[2]) - 1]


def test_the_report_agrees_with_them_too(job):
    groups = [group for group in job.report["time_shares"] if group["ranks"]]
    assert sorted(number for group in groups for number in group["ranks"]) == [0, 1]
    for group in groups:
        seconds = timed_seconds(job, group["ranks"])
        steps = "data", "checkpoint", "collective"  # the untimed start-up has the other kinds too
        check(group, {phase: seconds[phase] / group["seconds"] for phase in steps})
        assert f"  {group['name']} ({group['samples']} samples" in job.said


def test_saved_stacks_follow_speedscopes_own_schema(job, tmp_path):
    flags = "--silent", "--no-audit", "--no-fund", "--ignore-scripts", f"--prefix={tmp_path}"
    subprocess.run(["npm", "install", *flags, "speedscope@1.25.0", "ajv@8.17.1"], check=True)
    script = """
        const schema = require("speedscope/dist/release/file-format-schema.json");
        const valid = new (require("ajv"))({ strict: false }).compile(schema);
        console.log(valid(JSON.parse(require("fs").readFileSync(0))));
    """

    def is_valid(text):
        done = subprocess.check_output(["node", "-e", script], cwd=tmp_path, input=text, text=True)
        return json.loads(done)

    for name in "why.json", "report.json":
        text = (job.folder / name).read_text()
        assert is_valid(text) and not is_valid(text.replace('"seconds"', '"s"'))
        assert "all_reduce" in text


@pytest.fixture
def flame(page, tmp_path):
    odd = stack(50, f"{HOSTILE.replace('/', '')}.py:{HOSTILE}")
    rounds = ([rank(0, odd if t % 4 == 1 else DATA), rank(1, COLLECTIVE)] for t in range(101))
    recording, path = record(tmp_path / "run.jsonl.gz", rounds), tmp_path / "run.html"
    assert main(["report", str(recording), "--html", str(path)]) == 0
    page.goto(path.as_uri())
    assert page.locator(".flame").count() == 2
    return page.locator(".flame").first


def test_the_flame_graph_has_widths_by_time_and_zooms(flame):
    def width(text):
        whole = flame.locator(".frames").bounding_box()["width"]
        return flame.get_by_role("button", name=text).bounding_box()["width"] / whole

    assert width("__next__") == pytest.approx(0.75, abs=0.005)
    flame.get_by_role("button", name="train.py:20").hover()
    assert flame.get_by_role("status").inner_text() == "75.0% train, /home/u/train.py:20"
    flame.get_by_role("button", name="train.py:20").click()
    assert width("__next__") == pytest.approx(1) and flame.get_by_role("button").count() == 3
    flame.get_by_role("button", name="all", exact=True).press("Enter")
    assert width("train.py:50") == pytest.approx(0.25, abs=0.005)


def test_frames_stay_text(page, flame):
    flame.get_by_role("button", name=HOSTILE).hover()
    assert HOSTILE in flame.get_by_role("status").inner_text()
    assert HOSTILE in page.locator(".lines").first.inner_text()
    assert not page.locator("img").count()


def test_the_flame_graph_follows_a_dark_scheme(page, flame):
    colour = "frame => getComputedStyle(frame).backgroundColor.match(/\\d+/)[0]"
    frame = flame.get_by_role("button", name="train.py:20")
    assert int(frame.evaluate(colour)) > 200
    page.emulate_media(color_scheme="dark")
    assert int(frame.evaluate(colour)) < 150
