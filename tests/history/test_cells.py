import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumond.history.logs.cells import CellParser
from gpumond.history.logs.columns import recognize

MIB = 2**20


def value(title, text, commas=False):
    return CellParser(recognize(title), commas)[text]


@pytest.mark.parametrize(
    ("title", "text", "expected"),
    [
        ("power.draw", " 11.17 W\n", 11.17),
        ("power.draw", '"11,17 W"', 11.17),
        ("power.draw", "1,200.50", 1200.5),
        ("power.draw", "1.200,50", 1200.5),
        ("power.draw", "152.190", 152.19),
        ("power.draw", "11170 mW", 11.17),
        ("power.draw", "1.2E+02", 120),
        ("power.draw", '="250"', 250),
        ("utilization.gpu", "37%", 0.37),
        ("utilization.gpu", "37\xa0%", 0.37),
        ("memory.used", "70,123 MiB", 70123 * MIB),
        ("memory.used", "70 123", 70123 * MIB),
        ("memory.used", "1.5 GiB", 1536 * MIB),
        ("clocks_event_reasons.active", " 0x0000000000000044", 0x44),
        ("clocks_event_reasons.hw_slowdown", " Not Active", 0),
    ],
)
def test_a_number_is_read_in_base_units(title, text, expected):
    assert value(title, text) == pytest.approx(expected)


def test_a_dot_groups_thousands_where_commas_mark_decimals():
    assert value("memory.used", "70.123", commas=True) == 70123 * MIB


@pytest.mark.parametrize("text", ["[N/A]", " N/A", "[Not Supported]", "-", "", "nan", "#N/A"])
def test_no_value_is_absent_and_no_fault(text):
    assert value("power.draw", text) == "absent"


@pytest.mark.parametrize("text", ["[Unknown Error]", "ERR!"])
def test_an_error_is_told_from_a_reading_that_the_card_lacks(text):
    assert value("power.draw", text) == "failing"


@pytest.mark.parametrize("text", ["4294967295 %", "101", "-1", "inf", "1e999"])
def test_an_impossible_value_is_rejected(text):
    assert value("utilization.gpu", text) == "impossible"


@pytest.mark.parametrize("text", ["busy", "59 MiB", "1.2.3", "power.draw [W]", "12 34 W 5"])
def test_other_text_is_refused(text):
    assert value("power.draw", text) == "unreadable"


@given(st.text("0123456789.,e+- %Wx[]NA'") | st.text())
def test_any_text_is_possible_absent_or_refused(text):
    watts = value("power.draw", text)
    assert watts in ("absent", "impossible", "unreadable") or 0 <= watts <= 5000
