"""gpumond fleet on two made-up days, whose capacity, energy and faults are known."""

import csv
import io
import time
from datetime import datetime, timezone

import pytest

from gpumond.model.split import TimeSplit
from tests.support import backfill
from tests.support.backfill import Finding, Job, Node, Series
from tests.support.browser import browser, page  # noqa: F401
from tests.system.test_fleet_report import fleet

pytestmark = pytest.mark.system

HOUR, DAY, INTERVAL, KWH = 3600, 86400, 120, 3.6e6
END = int(time.time()) // DAY * DAY - DAY
START, FIRST, NEVER = END - DAY, END - 2 * DAY, 2**40
NAMES = "=1+1", "007", "1E5", "<b>Zoë</b>"
SERIAL = "0165482000123456789"


def at(hour):
    return START + round(hour * HOUR)


# `main` is whole on both days. In `sick`, every card and node has a story.
a, b = Node("a", 2), Node("b", 2)
old = Node("old", 2, "sick", uuids={0: "GPU-moved"}, down=[(at(12), NEVER)])
new = Node("new", 2, "sick", uuids={1: "GPU-moved"}, down=[(0, at(13))])
reboots = Node("reboots", 4, "sick", down=[(at(8), at(8.2)), (at(17.9), at(18.1))])
gap = Node("gap", 2, "sick", down=[(at(-2), at(2))])
dead = Node("dead", 4, "sick", down=[(at(-10), NEVER)])
retired = Node("retired", 2, "sick", down=[(at(-10), NEVER)])
NODES = a, b, old, new, reboots, gap, dead, retired
BUSY = TimeSplit(working=1)
CAPPED = Finding("gpu_fault", [(gap, 1)], cause="pcie_link")
PROMOTED = Finding("gpu_fault", [(reboots, 2)], cause="xid_of_job", xid="31")
JOBS = [
    Job("1", at(-20), at(-15), [a, b], flops=0.2),
    Job("2", at(1), at(7), [a, b], flops=0.5, resets=[at(3) + 2]),
    Job("3", at(8), at(11), [a], "bo", partition="debug", split=BUSY, flops=0.1),
    *(Job(f"4{n}", at(12 + n), at(13 + n), [b], x, x, flops=0.1) for n, x in enumerate(NAMES)),
    Job("5", at(4), at(6), [gap], findings=[CAPPED]),
    Job("6", at(14), at(16), [reboots], findings=[PROMOTED]),
]
XID, UNCORRECTED = "xid_errors", "ecc_uncorrected_errors"
COUNTERS = [  # node, GPU, name, XID, and the value from each hour on; None is no series
    (old, 0, XID, 95, {3: 1}),
    (old, 0, UNCORRECTED, "", {-24: 0, 3: 2}),
    (old, 0, "remapped_uncorrectable_rows", "", {-24: 4, 3: 5}),
    (new, 1, XID, 95, {0: 1}),  # again, before its first scrape on the new node
    (new, 1, UNCORRECTED, "", {0: 2}),
    (new, 1, "remapped_uncorrectable_rows", "", {0: 5, 20: 6}),
    (old, 1, XID, 79, {11: 1}),
    (reboots, 1, "remapped_correctable_rows", "", {-24: 0, 17: 1}),  # down as its slice ends
    (reboots, 1, UNCORRECTED, "", {-24: 0}),
    (reboots, 0, XID, 109, {-5: 1, 4: 2, 8: None, 9: 2, 18: None, 19: 2}),
    (reboots, 1, XID, 79, {-5: 1, 8: None}),  # the day before
    (reboots, 2, XID, 13, {5: 40}),  # a program's
    (reboots, 2, XID, 31, {9: 4, 14.5: 7}),  # likewise, until the site made it a fault
    (reboots, 2, "remapped_correctable_rows", "", {-24: 3}),
    (reboots, 3, "ecc_corrected_errors", "", {-24: 10, 5: 15, 8: 0, 9: 20, 18: 1}),
    (gap, 0, XID, 79, {-5: 1}),  # the day before, and not scraped at midnight
    (gap, 0, UNCORRECTED, "", {-24: 7}),
]


