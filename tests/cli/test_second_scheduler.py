"""A scheduler that only the tests know works everywhere, with no change outside its own file."""

import json
import os
import subprocess
import sys

import pytest
import structlog

from gpumond.daemon import state_file
from gpumond.daemon.access import Access
from gpumond.daemon.config import Config
from gpumond.history.recording.writer import Recorder
from tests.history.test_recording import ORIGIN
from tests.support import logs, rota
from tests.support.standin import GPU_LOST, uuid

JOB = "pid-team:train"  # not a number, and begins like a launcher's


@pytest.fixture(autouse=True)
def worker(tmp_path, monkeypatch):
    """The pid of the job's one process. The job holds GPU 0."""
    with subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]) as child:
        rota.install(tmp_path, monkeypatch, {JOB: {"gpus": [uuid(0)], "pids": [child.pid]}})
        yield child.pid
        child.kill()


@pytest.fixture
def running(start, worker):
    return lambda: start(gpus=2, links=0, before=lambda nvml: nvml.set(0, pids=[worker]))


def test_its_job_is_exported_and_processes_on_other_gpus_are_stray(running, worker):
    rig = running()
    rig.advance(20)
    status = rig.store.status()
    [job] = status["jobs"]
    assert (status["scheduler"], job["job_id"], job["gpus"]) == ("rota", JOB, [0])
    assert rig.value("gpumond_job_gpu_allocated_seconds_total", job_id=JOB, user="ada") > 0
    assert not rig.findings()

    rig.nvml.set(1, pids=[os.getpid(), worker])
    rig.advance(120)
    strays = {cause for kind, cause, _ in rig.findings() if kind == "stray_process"}
    assert strays == {"no_job", "wrong_gpu"}


def test_its_job_survives_the_state_file_and_a_recording(running, tmp_path):
    rig = running()
    rig.advance(60)
    [before] = rig.store.status()["jobs"]
    state_file.write(tmp_path, rig.pipeline.state(), rig.pipeline.clock)
    state = state_file.read(tmp_path, rig.pipeline.clock)
    [saved] = (account.usage.job for account in state.accounts)
    assert (saved.id, saved.source, saved.scheduled) == (JOB, "timetable", True)

    written, frame = bytearray(), rig.store.snapshot.frame
    recorder = Recorder(written.extend, ORIGIN)
    recorder.add(frame)
    recorder.close()
    [replayed] = logs.read(tmp_path, bytes(written)).frames
    assert replayed.allocation.scheduler == "rota"
    assert replayed.allocation.jobs == frame.allocation.jobs

    restarted = rig.pipeline
    skew = restarted.clock.skew
    restarted.close()
    restarted.__init__(rig.store.config)  # the same object, so that the fixture closes it
    restarted.clock.skew = skew
    restarted.restore(state)
    [usage] = restarted.first_snapshot(30).usage
    assert usage.job.id == JOB and usage.split.total >= before["allocated_seconds"] > 40


def test_check_drains_through_it(call, nvml, tmp_path):
    assert call("check", "--drain").code == 0 and not (tmp_path / "drained").exists()
    nvml.set(1, error=GPU_LOST)
    done = call("check", "--drain")
    assert done.code == 2 and "took rota-1 off the rota" in done.out
    assert (tmp_path / "drained").read_text().startswith("gpumond: GPU 1 lost")


def test_doctor_shows_its_checks_in_place_of_slurms(call, nvml):
    code, out, _ = call("doctor")
    assert code == 0 and "ok Rota 1 job on a node with 2 GPUs" in " ".join(out.split())
    assert "SLURM_CONF" not in out and "share a launcher" not in out


def test_it_can_keep_one_users_jobs_from_another():
    assert not Access(Config, structlog.get_logger()).of_user(None).everyone


@pytest.mark.slow
def test_why_finds_the_users_job_and_samples_it_on_its_node(call, nvml, worker):
    answer = json.loads(call("why", "--json").out)
    assert (answer["job_id"], answer["nodes"]) == (JOB, [rota.NODE])
    assert [process["pid"] for process in answer["processes"]] == [worker]
    assert "Rota has no job 7" in call("why", "7").err
