"""The arithmetic of `fleet`, with a fake client that reads made-up series."""

import re
from collections import defaultdict
from itertools import pairwise

import pytest

from gpumond.history.prometheus.client import Client, Sample, Series
from gpumond.history.prometheus.counters import STATES, TIMES, metric
from gpumond.history.prometheus.fleet import Fleet
from gpumond.history.prometheus.fleet_queries import Queries
from gpumond.history.prometheus.promql import Labels
from gpumond.model.split import TimeSplit
from gpumond.views.fleet.document import document
from tests.support import backfill
from tests.support.backfill import Job, Node

HOUR, START = 3600, 1_700_000_040
END, NODE = START + 2 * HOUR, Node("a", 2)
OVER_TIME = {
    "last_over_time": lambda values: values[-1],
    "min_over_time": min,
    "count_over_time": len,
    "sum_over_time": sum,
    "resets": lambda values: sum(b < a for a, b in pairwise(values)) or None,
}


class FakeClient(Client):
    """It knows one function of one metric. It neither matches nor joins: one node needs neither."""

    def __init__(self, series):
        self.url, self.warnings, self.impossible = "fake", {}, False
        self._series = defaultdict(list)
        for one in series:
            self._series[one.name].append(one)

    def instant(self, query, at):
        if "flops" in query:
            return []
        function, name, window = re.search(r"(\w+)\(([\w:]+)\{.*?\}\[(\d+)s", query).groups()
        found = []
        for _, labels, times, values in self._series[name]:
            inside = [v for t, v in zip(times, values, strict=True) if at - int(window) < t <= at]
            if inside and (value := OVER_TIME[function](inside)) is not None:
                found += [Sample(Labels(labels), value) for _ in self._possible([(at, value)])]
        return found

    def _range(self, query, start, end, step):
        times = range(int(start), int(end) + 1, int(step))
        return [Series(of, [(t, value)]) for t in times for of, value in self.instant(query, t)]


def report(*jobs, without=(), change=lambda series: None):
    dropped = set(map(metric, without))
    series = list(
        backfill.history([NODE], jobs, START - HOUR, END, only=lambda name: name not in dropped)
    )
    for one in series:
        change(one)
    fleet = Fleet(FakeClient(series), START, END, None)
    found = document(fleet, None, [], [], 0, 8)
    assert found["notes"].pop().startswith("No change from the period before")
    return found


def hours(row):
    return [(row[f"{name}_seconds"] or 0) / HOUR for name in ("allocated", *STATES)]


def job(start=START + 600, end=START + 600 + HOUR, **more):
    return Job("7", start, end, [NODE], **more)


@pytest.mark.parametrize(
    "jobs",
    [
        [job()],
        [job(START - 1800, START + HOUR)],
        [job(START + HOUR, END + HOUR)],
        [job(resets=[START + 1201])],
        [job(START + 600, START + 2400), job(START + 3000, START + 4800)],
    ],
    ids=["inside", "began before", "still runs", "reset", "requeued"],
)
def test_an_hour_on_two_gpus(jobs):
    found = report(*jobs)
    assert hours(found["total"]) == pytest.approx([2, 1.4, 0.4, 0.2, 0], abs=0.001)
    assert found["total"]["wasted_seconds"] == pytest.approx(0.6 * HOUR, abs=1)
    assert (found["total"]["jobs"], found["notes"], found["covered_seconds"]) == (1, [], 2 * HOUR)


def test_an_id_that_comes_round_to_another_user_is_another_job():
    found = report(job(START + 600, START + 2400), job(START + 3000, START + 6600, user="bo"))
    assert {row["user"]: hours(row)[0] for row in found["users"]} == {"ada": 1, "bo": 2}


@pytest.mark.parametrize(
    ("before", "reloaded", "extra"),
    [(1e9, None, False), (1e6, None, True), (1e9, 600, True), (1e6, 600, True), (0, 600, True)],
)
def test_a_cards_energy_is_read_closely_only_where_a_reset_may_hide(
    before, reloaded, extra, monkeypatch
):
    def draw_500_watts(series):
        if series.name == "gpumond_gpu_energy_joules_total":
            since = [t - START for t in series.times]
            series.values[:] = [
                500 * (t - reloaded) if reloaded and t > reloaded else before + 500 * max(t, 0)
                for t in since
            ]

    def instant(self, query, at, ask=FakeClient.instant):
        queries.append(query)
        return ask(self, query, at)

    queries = []
    monkeypatch.setattr(FakeClient, "instant", instant)
    joules = report(change=draw_500_watts)["capacity"]["gpu_energy_joules"]
    assert joules == pytest.approx(2 * 500 * 2 * HOUR, rel=0.02)
    assert any(query.startswith("min_over_time(gpumond_gpu_energy") for query in queries) == extra


@pytest.mark.parametrize(("days", "minutes"), [(1, 10), (2, 110)])
def test_a_long_period_before_is_sampled_less_often_for_flops(days, minutes, monkeypatch):
    steps, end = set(), START + days * 24 * HOUR
    series = list(backfill.history([Node("a", 100)], [], end - 60, end))
    monkeypatch.setattr(Queries, "flops", lambda self, start, end, step: steps.add(step) or [])
    monkeypatch.setattr("gpumond.history.prometheus.fleet.SLICE_SECONDS", end - START)
    Fleet(FakeClient(series), START, end, None)
    assert steps == {600}
    Fleet(FakeClient(series), START, end, None, causes=False)
    assert steps == {600, 60 * minutes}


@pytest.mark.parametrize("name", TIMES)
def test_one_missing_counter_is_given_by_the_others(name):
    found = report(job(), without=[name])
    assert hours(found["total"]) == pytest.approx([2, 1.4, 0.4, 0.2, 0])
    assert "counters are missing for 1 node" in found["notes"][0]


def test_the_time_of_two_missing_counters_is_unknown():
    found = report(job(), without=["working", "unknown"])
    assert hours(found["total"]) == pytest.approx([2, 0, 0.4, 0.2, 1.4])
    assert "counters are missing for 1 node" in found["notes"][0]


def test_a_job_with_no_counters_is_said_to_be_left_out():
    found = report(job(), without=TIMES)
    assert "their time is left out" in found["notes"][0]
    assert found["capacity"]["allocated_ratio"] is None


@pytest.mark.parametrize("scrape", [30, -1])
def test_an_infinite_sample_costs_one_scrape_at_most(scrape):
    def spoil(series):
        if series.name in map(metric, TIMES):
            series.values[scrape] = float("inf")

    found = report(job(START + HOUR, END + HOUR), change=spoil)
    assert hours(found["total"]) == pytest.approx([2, 1.4, 0.4, 0.2, 0], abs=2 / 60 + 0.001)
    assert "+Inf" in found["notes"][-1]


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        (TimeSplit(working=0.6, idle=0.4), [1080, None, 720, 0]),
        (TimeSplit(idle=0.4, unknown=0.6), [None, None, 720, 1080]),
    ],
    ids=["Hopper", "Ampere"],
)
def test_what_mig_cannot_measure_is_absent_and_no_missing_counter(split, expected):
    found = report(job(mig=0.25, split=split))
    for row in found["total"], *found["users"], *found["jobs"]:
        assert [row[f"{state}_seconds"] for state in STATES] == expected
        assert (row["allocated_seconds"], row["wasted_seconds"]) == (1800, 720)
    assert not found["notes"]