def history():
    scrapes = {}
    wanted = "job_gpu", "job_start", "finding", "_info", "gpu_up", "energy", "flops"
    for series in backfill.history(
        NODES, JOBS, FIRST - HOUR, END, INTERVAL, lambda name: any(w in name for w in wanted)
    ):
        name, labels, times, values = series
        scrapes[labels["instance"], name] = times
        if labels.get("serial") == "SN-moved":
            labels["serial"] = SERIAL
        if name == "gpumond_gpu_energy_joules_total" and labels["instance"] == "a:9466":
            reloaded = next(v for t, v in zip(times, values, strict=True) if t >= at(20))
            values[:] = [v - reloaded * (v >= reloaded) for v in values]
        if name == "gpumond_gpu_energy_joules_total" and labels["instance"] == "b:9466":
            reloaded = next(v for t, v in zip(times, values, strict=True) if t >= at(21))
            values[:] = [v + 1e9 if v < reloaded else v - reloaded for v in values]  # after weeks
        if name == "gpumond_gpu_up" and labels["uuid"] == gap.uuid(1):
            values[:] = [int(not at(9) <= t < at(12)) for t in times]
        yield series
    for node, index, name, xid, steps in COUNTERS:
        read = {}
        for t in scrapes[node.labels["instance"], "gpumond_info"]:
            value = [None, *(n for hour, n in steps.items() if t >= at(hour))][-1]
            read |= {} if value is None else {t: value}
        labels = node.gpu_labels(index) | ({"xid": str(xid)} if xid else {})
        yield Series(f"gpumond_gpu_{name}_total", labels, list(read), list(read.values()))
    times = list(range(FIRST, END, INTERVAL))
    yield Series("gpumond_gpu_xids_watched", gap.gpu_labels(0), times, [0] * len(times))
    for labels in dead.labels, Node("unborn", cluster="sick").labels:
        yield Series("up", labels, times, [0] * len(times))


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    folder, series = tmp_path_factory.mktemp("period"), list(history())
    with (
        backfill.prometheus(folder / "p", series) as first,
        backfill.victoria_metrics(folder / "v", series) as second,
    ):
        yield first, second


@pytest.fixture(params=[0, 1], ids=["Prometheus", "VictoriaMetrics"])
def url(request, urls):
    return urls[request.param]


def day(url, cluster, *flags, start=START, end=END):
    first, last = (datetime.fromtimestamp(t, timezone.utc).isoformat() for t in (start, end))
    return fleet(url, f"--cluster={cluster}", f"--from={first}", f"--to={last}", *flags, now=NEVER)


def test_capacity_energy_and_flops_are_the_known_ones(url):
    found = day(url, "main", "--json")
    usual = 0.7 * 600 + 0.2 * 150 + 0.1 * 70
    held = (32 * usual + 6 * 600) / 1000
    assert found["capacity"] == {
        "gpus": 4,
        "capacity_seconds": 4 * DAY,
        "unseen_seconds": 0,
        "allocated_ratio": pytest.approx(38 / 96, abs=0.001),
        "gpu_energy_joules": pytest.approx((held + 58 * 0.07) * KWH, rel=0.002),
    }
    fields = "allocated_seconds", "energy_joules", "flops_ratio", "previous_allocated_seconds"
    assert {row["partition"]: [row[f] for f in fields] for row in found["partitions"]} == {
        "gpu": pytest.approx([32 * HOUR, 32 * usual * HOUR, 0.4, 20 * HOUR], rel=0.01),
        "debug": pytest.approx([6 * HOUR, 6 * 600 * HOUR, 0.1, 0], rel=0.01),
    }
    before = found["previous"]
    assert (before["start"], before["end"], before["total"]["flops_ratio"]) == (FIRST, START, 0.2)
    assert (found["notes"], found["cards"]) == ([], [])


def test_the_text_gives_the_change(urls):
    rows = [" ".join(line.split()) for line in day(urls[0], "main").splitlines()]
    assert "Held, of the capacity 40% 21% +19 points" in rows
    assert "FLOP utilization while held 35% 20% +15 points" in rows
    assert "Jobs 6 1 +500%" in rows


