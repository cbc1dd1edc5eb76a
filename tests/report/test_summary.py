import pytest

from gpumond.model.finding import Finding, Verdict
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation, Hold, Job
from gpumond.model.snapshot import Frame, Origin
from gpumond.report import course, history, summary, timeline
from gpumond.report.document import document
from gpumond.report.summary import Summarizer

CARD = Card(0)
VALUES = {"utilization_ratio": 0.75, "power_watts": 400, "memory_used_bytes": 1000}


def frame(time, values=VALUES, phase=None):
    return Frame(time, (Gpu(CARD, values, time), Gpu(Card(1), values, time)), phase=phase)


def summarize(frames, verdict=None):
    summarizer = Summarizer(Origin())
    for each in frames:
        summarizer.add(each, verdict or Verdict())
    return summarizer.result()


def first_gpu(frames, verdict=None):
    return document(summarize(frames, verdict))["gpus"][0]


def test_time_energy_and_traffic_add_up():
    rates = {"nvlink_transmit_bytes_per_second": 5, "pcie_receive_bytes_per_second": 7}
    gpu = first_gpu((frame(t, VALUES | rates) for t in range(101)), Verdict(waiting={"0": 0.25}))
    assert [gpu[f"{state}_seconds"] for state in ("working", "waiting", "idle")] == [50, 25, 25]
    assert (gpu["energy_joules"], gpu["peak_memory_bytes"]) == (40_000, 1000)
    assert (gpu["nvlink_transmit_bytes"], gpu["pcie_receive_bytes"]) == (500, 700)


def test_what_was_not_read_is_absent():
    gpu = first_gpu(frame(t, {"power_watts": 100} if t <= 4 else {}) for t in range(11))
    assert (gpu["unknown_seconds"], gpu["energy_joules"]) == (10, 400)
    absent = ("working_seconds", "waiting_seconds", "idle_seconds", "nvlink_receive_bytes")
    assert [gpu[name] for name in absent] == [None] * 4


def test_a_hole_in_a_log_is_nobodys_time():
    gpu = first_gpu(frame(t) for t in [*range(10), *range(3600, 3610)])
    assert gpu["seconds"] == 19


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


def test_nothing_grows_with_the_run():
    summarizer = Summarizer(Origin())
    for n in range(3000):
        over = Finding("throttled", "warning", (CARD,), (CARD,), n, n, "", "", end=n + 1 + n % 7)
        verdict = Verdict(ended=(over,) * (n % 10 == 0))
        summarizer.add(frame(n * 200, phase=f"step {n}" if n % 2 else "wait"), verdict)
    result = summarizer.result()
    track = result.tracks[0]
    assert track.total.seconds == 2999 * 200
    assert len(track.phases) == summary.MAX_PHASES + 1
    assert len(result.spans) <= summary.MAX_SPANS
    assert (len(result.findings), result.findings_left_out) == (history.MAX_FINDINGS, 100)
    assert len(track.phases["wait"]._cells) <= course.MAX_CELLS
    assert track.total.seconds / track.timelines["power_watts"].width <= timeline.MAX_BUCKETS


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
    summarizer = Summarizer(Origin(command=command))
    allocation = Allocation((Job("pid-1", tuple(map(Hold, held))),))
    summarizer.add(frame(0)._replace(allocation=allocation), Verdict())
    assert [track.place.card.index for track in summarizer.result().tracks] == shown
