"""The client against mock servers: limits, bad answers, deadlines and headers."""

import gzip
import json
import threading

import pytest

from gpumond.history.prometheus.answers import TooMuch
from gpumond.history.prometheus.client import Client
from gpumond.history.prometheus.job_runs import find_runs
from gpumond.history.prometheus.transport import PARALLEL, Transport
from gpumond.model.errors import UserError
from tests.support.daemon import free_port
from tests.support.gateway import gateway, success, thanos

NOW, DAY = 1_700_000_123, 86400
RULE = "To adjust the related per-tenant limit, contact your service administrator. " * 5
LIMITS = [
    "query processing would load too many samples into memory in query execution",
    "rpc error: code = Aborted desc = exceeded chunks limit: limit 100 violated (got 120)",
    "failed to send series: limit 10 violated (got 11)",
    "the query hit the max number of chunks limit",
    f"the query exceeded the maximum number of series (limit: 1 series). {RULE}",
    f"the query exceeded the aggregated chunks size limit (limit: 9 bytes). {RULE}",
    "the total query time range exceeds the limit (query length: 1h0m0s, limit: 1m0s)",
]


@pytest.fixture(autouse=True)
def no_authorities(monkeypatch, tmp_path):
    """Loading the system's would take most of each test's time."""
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "none"))


def client(url, **options):
    return Client(Transport(url, **options))


def times_of(form):
    if "time" in form:
        return [int(float(form["time"]))]
    start, end, step = (int(float(form[name])) for name in ("start", "end", "step"))
    return list(range(start, end + 1, step))


def series(form, points, **labels):
    points = [[time, str(value)] for time, value in points]
    shaped = {"value": points[0]} if points and "time" in form else {"values": points}
    return success([{"metric": labels, **shaped}] if points else [])


def clock(request):
    return series(request.form, [(time, time) for time in times_of(request.form)])


def failure(answer, **options):
    with gateway(lambda _: answer) as url, pytest.raises(UserError) as error:
        client(url, **options).instant("up", NOW)
    return str(error.value)


@pytest.mark.parametrize("server", [clock, thanos(clock), thanos(clock, longest=150)])
@pytest.mark.parametrize(
    ("after", "until", "times"),
    [(30, 450, [100, 200, 300, 400, 450]), (100, 300, [200, 300]), (110, 120, [120])],
)
def test_a_range_reaches_its_end_whether_or_not_the_server_rounds(server, after, until, times):
    with gateway(server) as url:
        [(_, points)] = client(url).range("time()", after, until, 100)
    assert points == [(time, time) for time in times]


@pytest.mark.parametrize("ago", [100, 7000, 15_000, 20_000])
@pytest.mark.parametrize("front", ["thanos", "mimir"])
def test_the_search_misses_no_recent_hours(ago, front):
    scrapes = range(NOW - ago - 60, NOW - ago + 1, 15)

    def server(request):
        form = request.form
        if front == "mimir" and "start" in form:  # it moves a start that is past its retention
            form["start"] = max(float(form["start"]), NOW - 30 * DAY - 5000)
        window = int(form["query"].rpartition("[")[2].partition("s")[0])
        seen = [(t, 1) for t in times_of(form) if any(t - window < s <= t for s in scrapes)]
        return series(form, seen, job_id="7", instance="a")

    with gateway(thanos(server) if front == "thanos" else server) as url:
        [run] = find_runs(client(url), "7", 730 * DAY, NOW)
    assert (run.first, run.last) == pytest.approx((scrapes[0], scrapes[-1]), abs=32)


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("form", ["json", "text", "warning"])
def test_a_query_past_a_limit_is_asked_in_parts(limit, form):
    refusal = {
        "json": (422, {}, json.dumps({"status": "error", "error": limit})),
        "text": (400, {}, limit),
        "warning": success([], warnings=[limit]),
    }[form]
    with gateway(lambda r: refusal if len(times_of(r.form)) > 2 else clock(r)) as url:
        [(_, points)] = (asking := client(url)).range("time()", 0, 500, 100)
    assert [time for time, _ in points] == [100, 200, 300, 400, 500] and not asking.warnings


