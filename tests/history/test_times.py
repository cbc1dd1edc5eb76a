import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumond.history.logs.times import TimeParser
from gpumond.model.errors import UserError
from tests.support.logs import START

BERLIN = "CET-1CEST,M3.5.0,M10.5.0/3"


def times(*texts, order=None):
    return TimeParser(texts, None, order).parse(texts, range(len(texts)))


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("2026/07/14 11:00:27.792", 27.792),
        ("2026-07-14T09:00:27.792Z", 27.792),
        ("2026-07-14T09:00:27+00:00", 27),
        ("2026-07-14 14:30:27 +0530", 27),
        ("2026-07-14T04:00:27,500000000-05:00", 27.5),
        ("2026-07-14T10:00:27+01", 27),
        ("2026-07-14_11:00:27", 27),
        ("2026-07-14-11:00:27", 27),
        ("2026-07-14_11-00-27", 27),
        ("20260714-110027", 27),
        ("20260714110027", 27),
        ("20260714T090027Z", 27),
        ("20260714 11:00:27", 27),
        ("[2026-07-14 11:00:27]", 27),
        ("Tue Jul 14 09:00:27 UTC 2026", 27),
        ("Tue Jul 14 11:00:27 AM CEST 2026", 27),
        ("Tue 14 Jul 2026 11:00:27 AM CEST", 27),
        ("Tue, 14 Jul 2026 09:00:27 +0000", 27),
        ("2026-07-14 12:00:27 UTC+3", 27),
        ("14-Jul-26 11:00:27", 27),
        ("July 14, 2026 1:00 PM", 7200),
        ("7/14/2026 11:00:27 AM", 27),
        ("7/14/26 12:00 AM", -11 * 3600),
        ("14/07/2026 11:00", 0),
        ("14.07.2026 11:00:27,792", 27.792),
        ("2026年7月14日 11:00:27", 27),
        ("1784019627", 27),
        ("1784019627,5", 27.5),
        ("1784019627792", 27.792),
        ("1784019627792000000", 27.792),
    ],
)
def test_a_time_is_local_unless_it_says_otherwise(zone, text, seconds):
    zone(BERLIN)
    assert times(text) == [pytest.approx(START + seconds, abs=1e-4)]


def test_the_hour_that_comes_twice_is_read_in_order(zone):
    zone(BERLIN)
    clock = ("01:59", "02:00", "02:59", "02:00", "02:59", "03:00")
    first, *rest = times(*(f"2026/10/25 {text}:00.000" for text in clock))
    assert [(time - first) / 60 for time in rest] == [1, 60, 61, 120, 121]


def test_the_hour_that_never_comes_leaves_no_hole(zone):
    zone(BERLIN)
    before, after = times("2026/03/29 01:59:59.000", "2026/03/29 03:00:00.000")
    assert after - before == 1


def test_a_time_with_no_date_runs_on_past_midnight():
    assert times("23:59:59", "00:00:01", "12:00:00", "00:00:00") == [86399, 86401, 129600, 172800]


def test_what_excel_leaves_of_a_time_runs_on_past_the_hour():
    assert times("59:58.5", "59:59.5", "00:00.5") == [3598.5, 3599.5, 3600.5]


def test_a_spreadsheets_count_of_days_is_a_date_but_elapsed_seconds_are_not():
    assert times("46217.375", "46217.3750115741") == [START, START + 1]
    assert times("46217.375", "46218.375") == [46217.375, 46218.375]


def test_an_ambiguous_date_is_never_guessed():
    with pytest.raises(UserError, match=r"03/04/2026 .* --date-order"):
        times("03/04/2026 09:00:00")
    with pytest.raises(UserError, match="--date-order"):
        times("03_04_2026 09:00:00")
    assert math.isnan(*times("030426 09:00:00"))
    assert times("03/04/2026 09:00", order="dmy") == times("2026-04-03 09:00")
    assert times("03/04/2026 09:00", order="mdy") == times("2026-03-04 09:00")


@pytest.mark.parametrize(
    "dates", [("12/03", "13/03"), ("03/12", "03/13"), ("03/03", "04/03"), ("03/03", "03/04")]
)
def test_the_next_day_shows_the_order_of_a_date(dates):
    before, after = times(f"{dates[0]}/2026 23:59:59", f"{dates[1]}/2026 00:00:00")
    assert after - before == 1


def test_a_zone_that_is_only_named_is_noted():
    assert "PDT" in TimeParser(["Tue Jul 14 09:00:27 PDT 2026"], None, None).note


@pytest.mark.parametrize(
    "text", ["timestamp", "", "2026/13/40 09:00:00", "2026/07/14 25:00:00", "07/14 09:00:00", "nan"]
)
def test_what_is_no_time_is_refused(text):
    assert math.isnan(*times(text))


@given(
    st.lists(
        st.sampled_from(
            [
                "2026",
                "07",
                "14",
                "99",
                "0",
                ":",
                ":",
                "/",
                "-",
                ".",
                ",",
                "+",
                "T",
                "Z",
                "PM",
                "Jul",
                "_",
            ]
        ),
        max_size=14,
    )
)
def test_any_text_is_a_time_or_refused(parts):
    try:
        (time,) = times("".join(parts).replace("_", " "))
    except UserError:
        return
    assert not math.isinf(time)
