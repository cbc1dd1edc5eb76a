from gpumond.history.runs.nodes import InputFile
from gpumond.model.rank import Call, RankSample, TaskSample
from gpumond.model.snapshot import Origin
from gpumond.views.report.document import document
from tests.support.runs import START, frames, play, summary_of

TORCH = "/venv/lib/python3.12/site-packages/torch"
LOOP = Call("train", "/code/train.py", 20)
WAITING = (
    Call("all_reduce", f"{TORCH}/distributed/distributed_c10d.py", 1),
    LOOP._replace(line=31),
)
STARVING = Call("_try_get_data", f"{TORCH}/utils/data/dataloader.py", 1), LOOP
RESTING = (Call("_worker_loop", f"{TORCH}/utils/data/_utils/worker.py", 1),)
FETCH = Call("fetch", f"{TORCH}/utils/data/_utils/fetch.py", 1)
READING = Call("read_sample", "/code/data.py", 88), FETCH, *RESTING


def waits(seconds):
    return TaskSample(7, "running", seconds, 0, stack=WAITING), (
        TaskSample(8, "sleeping", 1, 0, True, RESTING),
    )


def starves(_):
    return TaskSample(7, "sleeping", 1, 0, True, STARVING), (
        TaskSample(8, "disk", 1, 0, False, READING),
    )


def logs(seconds):
    stack = (Call("log", "/code/train.py", 5), LOOP) if round(seconds) % 3 else (LOOP,)
    return TaskSample(7, "sleeping", 1, 0, False, stack), ()


def refuses(_):
    return TaskSample(7, "sleeping", 1, 0, True, refusal="yama"), ()


def report(*nodes):
    """Each node has one GPU and one rank, and all ranks have the same pid."""

    def sampled(rank, readings, tasks):
        for frame in frames(readings, node=f"n{rank}", every=11):
            gpus = (frame.gpus[0].card.key,)
            yield frame._replace(ranks=(RankSample(*tasks(frame.time - START), rank, gpus),))

    files = [
        InputFile("file", Origin(f"n{rank}", "train"), sampled(rank, *node))
        for rank, node in enumerate(nodes)
    ]
    return document(summary_of(*files))


def test_the_late_rank_of_another_node_is_named_though_the_pids_are_equal():
    waiting = play("gpt-waiting-1", 200), waits
    advice = report(waiting, (play("gpt-stalled-1", 200), starves), waiting)["advice"][0]
    fields = "node", "gpu", "rank", "pid", "suspect", "cause", "location"
    assert [tuple(map(one.get, fields)) for one in advice["processes"]] == [
        ("n0", 0, 0, 7, False, None, "/code/train.py:31"),
        ("n1", 0, 1, 7, True, "storage", "/code/data.py:88"),
        ("n2", 0, 2, 7, False, None, "/code/train.py:31"),
    ]
    assert "rank 1 (GPU 0, pid 7) on n1 is blocked on storage" in advice["evidence"]


def test_a_lone_gpu_is_told_what_starves_it():
    readings = play("gpt-stalled-3", 40)
    loader, own, unknown = (report((readings, t))["advice"][0] for t in (starves, logs, refuses))
    assert (loader["kind"], own["kind"], unknown["kind"]) == ("input_pipeline", *["host_bound"] * 2)
    assert "read_sample, data.py:88" in loader["evidence"]
    assert "log, train.py:5" in own["evidence"]
    assert "Stacks were refused" in unknown["action"]
    for advice in own, unknown:
        assert not any(word in advice["action"] for word in ("load", "storage", "CPU"))


def test_a_line_that_takes_far_longer_than_the_gpu_is_idle_is_not_blamed():
    (advice,) = report((play("gpt-stalled-1", 40), lambda _: logs(1)))["advice"]
    assert (advice["kind"], advice["processes"]) == ("host_bound", [])
