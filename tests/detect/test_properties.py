import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.accuracy import detect
from benchmarks.accuracy_frames import T0, Conditions, compose, one_job, recording
from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from gpumond.history.options import LogOptions
from gpumond.history.reader import read_log
from gpumond.history.recording.writer import Recorder
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation
from gpumond.model.readings import is_possible
from gpumond.model.snapshot import Frame, Origin
from gpumond.sources.nvml.readings import READINGS
from gpumond.wording.findings import finding_json
from gpumond.wording.unchecked import sentence

PARTS = [
    "gpt-healthy",
    "gpt-waiting-1",
    "gpt-waiting-3",
    "gpt-stalled-1",
    "hang-spinning",
    "hang-asleep",
]
# For each stretch of 400 s: the part of most ranks, that of the odd one, and which it is.
ACTS = st.lists(
    st.tuples(st.sampled_from(PARTS), st.sampled_from(PARTS), st.integers(0, 3)),
    min_size=1,
    max_size=3,
)


def play(acts):
    def script(gpu, time):
        usual, odd, who = acts[int(time // 400)]
        return odd if gpu == who else usual

    return list(compose(recording("h200"), script, 4, 400 * len(acts), Conditions(step=4)))


def gist(findings, label=lambda index: index):
    return [(f.kind, f.raised, f.end, {label(card.index) for card in f.suspects}) for f in findings]


@pytest.mark.slow
@settings(max_examples=30)
@given(ACTS, st.permutations(range(4)))
def test_relabelling_the_gpus_relabels_the_verdict(acts, labels):
    def relabelled(frame):
        gpus = (g._replace(card=g.card._replace(index=labels[g.card.index])) for g in frame.gpus)
        return frame._replace(gpus=tuple(sorted(gpus, key=lambda gpu: gpu.card.index)))

    frames = play(acts)
    assert gist(detect(map(relabelled, frames))) == gist(detect(frames), labels.__getitem__)


@pytest.mark.slow
@settings(max_examples=20)
@given(ACTS)
def test_a_recording_and_extra_ticks_give_the_findings_of_the_live_run(tmp_path_factory, acts):
    frames, path = play(acts), tmp_path_factory.mktemp("replay") / "run.jsonl.gz"
    with path.open("wb") as file:
        recorder = Recorder(file.write, Origin())
        for frame in frames:
            recorder.add(frame)
        recorder.close()
    live = detect(frames)
    assert detect(read_log(str(path), LogOptions())[1]) == live
    ticked = [frame._replace(time=frame.time + late) for frame in frames for late in (0, 2)]
    assert detect(ticked[:-1]) == live  # both runs end at the same time


@settings(max_examples=15)
@given(ACTS, st.integers(1, 90), st.integers(0, 60))
def test_the_four_parts_add_up_to_all_of_the_time(acts, gap_start, gap_frames):
    frames = play(acts)
    del frames[gap_start : min(gap_start + gap_frames, len(frames) - 2)]
    verdicts = [verdict for _, verdict in Detector(Thresholds()).replay(frames)]
    assert len(verdicts[-1].totals) == 4
    for key, total in verdicts[-1].totals.items():
        splits = [b.split for verdict in verdicts for b in verdict.buckets if b.card.key == key]
        assert min(map(min, splits)) >= 0
        assert sum(total) == pytest.approx(frames[-1].time - frames[0].time)
        assert tuple(total) == pytest.approx([sum(part) for part in zip(*splits, strict=True)])


ODD = st.sampled_from([0, 1, 0.5, 130, 700, 2**35, -1, 4294967295, 1e300])
VALUES = st.dictionaries(st.sampled_from(list(READINGS)[:11]), ODD, max_size=5)
SPELL = st.tuples(
    st.sampled_from([0, 0.1, 2, 30, 180, 1e6]),
    st.lists(st.tuples(st.sampled_from([0, 0.5, 1]), ODD, VALUES) | st.none(), max_size=3),
    st.booleans(),
)


def screened(busy, watts, more):
    """As every source hands them over. Power has yet to meet its limit."""
    values = {"utilization_ratio": busy, "power_watts": watts, **more}
    return {name: value for name, value in values.items() if is_possible(name, value)}


@pytest.mark.slow
@settings(max_examples=150)
@given(st.lists(SPELL, max_size=6))
def test_no_input_crashes_the_detector_or_gives_a_senseless_verdict(spells):
    detector, time = Detector(Thresholds()), T0
    for step, readings, held in spells:
        allocation = one_job(3) if held else Allocation()
        for _ in range(14):
            time += step
            gpus = tuple(
                Gpu(Card(i), screened(*r), time) if r else Gpu(Card(i), fault="lost")
                for i, r in enumerate(readings)
            )
            verdict = detector.step(Frame(time, gpus, allocation))
            assert not any(verdict.failures.values()), verdict.unchecked
            assert all(0 <= (verdict.waiting_ratio(key) or 0) <= 1 for key in verdict.recent)
            assert all(part >= 0 for split in verdict.totals.values() for part in split)
            assert all(map(sentence, verdict.unchecked))
            for finding in (*verdict.findings, *verdict.ended):
                assert finding.start <= finding.raised and set(finding.suspects) <= set(
                    finding.gpus
                )
                json.dumps(finding_json(finding, None), allow_nan=False)
