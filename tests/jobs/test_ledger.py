"""The ledger, fed by the real detector's buckets."""

import pytest

from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from gpumond.jobs.ledger import MAX_FINISHED, Ledger
from gpumond.model.evidence import Unreadable
from gpumond.model.finding import Finding, Unchecked, Verdict
from gpumond.model.gpu import MigInstance, Process
from gpumond.model.job import LINGER_SECONDS, Allocation, Hold, Job, Owner
from gpumond.model.snapshot import Frame
from gpumond.model.split import Bucket, TimeSplit
from tests.support.slurm_node import gpu

VALUES = {"utilization_ratio": 0.5, "power_watts": 300, "memory_used_bytes": 8}
GPUS = tuple(gpu(index)._replace(values=VALUES) for index in range(3))


def job(id, *indexes, **details):
    return Job(id, tuple(Hold(f"GPU-{index}") for index in indexes), **details)


def fold(*steps, gpus=GPUS, owners=None):
    """Each step is the time of a reading, and the jobs then."""
    ledger, detector = Ledger(), Detector(Thresholds())
    for time, *jobs in steps:
        read = tuple(gpu._replace(read_at=time) for gpu in gpus)
        frame = Frame(time, read, Allocation(tuple(jobs), owners or {}))
        usage = ledger.update(frame, detector.step(frame))
    return {one.job.id: one for one in usage}


def test_an_account_is_the_sum_of_its_buckets():
    ledger, frame = Ledger(), Frame(100, GPUS, Allocation((job("7", 0, 1), job("cpu"))))
    buckets = (
        Bucket(GPUS[0].card, TimeSplit(1, 2, 3, 4), energy_joules=600, job_ids=("7",)),
        Bucket(GPUS[1].card, TimeSplit(unknown=10), job_ids=("7",)),
        Bucket(GPUS[2].card, TimeSplit(10), energy_joules=5000),
    )
    for verdict in Verdict(buckets=buckets), Verdict(), Verdict(buckets=buckets):
        (usage,) = ledger.update(frame, verdict)
    assert {name: n for name, n in usage.figures().items() if n is not None} == {
        "allocated_seconds": 40,
        "working_seconds": 2,
        "waiting_seconds": 4,
        "idle_seconds": 6,
        "unknown_seconds": 28,
        "energy_joules": 1200,
        "peak_memory_bytes": 8,
    }


def test_what_was_not_read_is_absent():
    usage = fold((0, job("7", 0)), (10, job("7", 0)), gpus=(gpu(0),))["7"]
    known = {name: value for name, value in usage.figures().items() if value is not None}
    assert known == {"allocated_seconds": 10, "unknown_seconds": 10}


def test_the_last_seconds_go_to_the_job_that_ends_and_not_to_the_next():
    steps = [(time, job("7" if time <= 96 else "8", 0)) for time in range(0, 106, 2)]
    old, new = fold(*steps).values()
    assert (old.split, old.energy_joules) == (TimeSplit(48, 0, 48), 96 * 300)
    assert new.split == TimeSplit(4, 0, 4)


def test_suspended_time_is_unknown():
    steps = [(time, job("7", 2, suspended=96 < time <= 126)) for time in range(0, 138, 2)]
    assert fold(*steps)["7"].split == TimeSplit(53, 0, 53, 30)


def test_a_shared_gpu_is_split_evenly_but_memory_goes_by_process():
    jobs = job("7", 0), job("8", 0)
    shared = GPUS[0]._replace(processes=(Process(1, memory_bytes=5), Process(2, memory_bytes=3)))
    owners = {1: Owner("a", "a", "7"), 2: Owner("b", "b", "8")}
    usage = fold((0, *jobs), (10, *jobs), gpus=(shared,), owners=owners).values()
    assert [(u.split.total, u.energy_joules, u.peak_memory_bytes) for u in usage] == [
        (5, 1500, 5),
        (5, 1500, 3),
    ]


@pytest.mark.parametrize(("last", "unknown"), [(10, 0), (70, 29)])
def test_mig_goes_by_each_instances_activity_and_the_power_counts_once(last, unknown):
    instances = (
        MigInstance(1, "MIG-a", values={"sm_activity_ratio": 0.9, "memory_used_bytes": 6}),
        MigInstance(2, "MIG-b", values={"memory_used_bytes": 1}),
    )
    jobs = [Job(name, (Hold("GPU-0", f"MIG-{name}"),)) for name in "ab"]
    card = gpu(0)._replace(
        values={"power_watts": 300}, instances=instances, processes=(Process(1, gpu_instance=1),)
    )
    times = sorted({*range(0, 12, 2), last})
    a, b = fold(*((time, *jobs) for time in times), gpus=(card,)).values()
    seen = last / 2 - unknown
    assert a.split == pytest.approx((0.9 * seen, 0, 0.1 * seen, unknown))
    assert b.split == (0, 0, seen, unknown)
    assert (a.peak_memory_bytes, b.peak_memory_bytes) == (6, 1)
    assert a.energy_joules + b.energy_joules == 2 * seen * 300


