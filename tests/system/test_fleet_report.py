"""gpumond fleet on a made-up week, whose totals are known, in both servers."""

import contextlib
import io
import json
import time
from collections import defaultdict
from unittest import mock

import pytest

from gpumond.cli.main import main
from gpumond.history.prometheus.answers import TooMuch
from gpumond.history.prometheus.fleet_queries import Queries
from gpumond.model.split import TimeSplit
from tests.support import backfill
from tests.support.backfill import Finding, Job, Node, Series
from tests.support.gateway import gateway, relay, thanos

pytestmark = pytest.mark.system

HOUR, DAY, INTERVAL = 3600, 86400, 120
# At other times a node's last scrape can fall on the edge of two steps, and Prometheus 2 alone
# counts it in both.
END = int(time.time()) // DAY * DAY - DAY
START = END - 7 * DAY
MOVED_AT = START + 5 * DAY
SLOW, FORGED = "GPU-slow", 'eve"}\x1b[2J\nall'
STATES = TimeSplit._fields

# The slow card moves from GPU 2 of `old` to GPU 1 of `new`.
old = Node("old", 4, uuids={2: SLOW}, down=[(MOVED_AT, END + 1)])
new = Node("new", 4, uuids={1: SLOW}, down=[(0, MOVED_AT + HOUR)])
a, b, twice = Node("a", 4), Node("b", 4), Node("twice", 4)
gappy = Node("gappy", 4, down=[(START - HOUR, START + HOUR), (START + DAY, START + 2 * DAY)])
other = Node("a", 4, cluster="other", down=[(0, END - 2 * DAY)], source="demo")
NODES = old, new, a, b, twice, gappy, other


def job(id, hour, hours, nodes, user, suspect=None, kind="straggler", why=(), **more):
    findings = [Finding(kind, [(nodes[0], suspect)], **dict(why))] if suspect is not None else []
    start = START + round(hour * HOUR)
    more = {"account": f"lab-{user[0]}" if user else "", "findings": findings} | more
    return Job(str(id), start, start + round(hours * HOUR), nodes, user, **more)


MORE_WORK, STORAGE = {"cause": "more_work"}, {"cause": "host_stall", "host_cause": "storage"}
STALL = "power_util_mismatch"
JOBS = [
    job(1, -5, 8, [a, b], "straddles"),
    job(2, -5, 4.99, [twice], "ended_before"),
    job(3, -3, 60, [gappy], "unseen_at_start"),
    job(4, 4.001, 0.01, [a], "short"),
    job(5, 5, 2, [a], "requeued"),
    job(5, 7.2, 3, [a], "requeued"),
    job(5, 30, 9, [a], "requeued"),
    job(6, 5, 9, [b], "resets", resets=[START + 8 * HOUR + 4, START + 12 * HOUR + 4]),
    job(7, 18.5, 1, [b], "first_owner", 3, why=MORE_WORK),
    job(7, 20, 3, [b], "second_owner"),
    job(1, 130, 5, [other], "straddles"),
    job("pid-9", 40, 2, [a], "launcher"),
    job("pid-9", 40, 3, [b], "launcher"),
    job(8, 44, 2, [a], ""),
    job(9, 3, 20, [twice], "doubled", resets=[START + 9 * HOUR + 5]),
    job(10, 47, 2, [a], FORGED, alias="4_0", split=TimeSplit(0, 0.5, 0.5)),
    job(11, 50, 2, [a], "unobserved", split=TimeSplit(unknown=1)),
    job(12, 166, 9, [a], "running"),
    job(13, 44, 4, [b], "hidden_later"),
    *(job(20 + n, 10 * n + 1, 2, [old], f"u{n}", 2, why=MORE_WORK) for n in range(3)),
    job(23, 50, 2, [old], "u0"),
    job(24, 140, 9, [new], "u3", 1, why={"cause": "slowed"}, split=TimeSplit(0.2, 0.8)),
    *(job(30 + n, 60 + 3 * n, 1, [(a, b)[n % 2]], "zero", 0, why=MORE_WORK) for n in range(6)),
    *(job(40 + n, 90 + 3 * n, 1, [twice], f"u{n}", 3, STALL, STORAGE) for n in range(4)),
    *(job(60 + n, 100 + 3 * n, 1, [gappy], f"u{n}") for n in range(2)),
    *(job(50 + n, 90 + 3 * n, 1, [gappy], "u1") for n in range(2)),
]


