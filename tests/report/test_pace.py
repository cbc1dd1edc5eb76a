import pickle
import random

import pytest

from gpumond.analysis.run.pace import (
    MAX_CHANGES,
    MAX_LEVELS,
    Change,
    Pace,
    largest,
    shared_changes,
    step_times,
    usual_step,
)


def points(*stretches, every=1, noise=0.02, seed=0):
    """Each stretch is its seconds and its step, or None for a time with no estimate."""
    rng, start = random.Random(seed), 0
    for seconds, step in stretches:
        for time in range(start, start + seconds, every) if step else ():
            yield time, step * rng.uniform(1 - noise, 1 + noise)
        start += seconds


@pytest.mark.parametrize("every", [1, 5, 15, 60])
def test_a_lasting_change_is_found_with_its_time(every):
    [change] = Pace(points((600, 0.24), (600, 0.31), every=every)).changes()
    assert change.time == pytest.approx(600, abs=2)
    assert (change.before, change.after) == pytest.approx((0.24, 0.31), rel=0.02)


@pytest.mark.parametrize(
    "stretches",
    [
        [(3000, 0.24)],
        [(300, 0.24), (300, 0.25)],
        [(300, 0.24), (25, 0.4), (300, 0.24)],
        [(25, 0.4), (300, 0.24), (25, 0.1)],
        [(300, 0.24), (120, 0.48), (300, 0.24)],
        [(120, 0.72), (300, 0.24)],
        [(60, 0.24), (60, 0.48)] * 20,
        [(300, 0.24), (600, None), (20, 0.4), (300, 0.24)],
    ],
)
def test_noise_strays_and_multiples_are_no_change(stretches):
    assert Pace(points(*stretches)).changes() == []


@pytest.mark.parametrize("noise", [0.05, 0.1, 0.3])
def test_scattered_estimates_are_no_change(noise):
    assert Pace(points((20_000, 0.24), every=5, noise=noise)).changes() == []


def test_a_step_that_stays_twice_as_long_is_a_change():
    [change] = Pace(points((300, 0.24), (300, 0.48))).changes()
    assert change.after == pytest.approx(0.48, rel=0.02)


def test_strays_do_not_hide_a_change():
    estimates = [(t, s * (2 if t % 50 < 4 else 1)) for t, s in points((310, 0.24), (300, 0.31))]
    assert [change.time for change in Pace(estimates).changes()] == [310]


def test_memory_is_bounded_and_the_longest_pace_is_kept():
    flapping = [(100, 0.24), (100, 0.31)] * 100
    pace = Pace(points((5000, 0.1), *flapping, every=5))
    assert len(pace.changes()) < MAX_LEVELS
    assert pace.changes()[0].before == pytest.approx(0.1, rel=0.02)
    assert len(pickle.dumps(pace)) < 20_000


def test_gpus_of_one_job_that_change_together_are_one_change():
    first, late, other = Change(100, 0.24, 0.31), Change(110, 0.241, 0.308), Change(900, 0.31, 0.2)
    shared = shared_changes([{0: [late], 1: [first, other]}, {2: [late]}])
    assert [(one.change, one.gpus) for one in shared] == [
        (first, (1, 0)),
        (late, (2,)),
        (other, (1,)),
    ]


def test_the_largest_changes_are_listed_in_order():
    changes = [Change(100 * n, 1, 1.2 + n / 10) for n in range(30)]
    listed = largest(shared_changes([{0: changes}]))
    assert [one.change for one in listed] == changes[-MAX_CHANGES:]


def test_the_usual_step_is_a_median_by_time_and_only_where_it_is_clear():
    assert usual_step(step_times([(0.24, 60), *[(0.96, 1)] * 30])) == 0.24
    assert usual_step(step_times([(0.1, 30), (0.24, 30), (0.5, 30)])) is None
    assert usual_step(step_times([(0, 30)])) is None
