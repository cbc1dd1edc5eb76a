"""`check` and `doctor`. Draining against real Slurm is in tests/system/test_slurm.py."""

import subprocess

import pytest

from gpumond.daemon.config import Config
from gpumond.health.doctor.gpus import examine_gpus
from gpumond.health.node_status import NodeStatus
from gpumond.health.problems import Context, Level, problems
from tests.support.daemon import GPUMOND
from tests.support.pipeline import Rig
from tests.support.slurm_node import NODE, Node, write
from tests.support.standin import DRIVER, GPU_LOST, NO_PERMISSION, VERSION_MISMATCH


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    node = Node(tmp_path, monkeypatch).install_slurm()
    write(node.answers / NODE, f"NodeName={NODE}\n   State=IDLE\n")
    monkeypatch.setenv("GPUMOND_SLURM_PROCFS", str(node.proc))
    monkeypatch.setenv("GPUMOND_SLURM_CGROUPFS", str(node.cgroups))
    return node


@pytest.mark.parametrize(
    ("gpu", "slots", "flags", "code", "drains"),
    [
        (0, {}, "--expect-gpus 2", 0, False),
        (0, {}, "--expect-gpus 3", 2, True),
        (1, {"error": GPU_LOST}, "", 2, True),
        (1, {"remap_failed": 1}, "", 2, True),
        pytest.param(1, {"crashes": 1}, "", 2, False, marks=pytest.mark.system),
        pytest.param(1, {"hangs": 1}, "", 2, False, marks=pytest.mark.system),
        pytest.param(0, {"hangs": 1}, "", 2, False, marks=pytest.mark.system),
        pytest.param(DRIVER, {"hangs": 1}, "", 3, False, marks=pytest.mark.system),
        (1, {"remap_pending": 1}, "", 1, False),
        (1, {"remap_pending": 1}, "--drain-on remap_pending", 1, True),
        (1, {"links_down": 0b1111}, "", 2, False),
        (1, {"error": NO_PERMISSION}, "", 3, False),
        (DRIVER, {"error": VERSION_MISMATCH}, "", 3, False),
    ],
)
def test_one_line_an_exit_code_and_perhaps_a_drain(
    call, nvml, slurm, gpu, slots, flags, code, drains
):
    nvml.set(gpu, **slots)
    done = call("check", "--drain", *flags.split())
    assert done.code == code and done.out.startswith(Level(code).name) and done.out.count("\n") == 1
    assert any("state=drain" in line for line in slurm.calls()) == drains


def test_it_only_reports_unless_asked_and_keeps_anothers_reason(call, nvml, slurm):
    nvml.set(1, error=GPU_LOST)
    assert call("check").code == 2 and not slurm.calls()
    write(slurm.answers / NODE, f"NodeName={NODE}\n   State=IDLE+DRAIN\n   Reason=fan\n")
    assert "left as it is" in call("check", "--drain").out
    assert not any("update" in line for line in slurm.calls())


def test_a_due_drain_happens_though_nothing_can_be_printed(nvml, slurm, tmp_path):
    nvml.set(1, error=GPU_LOST)
    words = ["sh", "-c", '"$@" >&-', "sh", *GPUMOND, "check", "--drain", "--state-dir", tmp_path]
    done = subprocess.run(words, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 3
    assert done.stderr == "gpumond: cannot write to standard output: it is closed\n"
    assert any("state=drain" in line for line in slurm.calls())


def test_a_usage_error_is_unknown(call):
    assert call("check", "--drain-on", "hang").code == 3


def test_a_silent_gpu_drains_after_five_minutes_and_never_in_a_pause(start):
    def reasons():
        status = rig.store.status()
        return [p.drain_reason for p in problems(status, Context(status["time"], True))]

    rig = start()
    rig.nvml.set(1, crashes=1)
    rig.until(rig.findings)
    rig.advance(270)
    assert reasons() == [None]
    rig.advance(32)
    assert "GPU 1 unanswering" in reasons()[0]
    rig.pipeline.pause(60)
    rig.advance(2)
    assert reasons() == [None]


@pytest.mark.slow
@pytest.mark.parametrize(("scenario", "count"), [("hang", 0), ("faults", 8)])
def test_neither_a_job_nor_the_demo_drains(scenario, count):
    status = Rig(Config(demo=scenario)).store.status()
    found = problems(status, Context(status["time"], True, also_drain={"gpu_fault"}))
    assert [problem.drain_reason for problem in found] == [None] * count


def test_doctor_names_each_limit_of_slurm_with_its_fix(call, nvml, slurm):
    slurm.install_slurm("PrivateData=jobs")
    code, out, _ = call("doctor")
    text = " ".join(out.split())
    assert code == 0 and "2 x Stand-in H100" in text and "8 of 8 links are up" in text
    for words in "adminlevel=operator", "PrologFlags=Contain", "proctrack/cgroup", "NVML's 0 1":
        assert words in text


def test_doctor_fails_without_a_driver(call, nvml):
    nvml.set(DRIVER, error=VERSION_MISMATCH)
    code, out, _ = call("doctor")
    assert code == 1 and "Reload the kernel module" in out


def test_doctor_finds_what_would_blind_the_hardened_service(tmp_path):
    write(tmp_path / "self/mounts", f"proc {tmp_path} proc rw,hidepid=invisible 0 0\n")
    write(tmp_path / "driver/nvidia/gpus/0000:1a:00.0/information", "Device Minor: \t 3\n")
    write(tmp_path / "dev/nvidiactl")
    results = {
        n.topic: n
        for n in examine_gpus(NodeStatus(None, "daemon"), str(tmp_path), tmp_path / "dev")
    }
    assert (
        "dev/nvidia3" in results["device nodes"].text
        and "nvidiactl" not in results["device nodes"].text
    )
    assert "hidepid=invisible" in results["permissions"].text
