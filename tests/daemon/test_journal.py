import pytest
import structlog
from structlog.testing import capture_logs

from gpumond.daemon.config import Config
from gpumond.daemon.journal import Journal
from gpumond.model.job import Job, Usage
from gpumond.model.split import TimeSplit
from tests.support.pipeline import Rig


@pytest.mark.slow
def test_a_steady_hour_logs_each_change_once_and_a_few_summaries():
    rig = Rig(Config(demo="faults"))
    with capture_logs() as lines:
        journal = Journal(structlog.get_logger(), rig.pipeline.clock())
        for _ in range(360):
            rig.pipeline.clock.skew += 10
            journal.note(rig.pipeline.tick(), Config().summary_interval)
    raised = [
        (line["kind"], line["suspects"]) for line in lines if line["event"] == "finding raised"
    ]
    assert ("gpu_fault", [7]) in raised and raised.count(("throttled", [4])) == 1
    assert sum(line["event"] == "summary" for line in lines) >= 5 and len(lines) <= 20


def test_a_finished_job_gets_one_line():
    snapshot = Rig(Config(demo="healthy")).store.snapshot
    ended = snapshot._replace(usage=(Usage(Job("9", user="ann"), 0, 60, TimeSplit(450, 0, 30)),))
    with capture_logs() as lines:
        journal = Journal(structlog.get_logger(), snapshot.frame.time)
        for _ in range(3):
            journal.note(ended, 0)
    [line] = [line for line in lines if line["event"] == "job finished"]
    assert (line["job_id"], line["allocated_seconds"], line["idle_seconds"]) == ("9", 480, 30)
    assert "energy_joules" not in line
