"""`gpumond job` on made-up jobs that went wrong, at sites that differ, in both servers."""

import contextlib
import io
import json
import math
import time
from types import SimpleNamespace

import pytest

from gpumond.cli.main import main
from gpumond.model.split import TimeSplit
from tests.support import backfill
from tests.support.backfill import Finding, Job, Node, Series
from tests.support.gateway import gateway, relay, thanos
from tests.support.prometheus import fetch

pytestmark = pytest.mark.system

HOUR, DAY, INTERVAL = 3600, 86400, 30
NOW = int(time.time())
START = NOW - 2 * DAY
END = START + HOUR
WAITS, WORKS, RESTS = TimeSplit(0.4, 0.6), TimeSplit(working=1), TimeSplit(idle=1)
MIG = {"hopper": TimeSplit(0.6, idle=0.4), "ampere": TimeSplit(idle=0.4, unknown=0.6)}
ODD = 'a"b\\.*|{c}'


def nodes(job_id, *splits, gpus=2, **more):
    return [Node(f"{job_id}{n}", gpus, split=split, **more) for n, split in enumerate(splits)]


def scraped(job, interval=INTERVAL, without=(), rules=True):
    span = job.start - 60, min(job.end + 300, NOW)
    always = list(range(job.start, min(job.end, NOW), interval))
    for each in job.nodes if rules else ():
        yield Series("node:gpumond_active:info", each.labels, always, [1] * len(always))
    for series in backfill.history(job.nodes, [job], *span, interval):
        if not any(word in series.name for word in without):
            yield series


def recorded(job, node, times, index=None, **verdict):
    """What the recording rules leave of a verdict that held at `times`."""
    verdict = {"kind": "straggler", "cause": "slowed", "severity": "warning"} | verdict
    for gpu in range(node.gpus) if index is None else [index]:
        labels, when = node.gpu_labels(gpu) | {"job_id": job.id}, list(times)[gpu:]
        yield Series("job_gpu:gpumond_holdup:info", labels | verdict, when, [1] * len(when))
        yield Series("job_gpu:gpumond_waited_for:ratio", labels, when, [0.6] * len(when))


def unaware(series):
    """As from nodes that have waited since the job began, and count it as work."""
    for one in series:
        if "waiting" in one.name:
            one = one._replace(values=[0] * len(one.times))
        elif one.name == "gpumond_job_gpu_working_seconds_total":
            one = one._replace(values=[2 * (min(t, END) - START) for t in one.times])
        yield one


def copied(series, **labels):
    """A second scraper or target, a little later, which missed ten minutes."""
    for name, own, times, values in series:
        kept = [n for n, t in enumerate(times) if not START + 600 < t < START + 1200]
        yield Series(name, own | labels, [times[n] + 7 for n in kept], [values[n] for n in kept])


def straggler(job_id, cause="more_work", **more):
    both = nodes(job_id, None, None)
    finding = Finding("straggler", [(both[1], 1)], cause=cause)
    return Job(job_id, START, END, both, findings=[finding], **more)