def test_a_limit_that_no_part_passes_is_named():
    with gateway(lambda _: (422, {}, LIMITS[4])) as url, pytest.raises(TooMuch) as error:
        client(url).range("up", 0, 10**6, 100)
    assert "maximum number of series (limit: 1 series)" in str(error.value)


@pytest.mark.parametrize("odd", ["+Inf", "-Inf", "NaN", "1e308", "-1", "", "many"])
def test_a_value_that_cannot_be_true_costs_only_itself(odd):
    with gateway(lambda r: series(r.form, [(100, 5), (200, odd), (300, 7)])) as url:
        [(_, points)] = (asking := client(url)).range("up", 0, 300, 100)
    assert points == [(100, 5), (300, 7)] and asking.impossible


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((200, {}, success([])[2][:-5]), "cut short"),
        ((200, {}, ""), "cut short"),
        ((200, {"Content-Length": "999"}, success([])[2]), "broke off"),
        ((200, {"Transfer-Encoding": "chunked"}, "ff\r\n{"), "broke off"),
        ((200, {"Content-Encoding": "gzip"}, "plain"), "broke off"),
        ((200, {}, '{"deep":' + "[" * 10**6), "not Prometheus's JSON"),
        (success([{"metric": {"gpu": 0}, "value": [1, "1"]}]), "not Prometheus's JSON"),
        (success([1, "1"]), "not Prometheus's JSON"),
        ((200, {}, "<html>"), "check its port"),
        ((404, {}, "404 page not found"), "check its port"),
        ((400, {}, "Client sent an HTTP request to an HTTPS server."), "it wants https"),
        ((400, {}, "tenant is invalid"), "refused a query: tenant is invalid"),
        ((503, {}, "<html>"), "down or too busy"),
        ((401, {}, "no org id\n"), "set prometheus.tenant"),
        ((401, {}, ""), "wants credentials"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_answer_is_named(answer, words):
    assert words in failure(answer)


def test_a_closed_port_is_named():
    with pytest.raises(UserError, match=r"cannot reach .* Connection refused"):
        client(f"127.0.0.1:{free_port()}").instant("up", NOW)


def test_an_answer_that_drips_without_end_is_given_up_and_no_more_are_begun():
    over, asked = threading.Event(), []

    def drip():
        while not over.wait(0.01):
            yield b" "

    with gateway(lambda request: asked.append(request) or (200, {}, drip())) as url:
        with pytest.raises(UserError, match=r"no whole answer in 0\.2 s"):
            client(url, timeout=0.2).instants(dict.fromkeys(range(20), "up"), NOW)
        over.set()
    assert len(asked) <= PARALLEL


def heard(query="up", url=None, **options):
    requests = []
    packed = 200, {"Content-Encoding": "gzip"}, gzip.compress(success(None)[2].encode())
    with gateway(lambda request: requests.append(request) or packed) as own:
        assert client(url(own) if url else own, **options).instant(query, NOW) == []
    return requests[0]


def test_the_tenant_goes_to_mimir_and_thanos_or_in_the_named_header():
    names = "X-Scope-OrgID", "THANOS-TENANT", "X-Team"
    for options, expected in (
        ({}, [None, None, None]),
        ({"tenant": "hpc"}, ["hpc", "hpc", None]),
        ({"tenant": "hpc", "tenant_header": "X-Team"}, [None, None, "hpc"]),
    ):
        assert list(map(heard(**options).headers.get, names)) == expected
    assert "barred character" in failure(success([]), tenant="a\r\nb: c")


def test_a_password_is_sent_as_utf8_and_a_long_query_is_posted():
    request = heard("x" * 5000, lambda own: own.replace("//", "//ada:%E2%82%AC@"))
    assert request.headers["Authorization"] == "Basic YWRhOuKCrA=="
    assert (request.command, request.form["query"]) == ("POST", "x" * 5000)


def test_the_environments_proxy_is_used(monkeypatch):
    target = f"http://127.0.0.1:{free_port()}"

    def through(proxy):
        monkeypatch.setenv("http_proxy", proxy.replace("http://", "ada:x@"))
        monkeypatch.setenv("no_proxy", "")
        return target

    request = heard(url=through)
    assert request.path.startswith(target)
    assert request.headers["Proxy-Authorization"] == "Basic YWRhOng="
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert heard().path.startswith("/api")