def week():
    wanted = "job_gpu", "job_start", "finding", "_info", "gpu_up"
    for series in backfill.history(
        NODES, JOBS, START - 6 * HOUR, END, INTERVAL, lambda name: any(w in name for w in wanted)
    ):
        name, labels, times, values = series
        if labels.get("user") == "hidden_later":
            hidden = {k: v for k, v in labels.items() if k not in ("user", "account")}
            yield Series(name, hidden, times[40:], values[40:])
            series = Series(name, labels, times[:40], values[:40])
        if labels["instance"] == "twice:9466":
            again = labels | {"job": "again", "instance": "10.0.0.5:9466"}
            yield Series(name, again, [t + 20 for t in times], values)
        yield series
    for one in JOBS[-2:]:
        labels = gappy.gpu_labels(1) | {"job_id": one.id, "node": "gappy"}
        times = list(range(one.start, one.end, INTERVAL))
        verdict = {"cause": "more_work", "severity": "warning"}
        yield Series("job_gpu:gpumond_holdup:info", labels | verdict, times, [1] * len(times))
    for one in JOBS[-4:-2]:
        times = list(range(one.start, one.end, INTERVAL))
        for index, cause in (0, "pauses"), (2, "slowed"), (3, "host_stall"):
            labels = gappy.gpu_labels(index) | {"job_id": one.id, "node": "gappy"}
            verdict = {"cause": cause, "severity": "info" if cause == "pauses" else "warning"}
            yield Series("job_gpu:gpumond_holdup:info", labels | verdict, times, [1] * len(times))


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    """Prometheus's limit is too low to read a slice scrape by scrape in one query."""
    folder, series = tmp_path_factory.mktemp("fleet"), list(week())
    with (
        backfill.prometheus(folder / "p", series, "--query.max-samples=1000") as first,
        backfill.victoria_metrics(folder / "v", series) as second,
    ):
        yield first, second


