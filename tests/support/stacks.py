"""Made-up Python stacks, and recordings of them."""

from gpumond.history.recording.writer import Recorder
from gpumond.model.rank import Call, RankSample, TaskSample
from gpumond.model.snapshot import Frame, Origin


def stack(line, *calls):
    """A line of train.py, and what it calls as FILE:FUNCTION. A file in a folder is a library's."""
    frames = [Call("train", "/home/u/train.py", line)]
    for file, _, function in (call.rpartition(":") for call in calls):
        folder = "" if file[0] in "/<" else "/venv/site-packages/" if "/" in file else "/home/u/"
        frames.append(Call(function, folder + file, 1))
    return tuple(reversed(frames))


DATA = stack(20, "torch/utils/data/dataloader.py:__next__")
COLLECTIVE = stack(31, "torch/distributed/distributed_c10d.py:all_reduce")
SAVE = stack(40, "torch/serialization.py:save")


def rank(number, taken, **more):
    """`taken` is a stack, the reason for none, or None if none was asked for."""
    more["refusal" if isinstance(taken, str) else "stack"] = taken
    return RankSample(TaskSample(100 + number, "sleeping", **more), rank=number)


def record(path, rounds):
    """Of a program with no GPU, with one round of samples a second."""
    with path.open("wb") as file:
        recorder = Recorder(file.write, Origin("n1", "python train.py"))
        for second, samples in enumerate(rounds):
            recorder.add(Frame(1.7e9 + second, (), ranks=tuple(samples)), None)
        recorder.close()
    return path


def pretend_ranks(monkeypatch, ranks):
    """By pid: `cuda` has CUDA's threads, `cpu` has none, and the rest is CUDA_VISIBLE_DEVICES."""

    def environment(_, pid):
        return {} if ranks[pid] in ("cuda", "cpu") else {"CUDA_VISIBLE_DEVICES": ranks[pid]}

    monkeypatch.setattr("gpumond.host.unlisted.environment_of", environment)
    monkeypatch.setattr("gpumond.host.unlisted.has_thread", lambda _, pid, n: ranks[pid] == "cuda")
