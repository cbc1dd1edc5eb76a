"""What a report makes of given verdicts: shared waiting, and what an all-clear may claim."""

import pytest

from gpumond.analysis.run.findings import FindingLog, Holdup
from gpumond.analysis.run.joined_findings import with_waits_once
from gpumond.analysis.run.merge import CrossNode
from gpumond.analysis.run.summary import Summarizer
from gpumond.model.evidence import Load, SharedWait, Standstill
from gpumond.model.finding import UNSPLIT, Finding, Unchecked, Verdict
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation, Hold, Job
from gpumond.model.rank import Diagnosis
from gpumond.model.snapshot import Frame, Origin
from gpumond.model.split import Bucket, TimeSplit
from gpumond.views.report.document import document
from tests.support.runs import START, kinds

CARDS = Card(0, model="H200"), Card(1, model="H200")
VALUES = {"utilization_ratio": 0.99, "power_watts": 400}
LIGHT = {
    "sm_activity_ratio": 0.2,
    "memory_activity_ratio": 0.1,
    "memory_used_bytes": 2**33,
    "memory_total_bytes": 2**37,
}


def waiting(start, end=None, cause=None):
    evidence = SharedWait(60, Load(0.99, 400, None, None))
    start, end = START + start, end and START + end
    return Finding(
        "waiting", "warning", CARDS, (), start, start + 60, evidence, cause, "7", 0.5, end
    )


def bucket(card, time, share=0, unsplit=False, values=VALUES):
    return Bucket(card, TimeSplit.of(5, 0.99, share), [time], [5], [values], unsplit=unsplit)


def summary(seconds, share=lambda time: 0, found=(), reason=None, more=(), cards=CARDS, node="n1"):
    summarizer, totals = Summarizer(Origin(node)), {}
    allocation = Allocation((Job("7", tuple(Hold(card.key) for card in cards), source="log"),))
    values, unchecked = VALUES | dict(more), (Unchecked(reason, cards),) if reason else ()
    for time in range(START + 5, START + seconds + 1, 5):
        summarizer.add_frame(Frame(time, tuple(Gpu(c, values, time) for c in cards), allocation))
        buckets = tuple(
            bucket(c, time, share(time - START), reason in UNSPLIT, values) for c in cards
        )
        totals = {b.card.key: b.split.plus(totals.get(b.card.key, TimeSplit())) for b in buckets}
        verdict = Verdict(totals=totals, findings=found, unchecked=unchecked, buckets=buckets)
        summarizer.add_verdict(time, verdict)
    return summarizer.result()


def two_waiting_nodes():
    one, two = (summary(600, lambda t: 0.5, (waiting(0),), node=node) for node in ("n1", "n2"))
    (first,), (second,) = one.waits, two.waits
    return one._replace(
        origins=one.origins + two.origins,
        gpus=one.gpus + two.gpus,
        findings=one.findings + two.findings,
        waits=(first._replace(waiters=first.waiters + second.waiters),),
    )


@pytest.mark.parametrize("cause", [None, "turns"])
def test_a_waiting_finding_is_one_piece_of_advice(cause):
    report = document(summary(600, lambda time: 0.505, (waiting(0, cause=cause),)))
    (advice,) = report["advice"]
    assert report["verdict"]["text"].startswith("The GPUs wait about 50% of the time")
    assert advice["seconds_at_stake"] == pytest.approx(600, abs=1)
    assert ("take turns" in advice["title"]) == (cause == "turns")
    assert ("`gpumond job 7`" in advice["action"]) == (cause is None)
    assert "`gpumond why 7`" in advice["action"]
    assert ("--trace" in advice["action"]) == (cause is None)


def test_waiting_in_a_part_of_the_run_has_that_parts_share():
    (advice,) = document(summary(1500, lambda t: 0.5 * (t <= 300), (waiting(0, 300),)))["advice"]
    assert "about 50% of the time for 5 min" in advice["title"]
    assert advice["seconds_at_stake"] == pytest.approx(300)


@pytest.mark.parametrize("cards", [CARDS[:1], CARDS])
@pytest.mark.parametrize("seconds", [20, 50])
def test_a_run_too_short_for_a_finding_still_says_that_it_waits(seconds, cards):
    report = document(summary(seconds, lambda time: 0.505, cards=cards))
    assert kinds(report) == ["outside_wait"]
    assert "about 50% of the time" in report["verdict"]["text"]


@pytest.mark.parametrize(("start", "listed"), [(990, ["hang"]), (0, ["waiting", "hang"])])
def test_waiting_that_is_only_the_start_of_a_hang_is_not_listed(start, listed):
    hang = waiting(1000)._replace(kind="hang", evidence=Standstill)
    log = FindingLog(10)
    log.add(START + 2000, Verdict(findings=(hang,), ended=(waiting(start, 1300),)))
    assert [finding.kind for finding in log.findings()] == listed


def test_nodes_that_all_wait_have_one_finding():
    report = document(with_waits_once(two_waiting_nodes()))
    (finding,), (advice,) = report["findings"], report["advice"]
    assert "GPUs 0, 1 on n1 and GPUs 0, 1 on n2" in finding["evidence"]
    assert len(advice["gpus"]) == 4


