import pytest

from gpumond.analysis.run import gpu_summary, steady, summary, timeline
from gpumond.analysis.run.merge import summarize_node
from gpumond.analysis.run.stats import GpuStats
from gpumond.analysis.run.summary import Summarizer
from gpumond.analysis.run.totals import analyze
from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from gpumond.history.options import Remarks
from gpumond.model.evidence import BadReadings
from gpumond.model.finding import Finding, Verdict
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation, Hold, Job
from gpumond.model.snapshot import Frame, Origin
from gpumond.model.split import Bucket, TimeSplit
from gpumond.views.analyze import document as analysis
from gpumond.views.report.document import document
from tests.support import runs
from tests.support.runs import play

CARD = Card(0)
VALUES = {"utilization_ratio": 0.75, "power_watts": 400, "memory_used_bytes": 1000}
SPLIT = [f"{state}_seconds" for state in TimeSplit._fields]


def frame(time, values=VALUES, phase=None):
    return Frame(time, (Gpu(CARD, values, time), Gpu(Card(1), values, time)), phase=phase)


def summarize(frames, command=None):
    return summarize_node(Origin(command=command), frames, Detector(Thresholds()))


def first_gpu(frames):
    return document(summarize(frames))["gpus"][0]


def test_time_energy_and_traffic_add_up():
    rates = {"nvlink_transmit_bytes_per_second": 5, "pcie_receive_bytes_per_second": 7}
    gpu = first_gpu(frame(t, VALUES | rates) for t in range(104))
    assert [gpu[name] for name in SPLIT] == [77.25, 0, 25.75, 0]
    assert (gpu["energy_joules"], gpu["peak_memory_bytes"]) == (pytest.approx(41_200), 1000)
    assert (gpu["nvlink_transmit_bytes"], gpu["pcie_receive_bytes"]) == (515, 721)


