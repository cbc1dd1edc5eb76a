"""One GPU's symptoms stand together, with the next step of the gravest."""

import pytest

from gpumond.daemon.config import Config
from gpumond.export.text.job import job_summary
from gpumond.export.text.node import overview
from gpumond.health.node_status import NodeStatus
from gpumond.wording.findings import by_gpu
from tests.support.pipeline import Rig


@pytest.fixture(scope="module")
def status():
    def finding(gpu, severity, kind, cause):
        return {
            **{"kind": kind, "severity": severity, "cause": cause, "job_id": None},
            **{"gpus": [gpu], "suspects": [gpu], "start": status["time"]},
            **{"evidence": f"Saw {cause}.", "advice": f"Mend {cause}."},
        }

    status = Rig(Config(demo="healthy")).store.status()
    status["findings"] = status["jobs"][0]["findings"] = [
        finding(1, "warning", "throttled", "thermal"),
        finding(1, "critical", "nvlink_degraded", "link_down"),
        finding(2, "critical", "gpu_fault", "xid_reset"),
        finding(1, "critical", "gpu_fault", "lost"),
    ]
    return status


def test_status_and_the_job_summary(status):
    for text in overview(status), job_summary(status, status["jobs"][0]["job_id"]):
        said = [line.strip() for line in text.split("\n") if "Saw" in line or "Next" in line]
        assert said == [
            *("Saw lost.", "Saw link_down.", "Saw thermal.", "Next: Mend lost."),
            *("Saw xid_reset.", "Next: Mend xid_reset."),
        ]


def test_check(call, status, monkeypatch):
    monkeypatch.setattr("gpumond.health.check.read_status", lambda *_: NodeStatus(status, "daemon"))
    first, second = sorted(call("check").out.removeprefix("CRITICAL: ").split("; "))
    assert first.count("Saw") == 3 and first.count("Next") == first.count("Next: Mend lost") == 1
    assert second.startswith("GPU 2 xid_reset: Saw xid_reset. Next: Mend xid_reset")


def test_findings_that_blame_no_gpu_stay_apart(status):
    vague = [one | {"gpus": [0, 1], "suspects": []} for one in status["findings"]]
    assert list(map(len, by_gpu(vague))) == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("severity", "cause", "first"),
    [("warning", "pcie_link", "power_brake"), ("critical", "fabric_down", "fabric_down")],
)
def test_only_a_critical_fault_comes_before_a_power_brake(status, severity, cause, first):
    on_gpu = status["findings"][0]
    fault = on_gpu | {"kind": "gpu_fault", "severity": severity, "cause": cause}
    [group] = by_gpu([fault, on_gpu | {"cause": "power_brake"}])
    assert group[0]["cause"] == first