@pytest.mark.parametrize(("seconds", "listed"), [(550, 0), (100, 1)])
def test_a_suspect_explains_the_waiting_that_it_lasted_through(seconds, listed):
    joined = two_waiting_nodes()
    suspect, *rest = joined.waits[0].refs
    holdup = Holdup((suspect,), tuple(rest), START, START + seconds, 0.5, "host_stall")
    result = with_waits_once(joined._replace(holdups=(holdup,)))
    assert len(result.findings) == len(result.waits) == listed


@pytest.mark.parametrize(
    ("own", "measured", "wide", "expected"),
    [
        ((0.2, False), True, (0.6, False), (0.2, False)),
        ((0.2, False), False, (0.6, False), (0.6, False)),
        ((0, True), False, (0.6, False), (0.6, False)),
        ((0, True), False, (0, False), (0, False)),
        ((0, True), False, (0, True), (0, True)),
        ((0.4, False), False, (0, True), (0.4, False)),
    ],
)
def test_other_nodes_fill_in_only_what_a_gpu_did_not_measure(own, measured, wide, expected):
    cross_node, card = CrossNode(), CARDS[0]
    cross_node.renumber("n1", Frame(START, (Gpu(card, VALUES, START),)))
    cross_node.add(START, Verdict(buckets=(bucket(card, START, *wide),)))
    amended = cross_node.amend("n1", bucket(card, START, *own)._replace(measured=measured))
    assert (round(amended.split.waiting_share, 3), amended.unsplit) == expected


@pytest.mark.parametrize(
    ("cards", "more", "checked"),
    [
        (CARDS, {}, "stall, waiting, imbalance or hang"),
        (CARDS, {"sm_clock_hertz": 2e9}, "stall, waiting, imbalance, hang or slow card"),
        (CARDS[:1], {"sm_clock_hertz": 2e9}, "stall, waiting or hang"),
        (CARDS[:1], {"clock_reasons": 0}, "stall, waiting, hang or slow card"),
    ],
)
def test_an_all_clear_lists_what_the_readings_could_show(cards, more, checked):
    verdict = document(summary(600, cards=cards, more=more))["verdict"]
    assert verdict["state"] == "fine"
    assert verdict["text"].startswith(f"No {checked} was found: ")
    assert verdict["text"].endswith(" worked 99% of the time")


def test_waiting_too_little_for_advice_is_not_denied():
    assert document(summary(600, lambda time: 0.15))["verdict"]["text"] == (
        "No stall or hang was found: once started, the GPUs worked 84% of the time and waited 15%"
    )


@pytest.mark.parametrize("reason", ["unsplit", "light_work"])
@pytest.mark.parametrize(
    ("seconds", "checked"), [(600, "stall, imbalance or hang"), (60, "stall or imbalance")]
)
def test_busy_time_that_cannot_be_split_is_not_called_work(reason, seconds, checked):
    report = document(summary(seconds, reason=reason))
    assert (report["verdict"]["state"], len(report["unchecked"])) == ("unknown", 1)
    assert report["verdict"]["text"] == (
        f"No {checked} was found: once started, the GPUs were busy 99% of the time; "
        "the readings cannot tell work from waiting"
    )


def test_a_card_that_shows_only_long_waits_is_cleared_of_those():
    assert document(summary(600, reason="partly_measured"))["verdict"]["text"] == (
        "No stall, long wait, imbalance or hang was found: once started, the GPUs were busy 99% "
        "of the time; the readings would not show very short waits"
    )


@pytest.mark.parametrize(("share", "reason"), [(0, "light_work"), (0.02, None)])
def test_light_work_still_calls_for_a_larger_batch(share, reason):
    light = summary(60, lambda time: share, reason=reason, more=LIGHT, cards=CARDS[:1])
    assert kinds(document(light)) == ["larger_batch"]


@pytest.mark.parametrize(("suspected", "kind"), [(True, "slow_rank"), (False, "outside_wait")])
def test_only_the_detector_names_a_short_runs_suspect(suspected, kind):
    waits = summary(30, lambda time: 0.5, cards=CARDS[:1])
    waiter, worker = *waits.gpus, *summary(30, cards=CARDS[1:]).gpus
    hint = Holdup((worker.ref,), (waiter.ref,), START, START + 30, 0.5, None)
    run = waits._replace(gpus=(waiter, worker), unproven=(hint,) * suspected)
    assert kinds(document(run)) == [kind]


def test_two_suspects_at_one_time_each_have_their_own_advice():
    run = two_waiting_nodes()
    one, waiter, other, _ = refs = run.waits[0].refs
    holdups = (
        Holdup((one,), refs[1:], START, START + 600, 0.5, "host_stall"),
        Holdup((other,), (waiter,), START, START + 600, 0.3, "more_work"),
    )
    finding = waiting(0)._replace(kind="straggler", suspects=(other.card,))
    report = document(run._replace(holdups=holdups, waits=(), findings=((other.node, finding),)))
    assert report["findings"][0]["advice_number"] == 2


def test_a_shorter_stall_with_another_cause_keeps_its_own_step():
    def stall(start, end, cause):
        processes = (Diagnosis(9, 1, CARDS[1], True, cause),)
        return waiting(start, end, "host_stall")._replace(
            kind="straggler", suspects=CARDS[1:], processes=processes
        )

    found = stall(0, 100, "stopped"), stall(200, 600, "storage")
    short, long = document(summary(600, lambda time: 0.5, found))["findings"]
    assert "advice_number" not in short and "what stopped it" in short["advice"]
    assert long["advice_number"] == 1 and "file system" in long["advice"]
