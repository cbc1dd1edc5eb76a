"""Waiting that is measured from a GPU's own signals, held to each step's true times."""

import random
import statistics

import pytest

from benchmarks.accuracy_measured import NO_STEP, ODD_ONE, alone, heavy_workloads, on_a_node
from gpumond.daemon.host import seconds_between_samples
from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from gpumond.model.finding import HELD_UP
from gpumond.wording.findings import finding_json
from tests.support import truth

FOLDERS = pytest.mark.parametrize("folder", truth.FOLDERS, ids=lambda folder: folder.name)


def part(workload, name, seconds, shift=0):
    return truth.phases(truth.FOLDERS[0])[workload, name].loop(seconds, shift)


def verdicts(*gpus, thresholds=None, **options):
    detector = Detector(thresholds or Thresholds())
    return [verdict for _, verdict in detector.replay(truth.frames(gpus, **options))]


def kinds(run):
    return {finding.kind for verdict in run for finding in verdict.findings}


@pytest.mark.slow
@FOLDERS
@pytest.mark.parametrize("without", [(), ("gpm",), ("samples",)], ids=str)
def test_each_phase_alone(folder, without):
    cases = {key: alone(phase, without) for key, phase in truth.phases(folder).items()}
    assert {k: c for k, c in cases.items() if not (c.waiting_right and c.verdict_right)} == {}
    steps = [case.step_error for (workload, _), case in cases.items() if workload != NO_STEP]
    given = [abs(error) <= 0.05 for error in steps if error is not None]
    assert len(given) >= (0 if "samples" in without else 0.7 * len(steps))
    assert sum(given) >= 0.9 * len(given)


@pytest.mark.slow
@FOLDERS
def test_the_suspect_is_the_gpu_that_does_not_wait(folder):
    phases = truth.phases(folder)
    cases = [(workload, odd) for workload in heavy_workloads(phases) for odd in ODD_ONE]
    delays = {case: on_a_node(phases, *case) for case in cases}
    assert [case for case, delay in delays.items() if delay is None] == []
    assert statistics.median(delays.values()) <= 30


def test_shared_waiting_is_raised_from_its_start_and_ends_with_it():
    ticks = part("gpt", "healthy", 100) + part("gpt", "waits-much", 200)
    run = verdicts(*[ticks + part("gpt", "healthy", 120)] * 2)
    [finding] = [one for verdict in run for one in verdict.ended]
    assert (finding.kind, finding.cause, finding.suspects) == ("waiting", None, ())
    assert finding.start - truth.START == pytest.approx(100, abs=10)
    assert finding.end - truth.START == pytest.approx(300, abs=20)
    assert finding.waiting_ratio == pytest.approx(0.57, abs=0.1)
    assert "`gpumond job 1`" in finding_json(finding, "n1")["advice"]
    assert run[-1].findings == ()
    assert {seconds_between_samples(verdict) for verdict in run if verdict.findings} == {10}


def test_ranks_that_take_turns_are_said_to():
    late = random.Random(1).choices(range(4), k=50)
    gpus = [
        [t for n in late for t in part("gpt", "healthy" if n == gpu else "waits-much", 4)]
        for gpu in range(4)
    ]
    [finding] = verdicts(*gpus)[-1].findings
    assert (finding.kind, finding.cause) == ("waiting", "turns")


@pytest.mark.parametrize("seconds", [8, 15, 25, 45, 100])
@pytest.mark.parametrize("others", ["healthy", "spins"])
def test_one_pause_is_no_finding(seconds, others):
    healthy = part("accumulate", "healthy", 123)
    ticks = part("accumulate", "waits-much", 60)
    spinning = [tick for tick in ticks if max(tick.watts, tick.row["power_w"]) < 140]
    paused = healthy + (spinning * 50)[: seconds * truth.HZ] + healthy
    fourth = paused if others == "spins" else part("accumulate", "healthy", 246 + seconds)
    run = verdicts(paused, paused, paused, fourth)
    assert kinds(run).isdisjoint(HELD_UP)
    assert run[-1].totals["GPU-0"].waiting == pytest.approx(seconds, abs=5)


@pytest.mark.parametrize("start_up_watts", [77, 170])
def test_a_hang_in_the_first_collective_is_no_light_work(start_up_watts):
    """The power of the start-up is still among the last 45 s of samples."""
    ticks = part("accumulate", "waits-much", 60)
    spinning = [tick for tick in ticks if max(tick.watts, tick.row["power_w"]) < 140]
    spinning = [tick._replace(row=tick.row | {"util_mem": 0}) for tick in spinning]
    hung = [tick._replace(watts=126) for tick in (spinning * 50)[: 40 * truth.HZ]]
    start_up = [tick._replace(watts=start_up_watts) for tick in hung[: 4 * truth.HZ]]
    run = verdicts(start_up + hung, thresholds=Thresholds(hang_after=20), without=("gpm",))
    assert kinds(run) == {"hang"}
    assert run[-1].totals["GPU-0"].waiting == pytest.approx(40, abs=5)


@pytest.mark.parametrize("without", [(), ("gpm",), ("samples",)], ids=str)
@pytest.mark.parametrize("name", ["healthy", "waits-much"])
def test_light_work_is_no_hang_and_is_not_called_work(name, without):
    run = verdicts(
        part("tiny-graph", name, 90), thresholds=Thresholds(hang_after=20), without=without
    )
    assert kinds(run) == set()
    assert run[-1].unsplit == {"GPU-0"}
    assert {one.reason for one in run[-1].unchecked} <= {"light_work", "unsplit"}


@pytest.mark.parametrize(
    ("folder", "lighter"), [(0, "tiny-graph"), (0, "decode"), (1, "serving"), (1, "narrow")]
)
def test_a_turn_to_lighter_work_is_no_finding(folder, lighter):
    after = truth.phases(truth.FOLDERS[folder])[lighter, "healthy"].loop(150)
    assert kinds(verdicts(*[part("gpt", "healthy", 100) + after] * 2)) == set()


def test_power_that_is_held_up_leaves_the_waiting_to_sm_activity():
    """As with Blackwell's power smoothing."""
    smoothed = [tick._replace(watts=560) for tick in part("gpt", "waits-much", 100)]
    last = verdicts(smoothed, model="NVIDIA B200")[-1]
    assert last.waiting_ratio("GPU-0") == pytest.approx(0.57, abs=0.15)


def test_sparse_readings_still_measure():
    last = verdicts(part("resnet", "waits-much", 600), interval=15)[-1]
    assert last.waiting_ratio("GPU-0") == pytest.approx(0.61, abs=0.1)
    assert [finding.kind for finding in last.findings] == ["waiting"]
