"""Advice names the real GPU, and asks of its reader only what that reader may do."""

import re

import pytest

from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from gpumond.export.status import status
from gpumond.export.text.job import job_summary
from gpumond.jobs.ledger import Ledger
from gpumond.model import evidence
from gpumond.model.finding import Finding
from gpumond.model.gpu import Card, Gpu, Xid
from gpumond.model.job import Allocation, Hold, Job
from gpumond.model.snapshot import Frame, Snapshot
from gpumond.wording.catalogue import CAUSES, step
from gpumond.wording.next_steps import next_step, xid_step

CARD = Card(3, "GPU-3", pci_bus_id="00000000:3B:00.0")
OPERATORS_WORK = re.compile("drain|reboot|reset", re.IGNORECASE)


def finding(found, kind="gpu_fault", severity="critical"):
    return Finding(kind, severity, (CARD,), (CARD,), 0, 0, found)


def test_every_command_about_a_gpu_has_its_index():
    advice = [step("gpu_fault", cause, [CARD]) for cause in CAUSES if cause != "port_down"]
    advice += [xid_step(code, [CARD]) for code in range(256)]
    advice += [next_step(finding(evidence.FaultReading("recovery_action", n))) for n in range(9)]
    commands = re.findall("`((?:nvidia-smi|gpumond nvlink|gpumond clear).*?)`", " ".join(advice))
    assert {"nvidia-smi -r -i 3", "gpumond clear -i 3"} <= set(commands)
    assert [command for command in commands if " -i 3" not in command] == []
    assert [text for text in advice if "{" in text] == []
    assert "`lspci -vv -s 00000000:3B:00.0`" in step("gpu_fault", "pcie_link", [CARD])
    assert " -i 3,5`" in step("gpu_fault", "slowed", [Card(5), CARD])


@pytest.mark.parametrize("kind", ["gpu_fault", "nvlink_degraded", "sensor_fault"])
@pytest.mark.parametrize("severity", ["warning", "critical"])
def test_an_owner_is_not_given_the_operators_work_even_after_a_restart(kind, severity):
    advice = next_step(finding(evidence.Recalled("It broke.", "Drain it."), kind, severity), True)
    assert "operators about GPU 3" in advice and not OPERATORS_WORK.search(advice)


def test_the_jobs_summary_says_to_resubmit_and_the_nodes_status_to_drain():
    gpu = Gpu(CARD, {"utilization_ratio": 1}, 100)._replace(xids=(Xid(79, 100),))
    frame = Frame(100, (gpu,), Allocation((Job("7", (Hold(CARD.key),)),)))
    verdict = Detector(Thresholds()).step(frame)
    usage = Ledger().update(frame, verdict)
    shown = status(Snapshot(frame, "n1", "nvml", verdict=verdict, usage=usage))
    assert OPERATORS_WORK.search(shown["findings"][0]["advice"])
    advice = job_summary(shown, "7").partition("Next:")[2]
    assert "Resubmit" in advice and not OPERATORS_WORK.search(advice)


def test_an_xid_keeps_the_job_that_it_hit_until_it_hits_another():
    detector, named = Detector(Thresholds()), {}
    for time in range(0, 400, 2):
        job_id = "7" if time < 100 else "8" if time >= 300 else None
        xids = (Xid(48, time),) * (time in (50, 200, 350))
        gpu = Gpu(CARD, {"utilization_ratio": 0}, time)._replace(xids=xids)
        jobs = (Job(job_id, (Hold(CARD.key),)),) if job_id else ()
        verdict = detector.step(Frame(time, (gpu,), Allocation(jobs)))
        named[time] = [one.job_id for one in verdict.findings]
    assert [named[time] for time in (60, 150, 250, 340, 360)] == [["7"]] * 4 + [["8"]]
