import os
import shutil
import threading

import pytest

from gpumond.host import timeout
from gpumond.jobs.owners import UserNames
from tests.support.daemon import wait_for
from tests.support.slurm_node import ALICE, BOB


def groups(node):
    return sorted(node.held().values())


def test_torchrun_makes_one_job_though_its_ranks_lead_sessions(bare):
    launcher = bare.process("pt_elastic")
    for index in range(2):
        bare.use(index, bare.process("python", parent=launcher, leads=True))
    (job,) = bare.tick().jobs
    assert (job.id, job.source, job.uid, len(job.holds)) == (
        f"pid-{launcher}",
        "launcher",
        ALICE,
        2,
    )
    assert not bare.tick().complete


def test_a_launcher_run_as_a_module_is_known_by_its_command(bare):
    launcher = bare.process("python3", title="python3\0-m\0torch.distributed.run\0")
    for index in range(2):
        bare.use(index, bare.process("python", parent=launcher, leads=True))
    assert bare.held() == {f"pid-{launcher}": ["GPU-0", "GPU-1"]}


def test_mpirun_is_seen_through_wrapper_scripts(bare):
    launcher = bare.process("mpirun")
    for index in range(2):
        bare.use(index, bare.process("solver", parent=bare.process("bash", parent=launcher)))
    assert bare.held() == {f"pid-{launcher}": ["GPU-0", "GPU-1"]}


@pytest.mark.parametrize("parent_is_a_rank", [False, True])
def test_ranks_spawned_by_a_program_are_its_job(bare, parent_is_a_rank):
    parent = bare.process("python", parent=bare.process("bash"))
    bare.use(0, parent if parent_is_a_rank else bare.process("python", parent=parent))
    bare.use(1, bare.process("python", parent=parent))
    assert bare.held() == {f"pid-{parent}": ["GPU-0", "GPU-1"]}


@pytest.mark.parametrize(("starter", "leads"), [("bash", False), ("jupyter-lab", True)])
def test_programs_side_by_side_are_apart(bare, starter, leads):
    parent = bare.process(starter)
    for index in range(2):
        bare.use(index, bare.process("python", parent=parent, leads=leads))
    assert groups(bare) == [["GPU-0"], ["GPU-1"]]


def test_two_peoples_programs_are_never_one_job(bare):
    parent = bare.process("mpirun", uid=0)
    bare.use(0, bare.process("python", ALICE, parent))
    bare.use(1, bare.process("python", BOB, parent))
    assert groups(bare) == [["GPU-0"], ["GPU-1"]]


def test_a_job_outlasts_an_unread_gpu_but_not_its_process(bare):
    pid = bare.use(0, bare.process("python"))
    bare.tick()
    bare.gpus[0] = bare.gpus[0]._replace(processes=None)
    assert groups(bare) == [["GPU-0"]]
    shutil.rmtree(bare.proc / str(pid))
    assert groups(bare) == []


def test_services_are_told_from_users_who_take_their_names(bare):
    control = bare.process("nvidia-cuda-mps")
    services = {
        bare.use(0, bare.process("nv-hostengine", uid=0)),
        bare.use(0, bare.process("nvidia-cuda-mps", parent=control)),
        bare.use(0, bare.process("firefox"), kind="graphics"),
    }
    bare.use(1, bare.process("Xorg"))
    owners = bare.tick().owners
    assert {pid for pid, owner in owners.items() if owner.infrastructure} == services
    assert groups(bare) == [["GPU-1"]]


def test_a_read_that_blocks_is_given_up_and_stuck_ones_are_capped():
    reader, writer = os.pipe()
    for _ in range(timeout.MAX_STUCK):
        assert timeout.call_with_timeout(0.001, lambda: os.read(reader, 1)) is None
    assert timeout.call_with_timeout(10, lambda: "prompt") is None
    os.close(writer)
    while timeout.call_with_timeout(10, lambda: "prompt") != "prompt":
        pass


def test_a_user_is_named_once_a_thread_is_free(monkeypatch):
    names, threads = UserNames(), threading.Semaphore(0)
    monkeypatch.setattr(timeout, "_free_threads", threads)
    assert names.get(0) == "0"
    threads.release()
    wait_for(lambda: names.get(0) == "root")


def test_a_name_that_comes_late_reaches_the_job_with_the_next_poll(bare, monkeypatch):
    bare.use(0, bare.process("python"))
    assert [job.user for job in bare.tick().jobs] == [str(ALICE)]
    monkeypatch.setattr(UserNames, "get", lambda *_: "alice")
    assert [job.user for job in bare.tick().jobs] == ["alice"]