@pytest.mark.parametrize("every", [2, 7, 60])
def test_the_split_is_that_of_analyze_and_the_phases_add_up_to_it(every):
    start = (
        play("hang-asleep", 33) + play("gpt-healthy", 90) + play("gemm", 14, ["utilization_ratio"])
    )
    gpus = [start + play(part, 400) for part in ("gpt-waiting-1", "gpt-stalled-1")]
    run = list(runs.frames(*gpus, every=every, phases=[("a", 25), ("b", 247)]))
    del run[len(run) * 7 // 10 : len(run) * 8 // 10]
    analyzed = analysis(Origin(), analyze(run, Thresholds()), Remarks())
    report = document(summarize(run))
    assert min(analyzed["gpus"][0][name] for name in SPLIT) > 10
    assert report["unchecked"] == analyzed["unchecked"]
    for ours, theirs in zip(report["gpus"], analyzed["gpus"], strict=True):
        for name in SPLIT:
            assert ours[name] == pytest.approx(theirs[name], abs=0.001)
            assert sum(p[name] for p in ours["phases"]) == pytest.approx(ours[name], abs=0.002)


def test_what_was_not_read_is_absent():
    gpu = first_gpu(frame(t, {"power_watts": 100} if t <= 4 else {}) for t in range(11))
    assert (gpu["unknown_seconds"], gpu["energy_joules"]) == (10, 400)
    absent = ("working_seconds", "waiting_seconds", "idle_seconds", "nvlink_receive_bytes")
    assert [gpu[name] for name in absent] == [None] * 4


def test_a_reading_that_cannot_be_true_is_not_billed():
    watts = [100] * 5 + [590] + [100] * 5
    gpu = first_gpu(
        frame(t, VALUES | {"power_watts": w, "power_limit_watts": 160}) for t, w in enumerate(watts)
    )
    assert (gpu["power_watts"], gpu["energy_joules"]) == pytest.approx((100, 900))


def test_a_hole_in_a_log_is_unknown_time_and_is_neither_billed_nor_drawn():
    result = summarize(frame(t) for t in [*range(10), *range(3600, 3610)])
    gpu = document(result)["gpus"][0]
    assert (gpu["seconds"], gpu["unknown_seconds"]) == (3609, 3590)
    assert gpu["energy_joules"] == pytest.approx(19 * 400)
    assert result.gpus[0].timelines["power_watts"].means(1024, range(4)) == [400, None, None, 400]


def test_a_sparse_log_has_no_holes():
    assert first_gpu(frame(180 * t) for t in range(11))["seconds"] == 1800


def test_phases_are_reported_apart_and_their_returns_add_up():
    names = [None] * 3 + ["train"] * 5 + ["eval"] * 2 + ["train"] * 5
    frames = [
        frame(t, VALUES | {"memory_used_bytes": len(name or "")}, name)
        for t, name in enumerate(names)
    ]
    phases = first_gpu(frames)["phases"]
    assert [(p["name"], p["seconds"], p["peak_memory_bytes"]) for p in phases] == [
        (None, 2, 0),
        ("train", 10, 5),
        ("eval", 2, 4),
    ]
    assert summarize(frames).spans == (("train", 2, 7), ("eval", 7, 9), ("train", 9, 14))


def test_joining_the_buckets_of_a_long_run_changes_no_total(monkeypatch):
    def values(t):
        paused, powerless = 1500 < t < 1600, 1800 < t < 1830
        busy = 0 if paused else 0.9 if t < 2560 else t % 7 / 10
        return {"utilization_ratio": busy} | ({} if powerless else {"power_watts": 100 + t / 10})

    times = [t for t in range(3000) if not 2000 < t < 2100]
    run = [frame(t, values(t), "eval" if 2203 < t < 2207 or t > 2700 else None) for t in times]
    monkeypatch.setattr(timeline, "MAX_BUCKETS", 32)
    joined = summarize(run).gpus[0]
    monkeypatch.setattr(gpu_summary, "MAX_HELD_SECONDS", 0)
    cut = summarize(run).gpus[0]
    for phase in None, "eval":
        ours, theirs = joined.phases[phase].total, cut.phases[phase].total
        assert [*ours.split, ours.joules] == pytest.approx([*theirs.split, theirs.joules])
        assert ours.sums == {name: pytest.approx(pair) for name, pair in theirs.sums.items()}
    one_bin = 3000 / steady.MAX_BINS  # where steady work ends is known no better
    assert [*joined.steady.split] == pytest.approx([*cut.steady.split], abs=one_bin)
    ours, theirs = (g.timelines["utilization_ratio"].means(128, range(24)) for g in (joined, cut))
    assert ours == pytest.approx(theirs)


@pytest.mark.parametrize("first", [1501, 1506])
def test_joined_buckets_keep_the_edges_of_a_pause(monkeypatch, first):
    monkeypatch.setattr(timeline, "MAX_BUCKETS", 32)
    pause = range(first, first + 100)
    run = [frame(t, VALUES | {"utilization_ratio": int(t not in pause)}) for t in range(2001)]
    assert [*summarize(run).gpus[0].steady.split] == pytest.approx([1900, 0, 0, 0])


@pytest.mark.parametrize("error", [-1e-12, 0, 1e-12])
def test_rounding_errors_move_no_edge_of_steady_work(error):
    work = steady.SteadyWork()
    for busy in [0.1] * 8 + [1] * 100 + [0] * steady.PAUSE_SECONDS + [1] * 100 + [0.1] * 7:
        work.add(GpuStats(TimeSplit(*(part * (1 + error) for part in (busy, 0, 1 - busy)))))
    assert [*work.steady().split] == pytest.approx([200, 0, 0, 0])


def test_a_slow_start_is_cut_from_a_long_run_of_sparse_readings():
    work = steady.SteadyWork()
    for busy in [0.1] * 16 + [1] * 800:
        work.add(GpuStats(TimeSplit.of(180, busy)))
    assert [*work.steady().split] == pytest.approx([800 * 180, 0, 0, 0])


def test_nothing_grows_with_the_run():
    summarizer = Summarizer(Origin())
    for n in range(1, 3001):
        over = Finding(
            "throttled", "warning", (CARD,), (CARD,), n, n, BadReadings(()), end=n + 1 + n % 7
        )
        bucket = Bucket(CARD, TimeSplit(150, 0, 50), [n * 200], [200], [VALUES])
        summarizer.add_frame(frame(n * 200, phase=f"step {n}" if n % 2 else "wait"))
        summarizer.add_verdict(n * 200, Verdict(ended=(over,) * (n % 10 == 0), buckets=(bucket,)))
    assert len(summarizer._phases._ends) == 1
    result = summarizer.result()
    gpu = result.gpus[0]
    assert gpu.total.seconds == 3000 * 200
    assert len(gpu.phases) == summary.MAX_PHASES + 1
    assert len(result.spans) <= summary.MAX_SPANS
    assert (len(result.findings), result.findings_left_out) == (summary.MAX_FINDINGS, 100)
    assert len(gpu.phases["wait"]._bins) <= steady.MAX_BINS
    assert gpu.total.seconds / gpu.timelines["power_watts"].width <= timeline.MAX_BUCKETS


def test_a_timeline_keeps_its_means_and_its_holes_as_it_widens():
    line = timeline.Timeline()
    line.add(1001, 1024, 10)
    line.add(1024, 1040, 30)
    line.add(1040, 1056, 50)
    line.add(9000, 9001, 70)
    means = line.means(32, range(31, 282))
    assert means[:3] == pytest.approx([10, 40, None])
    assert means[-1] == 70


@pytest.mark.parametrize(
    ("command", "held", "shown"), [("train", "1", [1]), ("train", "", [0, 1]), (None, "1", [0, 1])]
)
def test_a_profile_leaves_out_the_gpus_that_were_never_the_programs(command, held, shown):
    allocation = Allocation((Job("pid-1", tuple(map(Hold, held))),))
    result = summarize([frame(0)._replace(allocation=allocation)], command)
    assert [gpu.ref.card.index for gpu in result.gpus] == shown


@pytest.mark.parametrize(("fault", "shown"), [("hung", [0, 1]), ("denied", [0])])
def test_a_profile_keeps_a_gpu_that_did_not_answer_as_the_program_may_have_used_it(fault, shown):
    allocation = Allocation((Job("pid-1", (Hold("0"),)),))
    run = [
        Frame(t, (Gpu(CARD, VALUES, t), Gpu(Card(1), fault=fault)), allocation) for t in range(60)
    ]
    report = document(summarize(run, "train"))
    assert [gpu["index"] for gpu in report["gpus"]] == shown
    assert any("GPU 1" in sentence for sentence in report["unchecked"]) == (fault == "hung")


def test_a_split_adds_up_alike_on_every_python():
    assert TimeSplit(0.1, 0.2, 0.3).total == TimeSplit(0.1, 0.2, 0.3).observed


def test_a_timeline_shares_a_column_of_readings_out_among_its_buckets():
    line = timeline.Timeline()
    line.extend(values=[10, 30, 70], ends=[1.5, 3, 7], spans=[1.5, 1.5, 1])
    assert line.means(1, range(8)) == [10, 20, 30, None, None, None, 70, None]
