from gpumond.daemon.latest import LinkTotals, with_rates
from gpumond.model.gpu import Link
from gpumond.model.poll import TierResult
from gpumond.model.readings import Tier

SENT = "transmit_bytes_total"


def links(*counts):
    return tuple(Link(n, traffic={SENT: c}) for n, c in enumerate(counts) if c is not None)


def test_a_total_falls_only_when_every_link_is_reset():
    totals, seen = LinkTotals(), []
    for counts in (10, 20), (15, None), (16, 2), (17, 3), (1, 1):
        totals.add(links(*counts))
        seen.append(totals.of(links(*counts))[SENT])
    assert seen == [30, 35, 38, 40, 2]


def test_a_link_that_was_reset_has_no_rate():
    before, after = (
        TierResult("0", Tier.ACTIVITY, links=links(*c)) for c in ((100, 100), (400, 5))
    )
    rated = with_rates(after, before, 15)
    assert [link.traffic.get("transmit_bytes_per_second") for link in rated.links] == [20, None]
    assert rated.values == {"nvlink_transmit_bytes_per_second": 20}
