"""fleet's period as people write it, and names as a spreadsheet reads them."""

import csv
import io
import time
from datetime import datetime

import pytest

from gpumond.cli.main import main
from gpumond.cli.prometheus.period import period, start_before
from gpumond.views.fleet.sheet import sheet

WEEK = 7 * 86400


def at(text):
    return int(datetime.fromisoformat(text).timestamp())


@pytest.fixture(autouse=True)
def central_europe():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


MARCH, NOW = ("2026-03-01T00:00+01:00", "2026-04-01T00:00+02:00"), "2026-05-10T12:00+02:00"


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        ("2026-03-01", "2026-03-31", MARCH),
        ("2026-03", "2026-03", MARCH),
        ("March 2026", "mar 2026", MARCH),
        ("1 March 2026", "March 31, 2026", MARCH),
        ("2026/3/1", "31.03.2026", MARCH),
        ("2026-03-01 00:00", "2026-03-31T22:00:00Z", MARCH),
        ("2026-02-28 23:00 UTC", "2026-04-01T00:00:00.5+02:00", MARCH),
        ("1772319600", "2026-03", MARCH),
        ("2026-03-29", "2026-03-29", ("2026-03-29T00:00+01:00", "2026-03-30T00:00+02:00")),
        ("2026-05", "2026-05", ("2026-05-01T00:00+02:00", NOW)),
        ("today", None, ("2026-05-10T00:00+02:00", NOW)),
        (None, "yesterday", ("2026-05-03T00:00+02:00", "2026-05-10T00:00+02:00")),
        (None, "now", ("2026-05-03T12:00+02:00", NOW)),
    ],
)
def test_a_period_includes_its_last_day_in_local_time(first, last, expected):
    assert period(first, last, WEEK, at(NOW)) == tuple(map(at, expected))


@pytest.mark.parametrize(
    ("first", "last", "before"),
    [
        ("2026-03", "2026-03", "2026-02-01"),
        ("2026-04-01", "2026-04-30", "2026-03-01"),
        ("2026-01", "2026-03", "2025-10-01"),
        ("2025-01", "2025-12", "2024-01-01"),
        ("2026-02-02", "2026-03-01", "2026-01-05"),
        ("2026-05", "2026-05", "2026-04-21T12:00"),  # which has not ended
    ],
)
def test_whole_months_follow_as_many_calendar_months(first, last, before):
    assert start_before(*period(first, last, WEEK, at(NOW))) == at(before)


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--from=2020-03-31 --to=2020-03-01", "--to must be after --from"),
        ("--from=2020-03-02 --to=2020-03-01", "--to must be after --from"),
        ("--from=2999-01-01", "in the future"),
        ("--from=1980-01-01", "3650 days at most"),
        ("--from=03/04/2020", "--from: expected a date"),
        ("--to=2020-02-30", "--to: expected a date"),
        ("--to=9999-12-31", "--to: expected a date"),
        ("--from=", "--from: expected a date"),
        ("--from=2020-03 --since=7d", "give one of them"),
        ("--csv --json", "give --csv a file"),
        ("--csv=/no/such/folder/a.csv", "there is no folder"),
        ("--csv=same.html --html=same.html", "the same file"),
    ],
)
def test_a_mistake_is_named_before_any_query(flags, error, capsys):
    assert main(["fleet", *flags.split()]) == 2
    assert error in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *((name, name) for name in ("ada", "Zoë", "marco1", "may", 'a,"b')),
        *((name, f"'{name}") for name in ("=1+1", "+1", "-1", "@x", " =1", "007", "1E5", "4_0")),
        *((name, f"'{name}") for name in ("1-2", "mar1", "Sept-2", "TRUE", "\uff1d1")),
        ("\t=1\n", r"'\t=1\n"),
        ("a;=1", "a;'=1"),
    ],
)
def test_a_name_stays_text(name, cell):
    report = {key: [] for key in ("partitions", "accounts", "jobs", "cards", "suspects", "notes")}
    report |= {"start": 0, "end": 1, "capacity": {}, "total": {}, "previous": None}
    text = sheet(report | {"simulated": False, "users": [{"user": name}]})
    assert text.startswith("\ufeff") != name.isascii()
    assert list(csv.DictReader(io.StringIO(text)))[-1]["user"] == cell