def fleet(url, *flags, now=END, code=0):
    output = io.StringIO()
    with (
        mock.patch("gpumond.cli.prometheus.fleet.time", mock.Mock(time=lambda: now)),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        assert main(["fleet", f"--prometheus.url={url}", *flags]) == code, output.getvalue()
    return json.loads(output.getvalue()) if "--json" in flags else output.getvalue()


@pytest.fixture(scope="module")
def report(urls):
    return fleet(urls[0], "--json")


def test_both_servers_give_the_same_report(urls, report):
    assert fleet(urls[1], "--json") == report


def test_thanos_gives_the_same_report(urls):
    flags = "--since=30h", "--json"
    with gateway(thanos(relay(urls[0]), 2 * HOUR)) as url:
        assert fleet(url, *flags, now=END - 7) == fleet(urls[0], *flags, now=END - 7)


@pytest.mark.parametrize("odd", ["", "\x1b[2J²", "9" * 5000], ids=["dropped", "text", "long"])
def test_odd_labels_change_no_total(urls, odd):
    def relabel(series):
        names = series["metric"].keys() & {"gpu", "kind", "severity", "cause", "alias", "serial"}
        labels = series["metric"] | dict.fromkeys(names, odd)
        return series | {"metric": {name: text for name, text in labels.items() if text}}

    with gateway(relay(urls[1], relabel)) as url:
        found, text = fleet(url, "--since=30h", "--json"), fleet(url, "--since=30h")
    assert found["total"] == fleet(urls[1], "--since=30h", "--json")["total"]
    assert "\x1b" not in text


def test_a_refused_slice_is_halved(urls, report, monkeypatch):
    def short_only(self, start, end, with_causes, ask=Queries.slice):
        if end - start > 4 * HOUR:
            raise TooMuch("too many samples")
        return ask(self, start, end, with_causes)

    monkeypatch.setattr(Queries, "slice", short_only)
    assert fleet(urls[1], "--json") == report


@pytest.mark.parametrize("label", ["user", "account"])
def test_totals_are_right_within_a_scrape(report, label):
    expected, slack = defaultdict(TimeSplit), defaultdict(float)
    for one in JOBS:
        key, gpus = (one.nodes[0].cluster, getattr(one, label) or None), 4 * len(one.nodes)
        if (seconds := min(one.end, END) - max(one.start, START)) > INTERVAL or one.start > START:
            expected[key] = expected[key].plus(one.split, gpus * seconds)
        edges = (one.start < START) + (one.end > END) + len(one.resets)
        slack[key] += gpus * INTERVAL * edges + 0.1
    rows = {(row["cluster"], row[label]): row for row in report[f"{label}s"]}
    for key in rows.keys() - expected.keys():
        assert rows.pop(key)["allocated_seconds"] < slack[key]
    assert rows.keys() == expected.keys()
    for key, split in expected.items():
        got = [rows[key][f"{state}_seconds"] or 0 for state in (*STATES, "wasted")]
        assert got == pytest.approx([*split, split.idle + split.waiting], abs=slack[key]), key


def test_what_counts_as_one_job(report):
    users = {row["user"]: row for row in report["users"] if row["cluster"] == "main"}
    assert [users[name]["jobs"] for name in ("requeued", "launcher", "straddles")] == [1, 2, 1]
    assert users["unobserved"]["wasted_seconds"] is None
    jobs = {job["user"]: job for job in report["jobs"]}
    assert jobs["first_owner"]["finding"]["suspects"] == [{"node": "b", "index": 3}]
    assert jobs["second_owner"]["finding"] is None
    assert [job["job_id"] for job in report["jobs"][:2]] == ["3", "24"]


def test_the_card_is_told_from_the_host_and_the_code(report):
    fields = "node", "index", "suspect_jobs", "users", "verdict"
    assert [tuple(gpu[name] for name in fields) for gpu in report["suspects"]] == [
        ("new", 1, 4, 4, "hardware"),
        ("gappy", 2, 2, 2, "hardware"),  # by the cause that the rules give
        ("gappy", 1, 2, 1, "unclear"),
        ("twice", 3, 4, 4, "host"),
        ("gappy", 3, 2, 2, "host"),
        ("a", 0, 3, 1, "code"),
        ("b", 0, 3, 1, "code"),
    ]
    slow = report["suspects"][0]
    assert (slow["serial"], slow["jobs"], report["one_time_suspects"]) == ("SN-slow", 5, 1)


def test_waiting_is_the_main_finding_only_where_no_suspect_explains_it(tmp_path):
    four = [Node(f"n{n}", 2) for n in range(4)]
    others = Finding("waiting", on=four[1:])
    capped = Finding("throttled", [(four[0], 0), (four[0], 1)], "info", cause="lowered_cap")
    cases = {
        "waiting: no suspect": [Finding("waiting")],
        "waiting (turns): ranks take turns": [Finding("waiting", cause="turns")],
        "waiting (port): a network port is faulty": [others],
        "straggler (more_work), n0 GPU 1": [
            others,
            Finding("straggler", [(four[0], 1)], **MORE_WORK),
        ],
        "across_nodes (slowed), n0 GPUs 0, 1: the machine": [others, capped],
    }
    jobs = [job(n, 160 + n, 0.9, four, f"u{n}", findings=f) for n, f in enumerate(cases.values())]
    series = list(backfill.history(four, jobs, jobs[0].start - 60, jobs[-1].end + 300))
    port = four[0].labels | {"job_id": "2", "port": "mlx5_3", "cause": "port_flapping"}
    series.append(Series("gpumond_job_port_downs", port, [jobs[2].start + 600], [4]))
    for one, seconds in (jobs[-1], 3000), (jobs[0], 600):  # the second is too brief to explain it
        times = list(range(one.start + 120, one.start + seconds, INTERVAL))
        for index in range(2):
            labels = four[0].gpu_labels(index) | {"job_id": one.id, "cause": "slowed"}
            series.append(Series("job_gpu:gpumond_holdup:info", labels, times, [1] * len(times)))
    with backfill.prometheus(tmp_path, series) as url:
        lines = fleet(url, "--since=9h").partition("Jobs that wasted most")[2].splitlines()
    assert [line.rpartition("  ")[2] for line in lines[1:6]] == list(cases)


def test_missing_names_are_explained(report):
    [nameless] = [row["jobs"] for row in report["users"] if row["user"] is None]
    [note] = [note for note in report["notes"] if "web.trusted-clients" in note]
    assert f"no user's name for {nameless} job" in note


def test_labels_stay_text(urls):
    text = fleet(urls[1], "--top=30")
    assert "\x1b" not in text and r'eve"}\x1b[2J\nall' in text
    assert "4_0 (main)" in text and "straggler (slowed), new GPU 1" in text
    assert "Simulated" in text and "1 node had more than one target" in text


@pytest.mark.parametrize("server", [0, 1])
def test_missing_data_is_said(urls, server):
    url = urls[server]
    text = fleet(url, "--cluster=other", "--since=4d")
    assert "covers only about 2 days of the 4 days" in text.replace("48 h", "2 days")
    assert "at its end it has: main, other" in fleet(url, '--cluster=x"', code=2)
    assert "has no data from gpumond" in fleet(url, now=START - 30 * DAY, code=2)
    assert "waste cannot be judged" in fleet(url, "--cluster=other", "--since=1h")
