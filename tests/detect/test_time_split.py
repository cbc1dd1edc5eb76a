import pytest

from benchmarks.accuracy_frames import T0
from tests.detect.made_up import frames, h100, replay


def joules_and_seconds(verdicts):
    buckets = [bucket for verdict in verdicts for bucket in verdict.buckets]
    return sum(b.energy_joules or 0 for b in buckets), sum(b.metered_seconds for b in buckets)


def test_a_gpu_that_stalls_is_idle_while_its_peer_waits():
    def reading(gpu, time):
        return (1, 600, h100(0.5)) if time < 300 else (1 if gpu else 0.5, 365, h100(0.25))

    verdict = replay(frames(reading, seconds=902))[-1]
    assert tuple(verdict.totals["0"]) == pytest.approx((600, 0, 300, 0), abs=2)
    assert tuple(verdict.totals["1"]) == pytest.approx((600, 300, 0, 0), abs=30)
    assert verdict.waiting_ratio("1") == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("stopped_at", [20, 100, 104])
def test_a_minute_in_which_the_daemon_was_stopped_is_unknown_and_not_billed(stopped_at):
    run = frames(lambda gpu, time: (1, 600, h100(0.5)), gpus=1, seconds=302)
    verdicts = replay(f for f in run if not stopped_at < f.time - T0 <= stopped_at + 60)
    assert tuple(verdicts[-1].totals["0"]) == pytest.approx((240, 0, 0, 60))
    assert joules_and_seconds(verdicts) == pytest.approx((240 * 600, 240))


def test_590_watts_on_a_160_watt_card_are_not_billed():
    def reading(gpu, time):
        return 1, 590 if 100 < time <= 120 else 150, {"power_limit_watts": 160}

    verdicts = replay(frames(reading, gpus=1, seconds=302))
    assert joules_and_seconds(verdicts) == pytest.approx((280 * 150, 280))
    assert tuple(verdicts[-1].totals["0"]) == pytest.approx((300, 0, 0, 0))
    rejected = [name for v in verdicts for bucket in v.buckets for name in bucket.rejected]
    assert rejected == ["power_watts"] * 10
