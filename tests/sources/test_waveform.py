"""The few numbers that power samples are reduced to."""

import random

import pytest

from gpumond.sources.waveform import Waveform

SPACING = 0.02


def last_values(watts_at, seconds, spacing=SPACING, waveform=None, start=0):
    waveform, count = waveform or Waveform(), round(2 / spacing)
    for first in range(round(start / spacing), round((start + seconds) / spacing), count):
        times = [n * spacing for n in range(first, first + count)]
        values = waveform.add(times[0], times[-1], [round(1000 * watts_at(t)) for t in times])
    return values


def steps(period):
    return lambda time: 600 if time % period < 0.4 * period else 130


@pytest.mark.parametrize("spacing", [SPACING, 0.05])
@pytest.mark.parametrize("period", [0.23, 0.5, 1.7, 4.1, 9])
def test_the_step_and_the_levels_at_any_spacing(period, spacing):
    values = last_values(steps(period), 120, spacing)
    assert values["step_seconds"] == pytest.approx(period, rel=0.03)
    assert (values["trough_power_watts"], values["plateau_power_watts"]) == (130, 600)


@pytest.mark.parametrize("deviation", [0, 0.5, 30])
def test_noise_has_no_step(deviation):
    noise = random.Random(1)
    for seconds in 2, 6, 20, 60:
        assert "step_seconds" not in last_values(lambda _: noise.gauss(300, deviation), seconds)


@pytest.mark.parametrize("period", [0.23, 1.7])
def test_the_step_goes_when_the_work_stops(period):
    waveform = Waveform()
    assert "step_seconds" in last_values(steps(period), 60, waveform=waveform)
    assert "step_seconds" not in last_values(lambda _: 130, 20, waveform=waveform, start=60)


@pytest.mark.parametrize("start", [0, 3600], ids=["set back", "gap"])
def test_a_break_in_the_times_starts_again(start):
    waveform = Waveform()
    last_values(steps(0.5), 60, waveform=waveform, start=1000)
    values = last_values(steps(0.3), 10, waveform=waveform, start=start)
    assert values["step_seconds"] == pytest.approx(0.3, rel=0.03)
