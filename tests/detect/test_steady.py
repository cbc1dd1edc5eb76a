"""A log's steady minutes get few verdicts, and these come to the same as one every 10 s."""

import random

import pytest

from gpumond.analysis.run.totals import analyze
from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from gpumond.history.options import LogOptions
from gpumond.history.reader import read_log
from gpumond.model.snapshot import each_poll

HEADER = (
    "timestamp,index,utilization.gpu,utilization.memory,power.draw,power.limit,memory.used,"
    "clocks.sm,clocks_event_reasons.active\n"
)
SECONDS, CHANGE = 1500, 623
THRESHOLDS = Thresholds(idle_after=425)


def works(share, busy=1.0, clock=1980, reasons=0):
    return busy, share, clock, reasons


def healthy(gpu, rng):
    return works(rng.uniform(0.95, 1))


def stalls(gpu, rng):
    share = rng.uniform(0.3, 0.7)
    return works(share, share if gpu == 1 else 1)


def stops(gpu, rng):
    return works(0, 0 if gpu == 1 else 1)


def is_braked(gpu, rng):
    return works(rng.uniform(0.95, 1), reasons=0x80 * (gpu == 1))


def is_slowed(gpu, rng):
    return works(rng.uniform(0.95, 1), clock=900 if gpu == 1 else 1980)


def rests(gpu, rng):
    return works(0, 0)


def frames_of(folder, usual, other, seconds, mark=","):
    rng, lines = random.Random(1), [HEADER]
    for second in range(SECONDS):
        state = other if CHANGE <= second < CHANGE + seconds else usual
        for gpu in range(3):
            busy, share, clock, reasons = state(gpu, rng)
            watts = (125 + 525 * share) * rng.uniform(0.99, 1.01)
            lines.append(
                f"{1767225600 + second},{gpu},{100 * busy:.0f},{50 * share:.0f},{watts:.2f},700,"
                f"82000,{clock},{reasons:#x}\n"
            )
    (path := folder / "log.csv").write_text("".join(lines).replace(",", mark))
    return list(read_log(str(path), LogOptions())[1])


@pytest.mark.parametrize(
    ("usual", "other", "seconds", "kinds"),
    [
        (healthy, stalls, SECONDS, ["power_util_mismatch"]),
        (healthy, stalls, 100, ["power_util_mismatch"]),
        (stalls, healthy, 400, ["power_util_mismatch"] * 2),
        (healthy, stops, 20, []),  # a checkpoint
        (healthy, stops, SECONDS, ["power_util_mismatch", "hang"]),
        (healthy, is_braked, 12, ["throttled"]),
        (healthy, is_slowed, 300, ["throttled"]),
        (healthy, rests, SECONDS, ["idle_allocation"]),
    ],
)
def test_a_change_after_steady_work_is_found_as_if_live(tmp_path, usual, other, seconds, kinds):
    frames = frames_of(tmp_path, usual, other, seconds)
    quick, full = analyze(frames, THRESHOLDS), analyze(each_poll(frames), THRESHOLDS)
    assert {*kinds[-1:]} <= {one.kind for one in full.findings} <= {*kinds}
    for ours, theirs in zip(quick.findings, full.findings, strict=True):
        assert ours.waiting_ratio == pytest.approx(theirs.waiting_ratio, abs=0.005)
        rest = {"evidence": None, "waiting_ratio": None}
        assert ours._replace(**rest) == theirs._replace(**rest)
    for ours, theirs in zip(quick.gpus, full.gpus, strict=True):
        assert ours.split == pytest.approx(theirs.split, abs=0.005 * SECONDS)
        assert (ours.samples, ours.peaks) == (theirs.samples, theirs.peaks)
        assert ours.mean_watts == pytest.approx(theirs.mean_watts)


@pytest.mark.parametrize("state", [healthy, stalls])
def test_steady_work_is_judged_once_in_three_minutes(tmp_path, state):
    frames = frames_of(tmp_path, state, state, 0)
    times = [time for time, _ in Detector(THRESHOLDS).replay(frames)]
    assert sum(300 <= time - times[0] < 1200 for time in times) == 5


def test_the_minutes_do_not_depend_on_how_the_file_is_spelt(tmp_path):
    plain, padded = (frames_of(tmp_path, stalls, healthy, 400, mark) for mark in (",", ",    "))
    assert analyze(plain, THRESHOLDS) == analyze(padded, THRESHOLDS)
