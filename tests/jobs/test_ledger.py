import pytest

from gpumond.jobs.ledger import LINGER_SECONDS, MAX_FINISHED, Ledger
from gpumond.model.finding import Finding, Verdict
from gpumond.model.gpu import MigInstance, Process
from gpumond.model.job import Allocation, Hold, Job, Owner
from gpumond.model.snapshot import Frame
from tests.support.slurm_node import gpu

VALUES = {"power_watts": 300, "memory_used_bytes": 8}
GPUS = tuple(gpu(index)._replace(values=VALUES) for index in range(3))
STATES = Verdict({"GPU-0": "working", "GPU-1": "waiting", "GPU-2": "idle"}, {"GPU-1": 0.75})


def job(id, *indexes, **details):
    return Job(id, tuple(Hold(f"GPU-{index}") for index in indexes), **details)


def fold(*steps, gpus=GPUS, verdict=STATES, owners=None):
    """Each step is a time and the jobs then."""
    ledger = Ledger()
    for time, *jobs in steps:
        usage = ledger.update(Frame(time, gpus, Allocation(tuple(jobs), owners or {})), verdict)
    return {one.job.id: one for one in usage}


def test_gpu_seconds_are_split_by_state():
    one = job("7", 0, 1, 2)
    usage = fold((100, one, job("cpu")), (104, one), (110, one))
    assert list(usage) == ["7"]
    assert usage["7"][1:3] == (100, None)
    assert (usage["7"].allocated_seconds, usage["7"].energy_joules) == (30, 9000)
    assert (usage["7"].idle_seconds, usage["7"].waiting_seconds) == (10, 7.5)
    assert (usage["7"].working_seconds, usage["7"].peak_memory_bytes) == (12.5, 8)


def test_the_gaps_between_kernels_are_not_work():
    starved = gpu(0)._replace(values={"utilization_ratio": 0.25})
    usage = fold((0, job("7", 0)), (8, job("7", 0)), gpus=(starved,))["7"]
    assert (usage.working_seconds, usage.idle_seconds) == (2, 0)


def test_what_was_not_read_is_absent():
    usage = fold((0, job("7", 0)), (10, job("7", 0)), gpus=(gpu(0),), verdict=Verdict())["7"]
    assert usage.allocated_seconds == 10
    assert usage.idle_seconds is usage.energy_joules is usage.peak_memory_bytes is None


def test_a_suspended_job_is_not_idle():
    running, suspended = job("7", 2), job("7", 2, suspended=True)
    usage = fold((0, running), (10, running), (30, suspended))["7"]
    assert (usage.allocated_seconds, usage.idle_seconds) == (30, 10)


def test_a_shared_gpu_is_split_evenly_but_memory_goes_by_process():
    jobs = job("7", 0), job("8", 0)
    shared = GPUS[0]._replace(processes=(Process(1, memory_bytes=5), Process(2, memory_bytes=3)))
    owners = {1: Owner("a", "a", "7"), 2: Owner("b", "b", "8")}
    usage = fold((0, *jobs), (10, *jobs), gpus=(shared,), owners=owners).values()
    assert [(u.allocated_seconds, u.energy_joules, u.peak_memory_bytes) for u in usage] == [
        (5, 1500, 5),
        (5, 1500, 3),
    ]


def test_mig_instances_have_their_own_state_and_the_power_counts_once():
    instances = (
        MigInstance(1, "MIG-a", values={"sm_activity_ratio": 0.9, "memory_used_bytes": 6}),
        MigInstance(2, "MIG-b", values={"memory_used_bytes": 1}),
    )
    jobs = [Job(name, (Hold("GPU-0", f"MIG-{name}"),)) for name in "ab"]
    card = GPUS[0]._replace(instances=instances, processes=(Process(1, gpu_instance=1),))
    a, b = fold((0, *jobs), (10, *jobs), gpus=(card,)).values()
    assert (a.working_seconds, a.idle_seconds, a.peak_memory_bytes) == (4.5, 0, 6)
    assert (b.working_seconds, b.idle_seconds, b.peak_memory_bytes) == (0, 5, 1)
    assert a.energy_joules + b.energy_joules == 3000


def test_a_finished_job_stays_for_a_last_scrape():
    life = (0, job("7", 0)), (10, job("7", 0)), (12,)
    usage = fold(*life, (12 + LINGER_SECONDS,))["7"]
    assert (usage.end, usage.allocated_seconds) == (12, 10)
    assert fold(*life, (13 + LINGER_SECONDS,)) == {}


@pytest.mark.parametrize(("run", "seconds"), [("1", 15), ("2", 5)])
def test_a_job_carries_on_after_a_gap_unless_it_was_requeued(run, seconds):
    first, again = job("7", 0, run="1"), job("7", 0, run=run)
    usage = fold((0, first), (10, first), (12,), (20, again), (25, again))["7"]
    assert (usage.end, usage.allocated_seconds) == (None, seconds)


def test_a_run_is_seen_to_end_even_if_the_next_follows_at_once():
    assert fold((0, job("7", 0, run="1")), (2, job("7", 0, run="2")))["7"].end == 2


def test_the_latest_finding_of_each_kind_is_kept():
    ledger, frame = Ledger(), Frame(0, GPUS, Allocation((job("7", 0),)))
    old, new, other = (
        Finding("hang", "critical", (), (), start, start, "", "", job_id=id)
        for start, id in ((1, "7"), (2, "7"), (3, "8"))
    )
    for verdict in (
        Verdict(findings=(old,)),
        Verdict(findings=(new, other), ended=(old,)),
        Verdict(),
    ):
        (usage,) = ledger.update(frame, verdict)
    assert usage.findings == (new,)


def test_a_flood_of_short_jobs_leaves_the_accounts_flat_and_each_is_seen_to_end():
    ledger, ended = Ledger(), set()
    for tick in range(1001):
        jobs = tuple(job(f"{tick}-{n}", 0) for n in range(100 * (tick < 50) + (tick < 1000)))
        usage = ledger.update(Frame(tick / 10, (), Allocation(jobs)), Verdict())
        ended |= {one.job.id for one in usage if one.end is not None}
    assert len(ended) == 50 * 100 + 1000
    assert len(usage) <= MAX_FINISHED + 1
