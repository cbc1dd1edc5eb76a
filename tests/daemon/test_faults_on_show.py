"""What the status keeps of XIDs and of faults in a pause, on the stand-in driver."""

from gpumond.daemon.config import Config
from gpumond.detect.thresholds import Thresholds
from tests.support.standin import GPU_LOST


def test_xids_are_listed_while_they_matter(start):
    rig = start(gpus=1, links=0)

    def codes():
        return {xid["code"] for xid in rig.store.status()["gpus"][0]["recent_xids"]}

    rig.pipeline.reconfigure(Config(detect=Thresholds(error_memory=20)))
    for code in 13, 48, 63:
        rig.nvml.set(0, xid=code, xids=1)
    rig.until(lambda: codes() == {13, 48, 63})
    rig.advance(34)
    assert codes() == {48}


def test_a_pause_keeps_each_fault_once_until_it_is_cleared(start):
    rig = start(gpus=2, links=0, remap_pending=1)

    def causes():
        status = rig.store.status()
        return sorted(one["cause"] for one in status["findings"] + status["faults_before_pause"])

    rig.nvml.set(1, error=GPU_LOST)
    rig.until(lambda: "lost" in causes())
    before = causes()
    for seconds in 2, 80:  # while a finding lingers, and after
        rig.pipeline.pause(600)
        rig.advance(seconds)
        assert causes() == before
    assert not rig.findings()
    rig.pipeline.clear("1")
    rig.advance(2)
    assert causes() == ["remap_pending"]