def test_periods_of_unequal_length_are_compared_per_day(urls, monkeypatch):
    monkeypatch.setattr(
        "gpumond.cli.prometheus.fleet.start_before", lambda start, _: start - DAY // 2
    )
    text = day(urls[0], "main", start=START - DAY // 2)
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert {"GPUs 4 4 +0%", "Capacity, GPU-hours 144.0 48.0 +0%", "Jobs 6 1 +100%"} <= set(rows)
    assert any(row.startswith("all 6 38.0 -37% ") for row in rows) and "per day" in text


@pytest.mark.parametrize(
    ("start", "why"), [(FIRST - HOUR // 2, "that period has data for only 1%"), (0, "no data")]
)
def test_no_change_from_a_period_with_little_or_no_data(urls, start, why):
    found = day(urls[0], "main", "--json", start=start or FIRST - 2 * HOUR)
    assert found["previous"] is None and why in found["notes"][-1]
    assert {row["previous_allocated_seconds"] for row in found["users"]} == {None}
    # The hour before the history begins is no capacity.
    hours = 49 if not start else 48.5
    assert found["capacity"]["capacity_seconds"] == pytest.approx(4 * hours * HOUR, rel=0.003)


def test_nodes_that_are_down_stay_in_the_capacity(url):
    found = day(url, "sick", "--json")
    whole, notes = found["capacity"], " ".join(found["notes"])
    assert (whole["gpus"], whole["capacity_seconds"]) == (14, 14 * DAY)
    down = 2 * 12 + 2 * 13 + 4 * 0.4 + 2 * 2 + 3 + 4 * 24
    assert whole["unseen_seconds"] == pytest.approx(down * HOUR, rel=0.01)
    assert "never listed any GPUs: unborn:9466" in notes and "the capacity: retired" in notes
    assert "XIDs of 1 GPU may be missing" in notes
    assert (found["previous"], found["total"]["flops_ratio"]) == (None, None)


def test_each_cards_faults_follow_its_serial_number(url):
    cards = {card["serial"]: card for card in day(url, "sick", "--json")["cards"]}
    fields = "node", "present", "ecc_uncorrected_errors", "ecc_corrected_errors", "remapped_rows"
    assert {
        serial: ({x["xid"]: x["count"] for x in card["xids"]}, *map(card.get, fields))
        for serial, card in cards.items()
    } == {
        SERIAL: ({95: 2}, "new", True, 4, None, 2),
        "SN-sick-reboots-0": ({109: 5}, "reboots", True, None, None, None),
        "SN-sick-old-1": ({79: 1}, "old", False, None, None, None),
        "SN-sick-gap-1": ({}, "gap", True, None, None, None),
        "SN-sick-reboots-1": ({}, "reboots", True, 0, None, 1),
        "SN-sick-reboots-2": ({31: 3}, "reboots", True, None, None, 0),
        "SN-sick-reboots-3": ({}, "reboots", True, None, 26, None),
    }
    moved = cards[SERIAL]
    assert (moved["fault_nodes"], moved["lifetime_remapped_rows"]) == (["new", "old"], 6)
    assert moved["last_fault"] == pytest.approx(at(20), abs=INTERVAL + 15)
    assert cards["SN-sick-gap-1"]["findings"] == ["pcie_link"]


def test_no_grave_fault_is_cut_off(urls):
    text = day(urls[0], "sick", "--top=1")
    assert all(words in text for words in ("XID 79", "XID 95 x2", "XID 109 x5", "2 more cards"))
    assert "timed out. A program can also raise it" in text and "off the bus.\n" in text


def test_names_stay_text_in_the_sheet(urls, tmp_path):
    day(urls[0], "main", "--csv", str(path := tmp_path / "day.csv"))
    assert path.read_bytes().decode() == day(urls[0], "main", "--csv")
    rows = list(csv.DictReader(io.StringIO(path.read_text("utf-8-sig"))))
    users = {row["user"]: row for row in rows if row["row"] == "user"}
    assert users.keys() == {"ada", "bo", *(f"'{name}" for name in NAMES)}
    assert (users["bo"]["allocated_gpu_hours"], users["bo"]["job_energy_kwh"]) == ("6.0", "3.6")
    rows = list(csv.DictReader(io.StringIO(day(urls[0], "sick", "--csv"))))
    card = next(row for row in rows if row["row"] == "card")
    assert [card[c] for c in ("serial", "xids", "ecc_corrected_errors")] == [
        f"'{SERIAL}",
        "XID 95 x2",
        "",
    ]


@pytest.mark.parametrize(("cluster", "name"), [("main", NAMES[-1]), ("sick", SERIAL)])
def test_the_page_stands_alone_and_fits_on_paper(urls, tmp_path, page, cluster, name):  # noqa: F811
    day(urls[0], cluster, "--html", str(path := tmp_path / "day.html"))
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(path.as_uri())
    assert asked == [path.as_uri()]
    assert name in page.locator("tbody th").all_inner_texts()
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 700, "height": 1000})  # A4, within its margins
    assert page.evaluate("document.documentElement.scrollWidth") <= 700
