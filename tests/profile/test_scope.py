import os

import pytest

from gpumond.host.procfs import Procfs
from gpumond.model.gpu import Card, Gpu, Link, MigInstance, Process
from gpumond.model.job import Allocation, Hold, Job, Owner
from gpumond.model.snapshot import Frame
from gpumond.profile.scope import RunningScope, Scope
from tests.support.stacks import pretend_ranks

OURS, OTHERS, UNSEEN = os.getpid(), os.getppid(), 2**30


def gpu(index, *pids, kind="compute", **fields):
    processes = tuple(Process(pid, kind) for pid in pids)
    return Gpu(Card(index, f"GPU-{index}abc"), processes=processes, **fields)


def scope(visible=None):
    return Scope(OURS, visible, Procfs("/proc"))


def cut(scope, *gpus, time=0):
    """The GPUs that are recorded, and those of them that the program holds."""
    frame = scope.filter(Frame(time, gpus))
    held = [gpu.card.index for gpu in frame.gpus if frame.allocation.holders(gpu.card.key)]
    return [gpu.card.index for gpu in frame.gpus], held


def test_someone_elses_gpus_are_left_out_and_a_used_one_stays_held():
    run = scope()
    assert cut(run, gpu(0, OTHERS), gpu(1), gpu(2)) == ([1, 2], [])
    assert cut(run, gpu(0, OTHERS), gpu(1, OURS), gpu(2)) == ([1, 2], [1])
    assert cut(run, gpu(0), gpu(1), gpu(2)) == ([1, 2], [1])
    assert cut(run, gpu(0, OTHERS, OURS), gpu(1, OTHERS), gpu(2)) == ([0, 1, 2], [0, 1])


def test_a_display_does_not_make_a_gpu_someone_elses():
    assert cut(scope(), gpu(0, OTHERS, kind="graphics")) == ([0], [])


@pytest.mark.parametrize("busy", [gpu(0, UNSEEN), gpu(0, values={"utilization_ratio": 0.5})])
def test_use_that_no_other_process_explains_is_the_programs(busy):
    run = scope()
    assert [cut(run, busy, time=time)[1] for time in (0, 1, 4)] == [[], [], [0]]


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        ((gpu(0, UNSEEN), gpu(1)), ([1], [])),
        ((gpu(0, UNSEEN), gpu(1, UNSEEN + 1)), ([1], [1])),
        ((gpu(0, UNSEEN, UNSEEN + 1), gpu(1)), ([0, 1], [0])),
    ],
)
def test_a_container_that_was_on_a_gpu_before_the_program_is_not_the_program(ours, expected):
    run = scope()
    assert cut(run, gpu(0, UNSEEN), gpu(1)) == ([1], [])
    assert [cut(run, *ours, time=time) for time in (5, 9)][-1] == expected


def test_a_program_that_opens_cuda_before_the_first_reading_keeps_its_gpu(monkeypatch):
    monkeypatch.setattr("gpumond.profile.scope.has_thread", lambda *_: True)
    run = scope()
    assert [cut(run, gpu(0, UNSEEN), gpu(1), time=time)[1] for time in (0, 4)] == [[], [0]]


def test_once_nvml_lists_the_program_a_pid_that_proc_hides_is_someone_elses():
    run = scope()
    assert cut(run, gpu(0, OURS), gpu(1)) == ([0, 1], [0])
    assert [cut(run, gpu(0), gpu(1, UNSEEN), time=time) for time in (1, 9)] == [([0], [0])] * 2


@pytest.mark.parametrize(
    ("visible", "expected"), [("2, 0", [0, 2]), ("GPU-1a", [1]), ("", []), ("-1", [])]
)
def test_cuda_visible_devices_names_the_programs_gpus(visible, expected):
    assert cut(scope(visible), gpu(0), gpu(1), gpu(2)) == (expected, expected)


def test_a_gpu_that_the_program_uses_counts_whatever_cuda_calls_it():
    assert cut(scope("0"), gpu(0), gpu(1, OURS), gpu(2)) == ([0, 1], [0, 1])


def test_a_mig_instance_is_held_alone():
    frame = scope("MIG-x").filter(Frame(0, (gpu(0, instances=(MigInstance(1, "MIG-x"),)),)))
    assert frame.allocation.jobs[0].holds == (Hold("GPU-0abc", "MIG-x"),)


def test_slurms_word_stands_but_names_and_link_counters_that_are_not_needed_go():
    owners = {OTHERS: Owner("python", "a", "7"), 5: Owner("secret", "b", "8")}
    allocation = Allocation((Job("7", (Hold("GPU-3abc"),)),), owners, "slurm", own_job="7")
    link = Link(0, "up", errors={"crc": 1})
    gpus = (gpu(3, OTHERS, links=(link._replace(traffic={"transmit_bytes_total": 9}),)),)
    frame = scope("0").filter(Frame(0, gpus, allocation))
    assert frame.gpus == (gpu(3, OTHERS, links=(link,)),)
    assert frame.allocation == allocation._replace(owners={OTHERS: owners[OTHERS]})


def test_a_running_program_has_only_the_gpus_that_it_has_used():
    run, gpus = RunningScope(OURS, "0,1,2,3", Procfs("/proc")), [gpu(2, UNSEEN), gpu(3)]
    assert cut(run, gpu(0, OTHERS), gpu(1), *gpus) == ([1, 3], [])
    assert cut(run, gpu(0, OTHERS), gpu(1, OURS), *gpus) == ([1], [1])
    assert cut(run, gpu(0, OTHERS), gpu(1), *gpus, time=9) == ([1], [1])


@pytest.mark.parametrize(
    ("ranks", "held", "is_unsure"),
    [
        (["cuda", "cuda"], [0, 1], False),
        (["cuda"], [], True),  # the other GPU is another container's
        (["0,1,2,3"], [], True),
        (["1,2,3"], [1], False),
        (["1", "cpu"], [1], False),
        (["cpu", "cpu"], [], False),
    ],
)
def test_where_pids_are_the_hosts_a_running_program_has_the_gpus_that_it_must_be_on(
    monkeypatch, ranks, held, is_unsure
):
    monkeypatch.setattr("gpumond.profile.scope.ranks_under", lambda *_: range(len(ranks)))
    pretend_ranks(monkeypatch, dict(enumerate(ranks)))
    run = RunningScope(OURS, None, Procfs("/proc"))
    gpus = gpu(0, UNSEEN), gpu(1, UNSEEN + 1), gpu(2, OTHERS), gpu(3)
    assert [cut(run, *gpus, time=time)[1] for time in (0, 4)] == [[], held]
    assert run.is_unsure == is_unsure


def test_a_running_program_keeps_its_jobs_id_but_not_the_jobs_other_gpus():
    gpus = gpu(0, OTHERS), gpu(1, OURS)
    holds = tuple(Hold(one.card.key) for one in gpus)
    allocation = Allocation((Job("7", holds, source="gres"),), own_job="7")
    frame = RunningScope(OURS, None, Procfs("/proc")).filter(Frame(0, gpus, allocation))
    assert [(job.id, job.holds) for job in frame.allocation.jobs] == [("7", holds[1:])]
    assert (frame.gpus, frame.allocation.own_job) == (gpus[1:], "7")
