"""The traces of two ranks in one file. Rank 1 computes for longer, and its clock differs."""

import pytest

from gpumond.model.errors import UserError
from gpumond.traces.formats import read_traces
from tests.support.traces import BF16, NCCL, event, write_trace


def events_of(rank, host, pid, device, first_id=0):
    work, events = 400 + 400 * rank, []
    for step in range(4):
        start, ids = 1000 * (step + 1) + 7 * rank, {"correlation": first_id + step}
        on_gpu = {"pid": pid, "args": ids | {"device": device}}
        events += [
            event("user_annotation", f"ProfilerStep#{step}", start, 1000, host),
            event("cuda_runtime", "cudaLaunchKernel", start, 5, host, **ids),
            event("kernel", BF16, start, work) | on_gpu,
            event("kernel", NCCL, start + work, 900 - work) | on_gpu,
        ]
    return events


def merged(folder, first, second, by_time):
    events = events_of(0, *first) + events_of(1, *second)
    if by_time:
        events.sort(key=lambda each: each["ts"])
    return read_traces([write_trace(folder, *events, rank=0)], launches=True)


@pytest.mark.parametrize(
    ("first", "second", "by_time"),
    [
        ((50, 0, 0), (51, 1, 1), False),
        ((50, 0, 0), (51, 1, 1), True),
        ((50, 0, 0), (9, 0, 0), False),
        ((50, 0, 0), (9, 100, 0, 500), True),
        (("rank 0", "rank 0", 3), ("rank 1", "rank 1", 2), True),
    ],
)
def test_each_keeps_its_own_steps_and_kernels(tmp_path, first, second, by_time):
    trace = merged(tmp_path, first, second, by_time)
    assert [(r.rank, r.steps, round(r.compute * 1e6)) for r in trace.ranks] == [
        (0, 4, 1600),
        (1, 4, 3200),
    ]
    assert [rank.rank for rank in trace.stragglers.late] == [1]
    assert {(rank, e.length) for rank, e in trace.launches if e.name == BF16} == {
        (0, 400),
        (1, 800),
    }


@pytest.mark.parametrize(("second", "by_time"), [((50, 0, 0), False), ((51, 0, 0), True)])
def test_ranks_that_cannot_be_told_apart_are_refused(tmp_path, second, by_time):
    with pytest.raises(UserError, match="several ranks"):
        merged(tmp_path, (50, 0, 0), second, by_time)


def test_gpus_with_one_number_and_no_host_stay_apart(tmp_path):
    events = events_of(0, 50, 10, 0) + events_of(1, 51, 20, 0)
    trace = read_traces([write_trace(tmp_path, *(e for e in events if e["cat"] == "kernel"))])
    assert [round(rank.compute * 1e6) for rank in trace.ranks] == [1600, 3200]


def test_ranks_with_no_gpu_stay_apart(tmp_path):
    events = [event("user_annotation", "ProfilerStep#1", 10, 100, pid) for pid in (7, 8)]
    events += [event("cpu_op", "aten::mm", 10, 10 * pid, pid) for pid in (7, 8)]
    trace = read_traces([write_trace(tmp_path, *events)])
    assert [round(rank.compute * 1e6) for rank in trace.ranks] == [70, 80]
