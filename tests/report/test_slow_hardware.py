"""A card or a node that the machine holds back is named, whatever it costs."""

import pytest

from gpumond.views.report.document import document
from tests.support.runs import kinds, source, summary_of

MEMORY, LIMIT, CLOCK = "memory_activity_ratio", "power_limit_watts", "sm_clock_hertz"
DEFAULT = "power_default_limit_watts"
OPERATORS = "This is the machine, so tell the operators"


def card(watts, memory, megahertz=1980, limit=700, without=(), seconds=300):
    """As in a plain nvidia-smi log."""
    values = {"utilization_ratio": 1, "power_watts": watts, MEMORY: memory, DEFAULT: 700}
    values |= {LIMIT: limit, CLOCK: megahertz * 1e6}
    return [{name: value for name, value in values.items() if name not in without}] * seconds * 5


def report(*nodes, jobs="77"):
    files = (source(*gpus, node=f"n{n}", job=jobs[n], every=25) for n, gpus in enumerate(nodes))
    return document(summary_of(*files))


def throttled(found):
    findings = (f for f in found["findings"] if f["kind"] == "throttled")
    return sorted((f["node"], *f["gpus"], f["cause"], f["severity"]) for f in findings)


@pytest.mark.parametrize("without", [(), (LIMIT, DEFAULT), (MEMORY,), (LIMIT, DEFAULT, MEMORY)])
@pytest.mark.parametrize(("before", "beside"), [(0, 2), (2, 1), (2, 0)])
def test_one_card_at_a_low_clock_is_named_once(before, beside, without):
    peer, slow = card(530, 0.42, without=without), card(470, 0.42, 1485, without=without)
    nodes = [[peer] * before] * bool(before) + [[peer] * beside + [slow]]
    found = report(*nodes)
    assert throttled(found) == [(f"n{len(nodes) - 1}", beside, "low_clock", "warning")]
    (advice,) = found["advice"]
    assert found["verdict"]["text"] == advice["title"]
    assert advice["title"].startswith(f"GPU {beside}{' on n1' * bool(before)} is held at a low")
    assert advice["title"].endswith(OPERATORS)
    assert "1485 MHz beside peers at 1980 MHz" in advice["evidence"]
    assert advice["seconds_at_stake"] == pytest.approx(0.25 * 300 * (before + beside), rel=0.1)


@pytest.mark.parametrize("without", [(), (DEFAULT,), (CLOCK,), (MEMORY,), (CLOCK, MEMORY, DEFAULT)])
def test_a_capped_node_is_named_beside_one_that_is_not(without):
    waiter, capped = card(390, 0.27, without=without), card(348, 0.27, 1100, 350, without)
    found = report([waiter] * 2, [capped] * 2)
    assert throttled(found) == [("n1", index, "lowered_cap", "warning") for index in (0, 1)]
    (advice,) = found["advice"]
    assert advice["title"].startswith("GPUs 0, 1 on n1 are held at a lowered power limit")
    assert advice["title"].endswith(OPERATORS)
    assert "350 W where such a card has 700 W" in advice["evidence"]


def test_the_cost_is_the_others_waiting_where_that_shows():
    (advice,) = report([card(390, 0.27)] * 2, [card(348, 0.27, 1100, 350)] * 2)["advice"]
    assert "GPUs 0, 1 on n0 waited about 4" in advice["evidence"]
    assert advice["seconds_at_stake"] == pytest.approx(2 * 300 * 0.45, rel=0.1)


@pytest.mark.parametrize(
    ("other", "jobs"), [(card(348, 0.3, 1100, 350), "77"), (card(600, 0.5), "87")]
)
def test_a_cap_that_all_of_a_jobs_cards_share_is_policy(other, jobs):
    found = report([other] * 2, [card(348, 0.3, 1100, 350)] * 2, jobs=jobs)
    assert (kinds(found), {severity for *_, severity in throttled(found)}) == ([], {"info"})


def test_a_brief_slowdown_is_a_finding_and_no_advice():
    usual = card(530, 0.42, seconds=2000)
    slow = (card(470, 0.42, 1485, seconds=120) + usual)[: len(usual)]
    found = report([usual, usual, slow])
    assert (kinds(found), throttled(found)) == ([], [("n0", 2, "low_clock", "warning")])
