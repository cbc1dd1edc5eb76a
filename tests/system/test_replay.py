"""The real daemon beside recordings of a real GPU, held to each step's true times."""

import contextlib
import subprocess
import time

import pytest

from tests.support import replay, truth
from tests.support.daemon import Daemon

pytestmark = pytest.mark.system

PHASES = truth.phases(truth.FOLDERS[0])
WAITS, HEALTHY = PHASES["resnet", "waits-much"], PHASES["gpt", "healthy"]
NODES = {  # what each GPU plays, and what the driver lacks
    "waits": ([WAITS], ""),
    "waits, no GPM": ([WAITS], "gpm"),
    "waits, no samples": ([WAITS], "samples"),
    "healthy": ([HEALTHY], ""),
    "light": ([PHASES["tiny-graph", "waits-much"]], ""),
    "straggler": ([PHASES["gpt", "waits-much"]] * 2 + [HEALTHY], ""),
}


@pytest.fixture(scope="module")
def daemons(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        job = stack.enter_context(subprocess.Popen(["sleep", "600"]))
        stack.callback(job.kill)
        started = {}
        for name, (phases, without) in NODES.items():
            folder = tmp_path_factory.mktemp("replay")
            gpus = [phase.loop(300) for phase in phases]
            env = replay.environment(folder / "driver", gpus, job.pid, without)
            started[name] = stack.enter_context(
                Daemon(folder, "--detect.hang-after", "30s", env=env)
            )
        time.sleep(90)
        yield started


def findings(daemon):
    return [(one["kind"], one["suspects"]) for one in daemon.status()["findings"]]


@pytest.mark.parametrize("name", ["waits", "waits, no GPM", "waits, no samples"])
def test_a_lone_gpu_that_waits_from_its_start_is_measured(daemons, name):
    ratio = daemons[name].value("gpumond_gpu_waiting_ratio")
    assert ratio == pytest.approx(WAITS.waiting, abs=0.1)
    assert findings(daemons[name]) == [("waiting", [])]
    assert bool(daemons[name].status()["unchecked"]) == (name != "waits")


def test_healthy_work_has_its_step_and_flops_and_nothing_open(daemons):
    daemon = daemons["healthy"]
    assert daemon.value("gpumond_gpu_step_seconds") == pytest.approx(HEALTHY.step, rel=0.05)
    assert daemon.value("gpumond_gpu_flops_ratio") == pytest.approx(HEALTHY.flops, abs=0.05)
    assert (findings(daemon), daemon.status()["unchecked"]) == ([], [])


def test_what_the_driver_does_not_give_is_absent(daemons):
    assert daemons["waits, no GPM"].value("gpumond_gpu_flops_ratio") is None
    assert daemons["waits, no samples"].value("gpumond_gpu_step_seconds") is None


def test_light_work_is_neither_a_hang_nor_called_work(daemons):
    daemon = daemons["light"]
    assert findings(daemon) == []
    assert "too light" in daemon.status()["unchecked"][0]
    assert daemon.value("gpumond_gpu_unsplit") == 1
    assert "% working" not in daemon.command("status").stdout


def test_the_suspect_is_the_gpu_that_does_not_wait(daemons):
    assert findings(daemons["straggler"]) == [("straggler", [2])]
