import gzip

import pytest

from gpumond.history.recording import ranks, schema
from gpumond.history.recording.writer import Recorder
from gpumond.model.errors import UserError
from gpumond.model.rank import Call, RankSample, TaskSample, Thread
from gpumond.model.snapshot import Frame, Origin

READ = Call(function="read_sample", file="/home/\udcff/data.py", line=88)
MAIN = Call("main", "train.py", 9)
LOADER = TaskSample(
    pid=8, state="disk", cpu_seconds=1.5, queue_seconds=0.25, polling=False, stack=(READ, MAIN)
)
RANK = RankSample(
    main=TaskSample(7, "sleeping", refusal="yama", reading=True, asleep_for="network"),
    loaders=(LOADER,), rank=2,
    gpus=("GPU-a",), cpus=(0, 1), throttled_seconds=3.0, loader_cpus=(1,), parent=6, parent_cpus=4,
)  # fmt: skip
THREADS = Thread("prefetch", (READ,), running=True), Thread("", (MAIN,))
OTHER = RankSample(TaskSample(9, "running", stack=(Call("log", "t.py", 3), MAIN), threads=THREADS))
FRAMES = [
    Frame(1, (), ranks=(RANK,), gpu_phases={"GPU-a": "load"}),
    Frame(2, (), gpu_phases={"GPU-a": "load"}),
    Frame(3, (), ranks=(OTHER, RANK)),
]


def recorded(frames):
    written = bytearray()
    recorder = Recorder(written.extend, Origin())
    for frame in frames:
        recorder.add(frame)
    recorder.close()
    return gzip.decompress(written).decode()


def test_ranks_and_phases_come_back_and_a_call_is_spelt_once(read):
    assert read(recorded(FRAMES)).frames == FRAMES
    assert recorded(FRAMES).count("read_sample") == 1


def test_every_field_of_a_sample_is_stored():
    assert schema.Task.__struct_fields__ == TaskSample._fields
    assert {*schema.Rank.__struct_fields__, "node"} == {*RankSample._fields}


def test_the_numbering_of_calls_starts_again(read, monkeypatch):
    monkeypatch.setattr(ranks, "MAX_CALLS", 1)
    assert read(recorded(FRAMES)).frames == FRAMES
    assert recorded(FRAMES).count("read_sample") == 2


def test_later_states_are_left_out_and_later_refusals_are_failures(read):
    later = recorded(FRAMES).replace('"disk"', '"new"').replace('"yama"', '"new"')
    (rank,) = read(later).frames[0].ranks
    assert (rank.loaders, rank.main.refusal) == ((), "failed")


@pytest.mark.parametrize(
    ("old", "new"),
    [('stack":[0,1]', 'stack":[0,5]'), ('stack":[0,1]', 'stack":[-1]'), ('calls":2', 'calls":9')],
)
def test_a_stack_of_unknown_calls_is_damage(read, old, new):
    with pytest.raises(UserError, match="is damaged"):
        read(recorded(FRAMES).replace(old, new))


def test_stacks_that_would_make_a_line_too_long_are_left_out(read):
    deep = tuple(Call("f", "x" * 1000, line) for line in range(1100))
    frames = [Frame(0, (), ranks=(OTHER._replace(loaders=(LOADER._replace(stack=deep),)),))]
    first, *rest = read(recorded(frames + FRAMES)).frames
    assert first.ranks == (OTHER._replace(loaders=(LOADER._replace(stack=None),)),)
    assert rest == FRAMES