def measured_jobs():
    """As from nodes that measure waiting and the step."""
    for cause in "", "turns":
        job = Job(f"all{cause}", START, END, nodes(f"all{cause}", WAITS, WAITS))
        job.findings = [Finding("waiting", cause=cause)]
        yield from scraped(job)
    job = Job("briefly", START, END, nodes("briefly", None, None))
    job.findings = [Finding("waiting", start=END - 900)]
    yield from scraped(job)
    for name, until in ("explained", END), ("half", START + HOUR // 2):
        job = Job(name, START, END, nodes(name, WAITS, WAITS, WAITS))
        suspect = Finding("straggler", [(job.nodes[1], 1)], end=until, cause="more_work")
        job.findings = [Finding("waiting", on=job.nodes[::2]), suspect]
        yield from scraped(job)

    def step(t):
        return (0.24 if t < START + 2400 else 0.31) * (
            2 if (t - START) // INTERVAL % 11 == 9 else 1
        )

    paced = {"step_seconds": step, "flops_ratio": 0.42, "unsplit": 0}
    yield from scraped(Job("paced", START, END, nodes("paced", WORKS, WORKS, gauges=paced)))
    light = nodes("light", WORKS, WORKS, gauges={"unsplit": lambda t: int(t > START + HOUR / 4)})
    yield from scraped(Job("light", START, END, light), without=["gpu_waiting_ratio"])


def jobs():
    yield from measured_jobs()
    whole = range(START + 120, END, INTERVAL)
    job = Job("slow", START, END, nodes("slow", WAITS, WORKS, WAITS))
    yield from scraped(job)
    yield from recorded(job, job.nodes[1], whole, cause="more_work")
    job = Job("seen", START, END, nodes("seen", WAITS, WORKS, WAITS))
    yield from scraped(job, rules=False)
    job = Job("blind", START, END, nodes("blind", WAITS, WORKS, WAITS))
    yield from unaware(scraped(job, rules=False))
    for name, split in MIG.items():
        job = Job(name, START, END, nodes(name, split, gpus=1), mig=0.25)
        yield from scraped(job, without=["gpu_utilization", "gpu_waiting_ratio"])
    job = Job("ruled", START, END, nodes("ruled", WAITS, WORKS, WAITS))
    yield from (series := [*unaware(scraped(job)), *recorded(job, job.nodes[1], whole)])
    yield from copied(series, replica="b")

    job = Job("blips", START, START + DAY, nodes("blips", WORKS, WORKS, gpus=1))
    yield from scraped(job, 120)
    yield from recorded(job, job.nodes[1], range(START + 300, job.end, 600))

    job = Job("hang", START, END, nodes("hang", None, None))
    stalled = Finding("power_util_mismatch", [(job.nodes[1], 0)], start=END - 620, end=END - 300)
    hang = Finding("hang", [(job.nodes[1], 0)], "critical", END - 600, None, "", "stopped", "2")
    job.findings = [stalled, hang, Finding("straggler", [(job.nodes[0], 1)], cause="more_work")]
    yield from scraped(job)
    job = Job("alone", START, END, nodes("alone", TimeSplit(waiting=1), RESTS, RESTS))
    job.findings = [Finding("hang", severity="critical")]
    yield from (s for s in scraped(job) if "finding" not in s.name or "alone0" in str(s.labels))
    yield from recorded(job, job.nodes[0], whole, kind="hang", cause="", severity="critical")

    # The XID ends a long job, so that no scrape sees both.
    job = Job("xid", START, START + DAY + 70, nodes("xid", WORKS))
    fault = Finding("gpu_fault", [(job.nodes[0], 1)], "critical", job.end - 2, xid="79")
    over = Finding("throttled", [(job.nodes[0], 0)], start=START + HOUR, end=job.end - 400)
    job.findings = [fault, over]
    yield from scraped(job, 120)

    yield from (series := list(scraped(straggler("twice"))))
    yield from copied(series, replica="b")
    yield from copied((s for s in series if "twice1" in s.labels["instance"]), instance="10.0.0.5")
    yield from scraped(straggler("hidden", user="", account=""))
    job = straggler("dropped")
    job.nodes[0].down = ((START + 600, START + 1200),)
    yield from scraped(job, without=("_total", "job_cpus", "job_peak", "job_host"))
    yield from scraped(straggler("lacks"), without=["job_gpu_working"])
    for one in scraped(straggler("inf")):
        if one.name.endswith(("_total", "_watts", "_ratio", "_bytes", "_seconds")):
            one.values[len(one.values) // 2] = math.inf
        yield one
    yield from scraped(Job(ODD, START, END, nodes("odd", None), user="e\x1b[2Jve"))
    yield from scraped(Job("running", NOW - HOUR, NOW + HOUR, nodes("running", None, None)))
    for cluster, late in ("Home", 0), ("away", HOUR):
        yield from scraped(Job("7", START + late, END + late, nodes("n", None, cluster=cluster)))


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    """With limits so low that the ranges must be asked in parts."""
    folder, series = tmp_path_factory.mktemp("cases"), [s for s in jobs() if s.times]
    finite = [s for s in series if math.inf not in s.values]  # its import takes only JSON
    with (
        backfill.prometheus(folder / "p", series, "--query.max-samples=2500") as first,
        backfill.victoria_metrics(folder / "v", finite, "-search.maxPointsPerTimeseries=300") as vm,
    ):
        yield {"prometheus": first, "victoria": vm}


@pytest.fixture(params=["prometheus", "victoria"])
def url(request, urls):
    return urls[request.param]


def says(url, *words, code=0):
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        done = main(["job", f"--prometheus.url={url}", "--since=7d", *map(str, words)])
    assert done == code, output.getvalue()
    return output.getvalue()


def report(url, *words):
    return json.loads(says(url, *words, "--json"))


def findings(found):
    return [(f["kind"], f["node"], f["suspects"], f["cause"]) for f in found["findings"]]


@pytest.mark.parametrize(("job", "cause"), [("slow", "more_work"), ("ruled", "slowed")])
def test_a_whole_node_is_slow(url, job, cause):
    found = report(url, job)
    assert found["verdict"]["text"] == f"GPUs 0, 1 on {job}1 hold the rest up"
    assert findings(found) == [("straggler", f"{job}1", [0, 1], cause)]
    assert found["findings"][0]["waiting_ratio"] == pytest.approx(0.6)


def test_the_rules_cause_decides_whether_it_is_the_machine(url):
    assert "This is the machine" in report(url, "ruled")["advice"][0]["action"]
    assert "This is the machine" not in report(url, "slow")["advice"][0]["action"]


@pytest.mark.parametrize(
    ("job", "split"), [("hopper", [540, None, 360, 0]), ("ampere", [None, None, 360, 540])]
)
def test_what_mig_cannot_measure_is_a_dash(url, job, split):
    found = report(url, job)
    for row in found["total"], *found["gpus"]:
        assert [row[f"{state}_seconds"] for state in TimeSplit._fields] == split
    [note] = found["unchecked"]
    assert "as under MIG" in note
    assert "0% waiting" not in says(url, job)


@pytest.mark.parametrize(
    ("cause", "words"), [(None, "no GPU here is shown to be the cause"), ("turns", "take turns")]
)
def test_all_wait(url, cause, words):
    found = report(url, job := f"all{cause or ''}")
    assert findings(found) == [("waiting", f"{job}{n}", [], cause) for n in range(2)]
    assert found["verdict"]["text"].startswith("The GPUs wait about 60% of the time")
    assert words in found["verdict"]["text"]
    assert "waited about 60% of the time" in found["findings"][0]["evidence"]
    assert "files" not in says(url, job)


def test_nodes_that_wait_at_the_same_time_count_that_time_once(url):
    assert "for 15 min" in report(url, "briefly")["verdict"]["text"]


def test_a_suspect_on_another_node_explains_waiting_while_it_lasts(url):
    found = report(url, "explained")
    assert findings(found) == [("straggler", "explained1", [1], "more_work")]
    assert found["verdict"]["text"] == "GPU 1 on explained1 holds the rest up"
    rest = [f["start"] for f in report(url, "half")["findings"] if f["kind"] == "waiting"]
    assert rest == [START + HOUR // 2] * 2


def test_step_time_flops_and_a_change_of_pace(url):
    found = report(url, "paced")
    assert found["total"]["step_seconds"] == 0.24
    assert found["total"]["flops_ratio"] == pytest.approx(0.42)
    [change] = found["pace_changes"]
    assert change["time"] == pytest.approx(START + 2400, abs=3 * INTERVAL)
    text = " ".join(says(url, "paced").split())
    assert "from 0.24 to 0.31 s" in text and "micro-batch" in text
    assert not found["unchecked"]
    assert report(url, "slow")["total"]["step_seconds"] is None


def test_busy_time_that_could_not_be_split_is_not_called_work(url):
    found = report(url, "light")
    assert found["total"]["unsplit_seconds"] == pytest.approx(0.75 * 4 * HOUR, rel=0.03)
    [note] = found["unchecked"]
    assert note.startswith("On light0, light1:") and "only counts as busy" in note
    assert found["verdict"]["state"] == "unknown" and "worked" not in found["verdict"]["text"]


@pytest.mark.parametrize("job", ["blind", "seen"])
def test_without_the_rules_no_node_is_named_and_nothing_is_called_fine(url, job):
    found = report(url, job)
    assert found["verdict"]["state"] != "fine" and not found["findings"]
    assert not any(gpu["suspect"] for gpu in found["gpus"])
    [note] = found["unchecked"]
    assert note.startswith("Could not compare the job's nodes") and "gpumond rules" in note


def test_a_verdict_now_and_then_does_not_stand_for_the_whole_job(url):
    found = report(url, "blips")
    assert (found["verdict"]["state"], found["findings"]) == ("fine", [])


def test_a_hang(url):
    found = report(url, "hang")
    assert found["verdict"]["text"] == "The job hung"
    assert findings(found)[1:] == [("hang", "hang1", [0], None)]
    evidence = {advice["kind"]: advice["evidence"] for advice in found["advice"]}
    assert "Rank 2 (GPU 0) on hang1 is stopped" in evidence["hang"]
    assert evidence["slow_rank"].startswith("For 50 min")
    assert report(url, "alone")["advice"][0]["evidence"].endswith(" GPUs 0, 1 on alone0.")


def test_an_xid_that_ends_the_job(url):
    found = report(url, "xid")
    assert found["verdict"]["text"] == "A GPU had a fault during the run"
    throttled, fault = found["findings"]
    assert fault["evidence"].startswith("GPU 1 reported XID 79")
    assert throttled["end"] == found["end"] - 400


@pytest.mark.parametrize("job", ["twice", "hidden"])
def test_second_scrapers_and_hidden_users_change_little(url, job):
    found, split = report(url, job), backfill.USUAL
    assert found["nodes"] == [f"{job}0", f"{job}1"]
    assert findings(found) == [("straggler", f"{job}1", [1], "more_work")]
    total = [found["total"][f"{state}_seconds"] for state in split._fields]
    assert total == pytest.approx([4 * HOUR * share for share in split], abs=0.01 * 4 * HOUR)
    assert found["job"]["user"] == (None if job == "hidden" else "ada")
    assert ("web.trusted-clients" in says(url, job)) == (job == "hidden")
    assert (found["job"]["state"], found["job"]["other_runs"]) == ("ended", [])
    assert not found["unchecked"]


def test_without_counters_what_was_not_scraped_is_unknown(url):
    found = report(url, "dropped")
    assert found["total"]["unknown_seconds"] == pytest.approx(2 * 600, abs=4 * 2 * INTERVAL)
    assert found["total"]["working_seconds"] == pytest.approx(0.7 * (4 * HOUR - 1200), rel=0.02)
    [note] = found["unchecked"]
    assert "metrics.drop" in note


@pytest.mark.parametrize(("job", "words"), [("lacks", "working_seconds_total"), ("inf", "+Inf")])
def test_a_missing_counter_or_an_infinite_sample_changes_no_total(urls, job, words):
    found = report(urls["prometheus"], job)
    total = [found["total"][f"{state}_seconds"] for state in TimeSplit._fields]
    assert total == pytest.approx([4 * HOUR * share for share in backfill.USUAL], abs=1)
    assert findings(found) == [("straggler", f"{job}1", [1], "more_work")]
    assert [gpu["energy_joules"] for gpu in found["gpus"]] == pytest.approx([457 * HOUR] * 4, 0.02)
    [note] = found["unchecked"]
    assert words in note


@pytest.mark.parametrize("job", ["running", "hang"])
def test_thanos_gives_the_same_report(urls, job, monkeypatch):
    monkeypatch.setattr("gpumond.cli.prometheus.job.time", SimpleNamespace(time=lambda: NOW))
    with gateway(thanos(relay(urls["prometheus"]), 30 * DAY, "hpc")) as url:
        found = report(url, job, "--since=730d", "--prometheus.tenant=hpc")
    assert found == report(urls["prometheus"], job, "--since=730d")


@pytest.mark.parametrize("odd", [None, "\x1b[2J²", "9" * 5000], ids=["dropped", "text", "long"])
@pytest.mark.parametrize(
    "names", ["gpu", "kind", "role severity", "cause host_cause rank xid uuid model node", "job_id"]
)
def test_odd_labels_give_a_report_or_one_line(urls, names, odd, tmp_path):
    def relabel(series):
        labels = series["metric"] | dict.fromkeys(series["metric"].keys() & names.split(), odd)
        return series | {"metric": {name: text for name, text in labels.items() if text}}

    problem = {"gpu": "the label `gpu` of hang0:9466", "job_id": "has no job"}.get(names)
    with gateway(relay(urls["prometheus"], relabel)) as url:
        text = says(url, "hang", "--html", tmp_path / "job.html", code=2 if problem else 0)
    assert (problem or "Job hang") in text and "\x1b" not in text


@pytest.mark.parametrize(
    ("later", "state"), [(0, "running when last scraped"), (600, "no longer seen")]
)
def test_a_running_job(url, monkeypatch, later, state):
    monkeypatch.setattr(
        "gpumond.cli.prometheus.job.time", SimpleNamespace(time=lambda: NOW + later)
    )
    found = report(url, "running")
    assert found["job"]["state"] == state
    assert found["total"]["working_seconds"] == pytest.approx(0.7 * 4 * HOUR, rel=0.02)
    assert not found["unchecked"]


def test_ids_and_names_stay_text(url, tmp_path):
    text = says(url, ODD, "--html", tmp_path / "job.html")
    assert rf"Job {ODD}, user e\x1b[2Jve" in text.replace("\\\\", "\\")
    assert "\x1b" not in (tmp_path / "job.html").read_text()
    for pattern in ".*", "slo.", "slow|old", "sl+ow", "\\", "\udcff":
        assert "has no job" in says(url, pattern, code=2)


def test_the_login_nodes_own_cluster_is_the_default(url, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(conf := tmp_path / "slurm.conf"))
    assert report(url, "7")["job"]["cluster"] == "away"
    conf.write_text("ClusterName=HOME\n")
    assert report(url, "7")["job"]["cluster"] == "Home"
    assert "--cluster away --run 1" in " ".join(says(url, "7").split())
    assert report(url, "slow")["job"]["cluster"] == "main"
    assert "these have: Home, away" in says(url, "7", "--cluster=x", code=2)


def test_a_token_follows_a_redirect_only_within_its_server(urls, tmp_path):
    (token := tmp_path / "token").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    flag, heard = f"--prometheus.token-file={token}", []

    def front(request):
        if request.headers["Authorization"] != "Bearer sesame":
            return 401, {}, ""
        prefix, _, rest = request.path[1:].partition("/")
        if prefix in moved:
            return 307, {"Location": f"{moved[prefix]}/{rest}"}, ""
        return 200, {}, fetch(f"{urls['prometheus']}/{rest}")

    with gateway(lambda r: heard.append(r) or (200, {}, "")) as other, gateway(front) as url:
        moved = {"old": "/new", "port": other, "host": other.replace("127.0.0.1", "localhost")}
        moved |= {"loop": "/loop", "broken": "http://["}
        assert "holds the rest up" in says(f"{url}/old", "hidden", flag)
        assert "wants credentials" in says(f"{url}/new", "hidden", code=2)
        for prefix in "port", "host", "loop", "broken":
            line = says(f"{url}/{prefix}", "hidden", flag, code=2)
            assert "redirects" in line and line.count("\n") == 1
    assert not heard


@pytest.mark.parametrize("partial", [{"warnings": ["a store is down"]}, {"isPartial": True}])
def test_a_partial_answer_is_said(urls, partial):
    def front(request):
        return 200, {}, json.dumps(json.loads(fetch(urls["prometheus"] + request.path)) | partial)

    with gateway(front) as url:
        found = report(url, "running")
        assert found["verdict"]["state"] != "fine" and "partial" in found["unchecked"][0]
        assert "partial" in says(url, "absent", code=2)