def sliced(*profiles, model="NVIDIA A100", **fields):
    instances = tuple(MigInstance(i, f"MIG-{i}", profile) for i, profile in enumerate(profiles))
    card = gpu(0).card._replace(model=model)
    return gpu(0)._replace(card=card, values={"power_watts": 280}, instances=instances, **fields)


def on_slices(id, *numbers):
    return Job(id, tuple(Hold("GPU-0", f"MIG-{number}") for number in numbers))


@pytest.mark.parametrize(
    ("card", "held", "share"),
    [
        (sliced("1g.10gb"), [[0]], 1 / 7),
        (sliced("1g.10gb", "4g.40gb"), [[0], [1]], 1 / 7),
        (sliced("1g.10gb+me", "3g.40gb"), [[0, 1]], 4 / 7),
        (sliced("2c.3g.40gb", "1c.3g.40gb"), [[0], [1]], 2 / 7),
        (sliced("7g.80gb"), [[0], [0]], 1 / 2),
        (sliced("1g.6gb", model="NVIDIA A30"), [[0]], 1 / 4),
    ],
)
def test_a_slice_is_billed_by_its_size(card, held, share):
    jobs = [on_slices(str(id), *numbers) for id, numbers in enumerate(held)]
    usage = fold(*((time, *jobs) for time in range(0, 12, 2)), gpus=(card,))["0"]
    assert (usage.split.total, usage.energy_joules) == pytest.approx((10 * share, 2800 * share))


def test_a_slice_keeps_its_size_while_its_gpu_is_not_read():
    ledger, allocation = Ledger(), Allocation((on_slices("7", 0),))
    ledger.update(Frame(0, (sliced("1g.10gb"),), allocation), Verdict())
    bucket = Bucket(gpu(0).card, TimeSplit(unknown=70), job_ids=("7",))
    (usage,) = ledger.update(Frame(70, (gpu(0),), allocation), Verdict(buckets=(bucket,)))
    assert usage.split.total == pytest.approx(10)


@pytest.mark.parametrize(("values", "working"), [({}, None), ({"sm_activity_ratio": 0}, 0)])
def test_what_a_slice_cannot_show_is_absent(values, working):
    card = sliced("7g.80gb", processes=())
    card = card._replace(instances=(card.instances[0]._replace(values=values),))
    figures = fold(*((time, on_slices("7", 0)) for time in (0, 10)), gpus=(card,))["7"].figures()
    shown = [figures[f"{state}_seconds"] for state in ("working", "waiting", "idle")]
    assert shown == [working, None, 10]


def test_a_job_keeps_what_was_open_about_its_own_gpus_when_it_ended():
    own, other = (Unchecked("spinning", (GPUS[index].card,), 200) for index in (0, 1))
    ledger = Ledger()
    ledger.update(Frame(0, GPUS, Allocation((job("7", 0),))), Verdict(unchecked=(own, other)))
    (usage,) = ledger.update(Frame(2, GPUS), Verdict())
    assert usage.unchecked == (own,)


def test_a_finished_job_stays_for_a_last_scrape():
    life = (0, job("7", 0)), (10, job("7", 0)), (12,)
    usage = fold(*life, (12 + LINGER_SECONDS,))["7"]
    assert (usage.end, usage.split.total) == (12, 10)
    assert fold(*life, (13 + LINGER_SECONDS,)) == {}


@pytest.mark.parametrize(("run", "seconds"), [("1", 17), ("2", 7)])
def test_a_job_carries_on_after_a_gap_unless_it_was_requeued(run, seconds):
    first, again = job("7", 0, run="1"), job("7", 0, run=run)
    usage = fold((0, first), (10, first), (18,), (20, again), (25, again))["7"]
    assert (usage.end, usage.split.total) == (None, seconds)


def test_a_run_is_seen_to_end_even_if_the_next_follows_at_once():
    assert fold((0, job("7", 0, run="1")), (2, job("7", 0, run="2")))["7"].end == 2


def test_the_latest_finding_of_each_kind_is_kept():
    ledger, frame = Ledger(), Frame(0, GPUS, Allocation((job("7", 0),)))
    old, new, other = (
        Finding("hang", "critical", (), (), start, start, Unreadable("lost"), job_id=id)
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
