import os

import pytest

from gpumond.host.procfs import Procfs
from gpumond.model.gpu import Card, Gpu, Link, MigInstance, Process
from gpumond.model.job import Allocation, Hold, Job, Owner
from gpumond.model.snapshot import Frame
from gpumond.profile.scope import Scope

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
