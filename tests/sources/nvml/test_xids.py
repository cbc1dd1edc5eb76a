"""No XID is lost without a word."""

import time

import pytest

from gpumond.daemon.journal import Journal
from gpumond.health.problems import Context, Level, problems
from gpumond.sources.nvml import messages, worker
from gpumond.sources.nvml.watch import Watches
from tests.support.standin import GPU_LOST, NO_PERMISSION, NOT_SUPPORTED, UNKNOWN


def xids(rig):
    return [gpu["xids"] for gpu in rig.store.status()["gpus"]]


def watched(rig):
    return [gpu["xids_watched"] for gpu in rig.store.status()["gpus"]]


def unchecked(rig):
    return [text for text in rig.store.status()["unchecked"] if "XIDs of" in text]


def missed(rig):
    return [sample.value for sample in rig.samples("gpumond_gpu_xids_unwatched_seconds_total")]


def levels(rig):
    status = rig.store.status()
    return [(one.level, one.text) for one in problems(status, Context(status["time"], True))]


@pytest.mark.system
def test_xids_of_all_gpus_arrive_while_one_hangs_and_there_is_no_gap(start, monkeypatch):
    monkeypatch.setattr(worker, "CALL_TIMEOUT", 1.5)
    rig = start(gpus=3, drops_xids=1)
    rig.nvml.set(0, hangs=1)
    rig.advance(2)
    rig.nvml.set(2, xid=48, xids=1)
    rig.until(lambda: rig.store.status()["gpus"][0]["fault"] == "hung")
    rig.nvml.set(0, xid=119, xids=1)
    rig.advance(2)
    assert xids(rig) == [{"119": 1}, {}, {"48": 1}] and missed(rig) == [0, 0, 0]
    rig.advance(62)
    assert watched(rig) == [False, True, True]


@pytest.mark.system
def test_a_crash_keeps_the_xids_before_it_and_tells_of_the_gap(start):
    rig = start(gpus=3, drops_xids=1)
    rig.nvml.set(2, xid=48, xids=1)
    rig.nvml.set(0, crashes=1)
    rig.until(lambda: watched(rig) == [False, True, True])
    assert xids(rig) == [{}, {}, {"48": 1}] and all(missed(rig))
    assert "were not watched for" in unchecked(rig)[0]
    rig.nvml.set(0, crashes=0)
    rig.until(lambda: all(watched(rig)))
    rig.advance(902)
    assert not unchecked(rig)


@pytest.mark.parametrize("fault", [{"error": GPU_LOST}, {"wait_error": UNKNOWN}])
def test_an_error_of_one_gpu_leaves_the_others_watched(start, fault):
    rig = start(drops_xids=1)
    rig.nvml.set(0, **fault)
    rig.until(lambda: missed(rig)[0])
    rig.nvml.set(1, xid=48, xids=1)
    rig.advance(2)
    assert xids(rig)[1] == {"48": 1} and missed(rig)[1] == 0
    rig.nvml.set(0, error=0, wait_error=0)
    rig.until(lambda: all(watched(rig)))


@pytest.mark.parametrize("error", [UNKNOWN, NO_PERMISSION])
def test_a_refused_registration_is_told_everywhere_and_retried(start, error):
    class Log(list):
        def warning(self, event, **fields):
            self.append((event, fields["gpus"]))

        def info(self, event, **fields):
            pass

    rig = start(before=lambda nvml: nvml.set(1, register_error=error))
    journal = Journal(log := Log(), 0)
    for _ in range(50):
        rig.advance(2)
        journal.note(rig.store.snapshot, 0)
    assert log == [("XIDs may be missed", [1])]
    assert watched(rig) == [True, False] and rig.value("gpumond_gpu_xids_watched", gpu="1") == 0
    assert "GPU 1 are not watched" in unchecked(rig)[0]
    assert levels(rig) == [(Level.WARNING, "XIDs of GPU 1 are not watched")]
    rig.nvml.set(1, register_error=0)
    rig.until(lambda: all(watched(rig)))
    assert not levels(rig)


def test_a_card_without_events_gets_a_note_and_no_warning(start):
    rig = start(gpus=1, register_error=NOT_SUPPORTED)
    assert watched(rig) == [False] and "has no events" in unchecked(rig)[0] and not levels(rig)


def test_a_pause_keeps_the_xids_before_it_and_is_a_gap(start):
    rig = start(gpus=1, drops_xids=1)
    rig.nvml.set(0, xid=13, xids=1)
    assert rig.pipeline.pause(20)
    rig.advance(2)
    assert watched(rig) == [False]
    rig.until(lambda: watched(rig) == [True])
    assert xids(rig) == [{"13": 1}] and missed(rig)[0] >= 20 and unchecked(rig)


def test_a_storm_is_counted_whole(start):
    rig = start(gpus=1)
    rig.nvml.set(0, xid=45, xids=5000)
    rig.until(lambda: xids(rig) == [{"45": 5000}])


def test_an_xid_that_two_children_see_counts_once():
    watches = Watches(time.time)
    for child, at in (1, 10), (2, 10.01), (1, 10.02), (2, 20):
        watches.take(child, messages.XidSeen("a", 48, at))
    assert len(watches.take_xids()) == 3
