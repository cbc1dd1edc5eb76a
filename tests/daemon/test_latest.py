from gpumond.daemon.latest import LatestReadings
from gpumond.model.gpu import Card, Gpu
from gpumond.model.poll import TierResult
from gpumond.model.readings import MEAN_POWER, Tier


def test_mean_power_takes_two_reads_of_a_counter_that_was_not_reset():
    latest, seen = LatestReadings(), []
    for now, joules in (0, 1000), (20, 4000), (40, 50), (60, None), (80, 900), (90, 2900):
        latest.take(TierResult("0", Tier.CHEAP), now)
        latest.take(
            TierResult("0", Tier.ENERGY, {"energy_joules_total": joules} if joules else {}), now
        )
        seen.append(latest.gpu(Gpu(Card(0))).values.get(MEAN_POWER))
    assert seen == [None, 150, None, None, None, 200]
