"""Step time, FLOP utilization and unsplit time in reports, from made-up buckets."""

import json
import re
from datetime import datetime

import pytest

from gpumond.analysis.run.summary import Summarizer
from gpumond.analysis.run.totals import analyze
from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from gpumond.history.options import Remarks
from gpumond.model.finding import Verdict
from gpumond.model.gpu import Card, Gpu
from gpumond.model.snapshot import Frame, Origin
from gpumond.model.split import Bucket, TimeSplit
from gpumond.views import analyze as analysis
from gpumond.views.blocks import draw
from gpumond.views.page import html
from gpumond.views.report import text
from gpumond.views.report.compare import comparison, overview
from gpumond.views.report.document import document
from tests.support.runs import START


def part(seconds, step=None, flops=None, phase=None, unsplit=False, waiting=0, busy=0.9):
    """A GPU's time, as one item for each bucket of 10 s."""
    values = {"utilization_ratio": busy, "step_seconds": step, "flops_ratio": flops}
    known = {name: value for name, value in values.items() if value is not None}
    return [(known, phase, TimeSplit.of(10, busy, waiting), unsplit)] * (seconds // 10)


def replay(*gpus):
    totals = {}
    for n, items in enumerate(zip(*gpus, strict=True)):
        times = [START + 10 * n + offset for offset in range(2, 11, 2)]
        buckets = [
            Bucket(Card(index), split, times, [2] * 5, [values] * 5, unsplit=unsplit)
            for index, (values, _, split, unsplit) in enumerate(items)
        ]
        for bucket in buckets:
            totals[bucket.card.key] = bucket.split.plus(totals.get(bucket.card.key, TimeSplit()))
        read = tuple(Gpu(bucket.card, bucket.readings[-1], times[-1]) for bucket in buckets)
        states = dict.fromkeys(totals, "working")
        verdict = Verdict(states=states, totals=totals, buckets=tuple(buckets))
        yield Frame(times[-1], read, phase=items[0][1]), verdict


def summary_of(*gpus):
    summarizer = Summarizer(Origin("n1"))
    summarizer.add_frame(Frame(START, (), phase=gpus[0][0][1]))
    for frame, verdict in replay(*gpus):
        summarizer.add_frame(frame)
        summarizer.add_verdict(frame.time, verdict)
    return summarizer.result()


def views(*gpus):
    summary = summary_of(*gpus)
    report = document(summary)
    page = re.sub(
        r"<(script|style).*?</\1>|<.*?>", " ", html.page([(None, summary, report)]), flags=re.S
    )
    return [" ".join(each.split()) for each in (text.brief(summary), text.full(report), page)]


def compared(before, after):
    reports = (document(summary_of(gpu)) | {"files": ["run"]} for gpu in (before, after))
    result = comparison(*reports)
    return result, " ".join(draw(overview(result)).split())


def test_a_runs_step_is_not_moved_by_multiples_and_every_view_gives_it():
    gpu = (part(80, 0.24, 0.4) + part(20, 0.72, 0.5)) * 5
    report = document(summary_of(gpu, gpu))
    for figures in report["total"], *report["gpus"]:
        assert (figures["step_seconds"], figures["flops_ratio"]) == (0.24, pytest.approx(0.42))
    assert report["pace_changes"] == []
    for view in views(gpu, gpu):
        assert "step 0.24 s" in view and "FLOP utilization 42%" in view and "micro-batch" in view


def test_what_was_not_measured_has_no_column():
    total = document(summary_of(part(100)))["total"]
    assert (total["step_seconds"], total["flops_ratio"], total["unsplit_seconds"]) == (
        None,
        None,
        0,
    )
    for view in views(part(100)):
        assert not re.search("Step|step 0|FLOP|micro-batch|Busy", view)


def test_a_step_that_was_seldom_clear_is_not_the_runs():
    assert document(summary_of(part(30, 0.24) + part(300)))["gpus"][0]["step_seconds"] is None


def test_gpus_at_different_paces_have_no_step_in_common():
    gpus = part(100, 0.24), part(100, 1.31), part(100)
    report = document(summary_of(*gpus))
    steps = [figures["step_seconds"] for figures in (*report["gpus"], report["total"])]
    assert steps == [0.24, 1.31, None, None]
    assert "micro-batch" in views(*gpus)[1]


def test_a_phase_does_not_inherit_the_estimates_of_the_one_before():
    train, lagging = part(200, 0.24, 0.4, "train"), part(30, 0.24, 0.4, "eval")
    gpu = train + lagging + part(40, 0.1, 0.2, "eval") + part(20, 0.1, 0.2, "save")
    report = document(summary_of(gpu))
    assert [(p["step_seconds"], p["flops_ratio"]) for p in report["phases"]] == [
        (0.24, pytest.approx(0.4)),
        (0.1, pytest.approx(0.2)),
        (None, None),
    ]
    assert report["total"]["flops_ratio"] == pytest.approx((230 * 0.4 + 60 * 0.2) / 290)


def test_a_run_of_short_phases_has_a_step():
    gpu = (part(10, 0.24, phase="a") + part(10, 0.24, phase="b")) * 30
    assert document(summary_of(gpu))["total"]["step_seconds"] == 0.24


@pytest.mark.parametrize("seconds", [300, 70_000])
def test_a_change_of_pace_is_one_line_with_its_time(seconds):
    """The longer run's buckets are joined."""
    gpu = part(seconds, 0.24) + part(300, 0.31)
    [change] = json.loads(json.dumps(document(summary_of(gpu, gpu))))["pace_changes"]
    assert (change["before_seconds"], change["after_seconds"]) == (0.24, 0.31)
    assert change["time"] == START + seconds + 2 and len(change["gpus"]) == 2


def test_every_view_says_when_the_pace_changed():
    gpu = part(300, 0.24) + part(300, 0.31)
    clock = f"{datetime.fromtimestamp(START + 302):%H:%M}"
    for view in views(gpu, gpu):
        assert view.count("steps went") == 1
        assert f"On GPUs 0, 1, steps went from 0.24 to 0.31 s at {clock}, 5 min into" in view


def test_unsplit_time_is_called_busy_and_the_four_states_still_add_up():
    light, mixed = part(100, unsplit=True), part(50, unsplit=True) + part(50, waiting=0.2)
    figures = document(summary_of(mixed))["total"]
    names = "working", "unsplit", "waiting", "idle"
    assert [figures[f"{name}_seconds"] for name in names] == [81, 45, 9, 10]
    brief, full, page = views(light)
    assert "busy 90%, idle 10%" in brief and "Busy 90% Idle 10%" in page
    assert "Working Busy Waiting Idle Unknown Energy Peak memory 0 100 s - 90% - 10% 0%" in full
    assert "working 36%, busy 45%, waiting 9%, idle 10%" in views(mixed)[0]


def test_joined_buckets_keep_their_unsplit_time():
    total = document(summary_of(part(70_000, unsplit=True) + part(100)))["total"]
    assert total["unsplit_seconds"] == pytest.approx(63_000)


def test_analyze_calls_unsplit_time_busy(monkeypatch):
    run = replay(part(100, unsplit=True), part(100))
    monkeypatch.setattr(Detector, "replay", lambda *_: ((frame.time, v) for frame, v in run))
    result = analysis.document(Origin(), analyze([], Thresholds()), Remarks())
    assert [(g["working_seconds"], g["unsplit_seconds"]) for g in result["gpus"]] == [
        (90, 90),
        (90, 0),
    ]
    rows = [" ".join(line.split()[-6:-1]) for line in analysis.text(result, False).split("\n")]
    assert rows[2:5] == ["Working Busy Waiting Idle Unknown", "- 90% - 10% -", "90% - 0% 10% -"]


def test_a_comparison_leads_with_the_step():
    result, shown = compared(part(100, 0.31, 0.3), part(100, 0.24, 0.39))
    assert shown.startswith("Step time went from 0.31 s to 0.24 s (-23%).")
    assert "FLOP utilization 30% 39% +9 points" in shown and "micro-batch" in shown
    assert [f["name"] for f in result["changes"]["figures"]].count("step_seconds") == 1
    assert compared(part(100, 0.24, 0.3), part(100, 0.245, 0.31))[1].startswith("Nothing changed")


def test_a_comparison_does_not_take_unsplit_time_for_work():
    result, shown = compared(part(100, waiting=0.5), part(100, unsplit=True))
    assert "Working 45% - - Busy - 90% - Waiting 45% - - Idle" in shown
    assert not any(figure["changed"] for figure in result["changes"]["figures"])
    assert not shown.startswith("Nothing changed")
    _, shown = compared(part(100, unsplit=True, busy=0.3), part(100, unsplit=True))
    assert shown.startswith("Busy went from 30% to 90% (+60 points).")
    assert "Working" not in shown and "Waiting" not in shown


def test_a_little_unsplit_time_does_not_hide_a_large_change():
    before, after = (part(10, unsplit=True) + part(90, waiting=share) for share in (0.5, 0))
    assert "Working 81% 90% +9 points" not in compared(after, part(100))[1]
    assert "Working 72% 90% +18 points" in compared(after[:9] + part(10, waiting=1), part(100))[1]
    assert re.search(r"Waiting 4[01]% 0% -4[01] points", compared(before, after)[1])
