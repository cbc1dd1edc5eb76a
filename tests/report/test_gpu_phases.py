"""Reports on runs in which the GPUs are in different phases."""

from gpumond.history.runs.nodes import InputFile
from gpumond.history.runs.overlay import overlay
from gpumond.model.gpu import Card, Gpu
from gpumond.model.rank import RankSample, TaskSample
from gpumond.model.snapshot import Frame, Origin
from gpumond.views.report.document import document
from tests.support.runs import START, frames, play, summary_of


def report(gpus, phase_of, every=10):
    """`phase_of` takes a GPU's index and the second."""

    def labelled(frame):
        own = {gpu.card.key: phase_of(gpu.card.index, frame.time - START) for gpu in frame.gpus}
        return frame._replace(phase=phase_of(0, frame.time - START) or None, gpu_phases=own)

    run = map(labelled, frames(*gpus, every=every))
    return document(summary_of(InputFile("run", Origin("n1"), run)))


def slowed():
    start = play("gpt-healthy", 100)
    return [start + play(part, 200) for part in ("gpt-waiting-3", "gpt-waiting-3", "gpt-stalled-3")]


def hung(last):
    return [play("gpt-healthy", 60) + play(p, 400) for p in ("hang-spinning",) * 2 + (last,)]


def test_time_and_advice_are_in_each_gpus_own_phase():
    def phase_of(index, second):
        if second <= 100 or second % 8 == 0:
            return "forward"
        return "logging" if index == 2 else "backward"

    result = report(slowed(), phase_of)
    assert [{p["name"]: p["seconds"] for p in gpu["phases"]} for gpu in result["gpus"]] == [
        *[{"forward": 150, "backward": 148}] * 2,
        {"forward": 150, "logging": 148},
    ]
    (advice,) = result["advice"]
    assert (advice["kind"], advice["phases"]) == ("slow_rank", ("logging",))
    told = 'GPU 2 was in phase "logging" while the rest waited in phase "backward".'
    assert told in advice["evidence"]


def test_a_phase_that_is_too_short_to_explain_the_waiting_is_not_blamed():
    def phase_of(index, second):
        return "eval" if second <= 100 else "save" if index == 2 and second < 110 else "train"

    (advice,) = report(slowed(), phase_of)["advice"]
    assert advice["phases"] == ("train",)
    assert 'This was in phase "train".' in advice["evidence"]


def test_a_hang_names_where_each_gpu_stayed():
    def phase_of(index, second):
        return f"step {second}" if second < 60 else "save" if index == 2 else ""

    for last in "hang-asleep", "hang-spinning":
        (advice,) = report(hung(last), phase_of)["advice"]
        assert (advice["kind"], advice["phases"]) == ("hang", ("save",))
        told = 'GPU 2 was in phase "save" while the rest waited outside any phase.'
        assert told in advice["evidence"]


def test_the_files_of_a_nodes_tasks_keep_their_own_phases_and_each_sample_once():
    def task(index, times, phase):
        gpus = [Gpu(Card(n), {}, 1) for n in range(3)]
        own = {gpus[index].card.key: phase or ""}
        for time in times:
            ranks = (RankSample(TaskSample(index, "running", time)),)
            yield Frame(time, tuple(gpus), phase=phase, ranks=ranks, gpu_phases=own)

    merged = list(overlay([task(0, [1, 2, 3, 4], "logging"), task(1, [1, 4], None)]))
    assert [*merged[1].gpu_phases.values()] == ["logging", "", "logging"]
    samples = [(rank.main.pid, rank.main.cpu_seconds) for frame in merged for rank in frame.ranks]
    assert sorted(samples) == [(0, 1), (0, 2), (0, 3), (0, 4), (1, 1), (1, 4)]
