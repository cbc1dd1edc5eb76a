"""`gpumond profile --pid` on programs that are already running, with the stand-in NVML."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from tests.support.daemon import GPUMOND, gpumond, wait_for
from tests.support.standin import StandIn
from tests.support.torchjob import RANKS, SUSPECT, TorchJob, location
from tests.system.test_profile import frames_of

pytestmark = pytest.mark.system


@contextlib.contextmanager
def recording(pid, path, nvml, *flags, **env):
    command = [*GPUMOND, "profile", "--pid", str(pid), "-o", path, *flags]
    options = {"env": os.environ | nvml.variables | env, "text": True, "start_new_session": True}
    command = ["env", "--default-signal=HUP", *command]  # the tests may run under nohup
    with subprocess.Popen(command, cwd=path.parent, stderr=subprocess.PIPE, **options) as process:
        try:
            wait_for(lambda: path.exists() and frames_of(path), 60)
            yield process
        finally:
            process.kill()


def summary(process):
    said = process.communicate(timeout=60)[1]
    assert process.returncode == 0, said
    assert "For more: gpumond report" in said
    return said


def test_it_ends_at_a_signal_or_with_the_program_and_records_only_its_gpu(tmp_path):
    nvml = StandIn(tmp_path, gpus=3)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as program:
        nvml.set(0, pids=[os.getpid()])
        nvml.set(1, pids=[program.pid])
        for ending in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, None:
            path = tmp_path / f"{ending}.jsonl.gz"
            with recording(program.pid, path, nvml, CUDA_VISIBLE_DEVICES="2") as process:
                assert program.poll() is None
                if ending:
                    os.killpg(process.pid, ending)
                else:
                    program.stdin.write(b"\n")
                    program.stdin.flush()
                summary(process)
            assert {gpu.card.index for frame in frames_of(path) for gpu in frame.gpus} == {1}
    assert program.returncode == 0


def test_a_running_torchrun_jobs_hang_is_named_and_the_job_runs_on(tmp_path):
    nvml, path = StandIn(tmp_path, RANKS, links=0, sm_activity=-1), tmp_path / "run.jsonl.gz"
    with TorchJob(tmp_path / "job") as job:
        job.start()
        for index, pid in enumerate(job.pids):
            busy = 0 if index == SUSPECT else 100  # the others spin as they wait
            spin = {"utilization": busy, "memory_activity": 0, "power_mw": 120_000 + 120 * busy}
            nvml.set(index, pids=[pid], memory_mib=40960, encoder=0, decoder=0, **spin)
        with recording(job.pids[1], tmp_path / "rank.jsonl.gz", nvml) as process:
            process.terminate()
            assert "this is one rank; to record its peers too" in summary(process)

        job.plant("mismatch")
        flags, after = ("--on-hang", "touch hung"), {"GPUMOND_DETECT_HANG_AFTER": "10s"}
        with recording(job.process.pid, path, nvml, *flags, **after) as process:
            wait_for((tmp_path / "hung").exists, 90)
            process.send_signal(signal.SIGINT)
            said = summary(process)
        assert job.process.poll() is None
    for text in said, gpumond("report", path).stdout:
        assert f"rank {SUSPECT}" in text.lower()
        assert os.path.basename(location("mismatch")) in text  # noqa: PTH119
