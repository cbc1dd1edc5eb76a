import contextlib
import gzip
import json
import socket
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from structlog.testing import capture_logs

from gpumond.export import server as http_server
from gpumond.export.server import Server
from gpumond.export.settings import split_address
from gpumond.export.web import listener
from gpumond.export.web.messages import HttpError, Request, parse_request, quality
from gpumond.model.errors import UserError
from tests.support.daemon import GPUMOND, Daemon
from tests.support.web import FakeBackend, ask, client, connect, get, read_all, serving

PROMETHEUS_ACCEPTS = (
    "application/openmetrics-text;version=1.0.0,application/openmetrics-text;version=0.0.1;q=0.75,"
    "text/plain;version=0.0.4;q=0.5,*/*;q=0.1"
)


@pytest.fixture
def backend():
    return FakeBackend()


@pytest.fixture
def server(backend):
    with serving(backend) as server:
        yield server


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.mark.parametrize(
    ("accept", "openmetrics"),
    [
        (PROMETHEUS_ACCEPTS, True),
        ("*/*", False),
        ("application/openmetrics-text; q=0", False),
        ("application/openmetrics-text;q=0.2, text/plain;q=0.9", False),
    ],
)
def test_the_format_follows_the_accept_header(server, backend, accept, openmetrics):
    response = get(server, headers={"Accept": accept})
    assert response.body == backend.metrics(openmetrics, None)
    assert ("openmetrics" in response.headers["Content-Type"]) == openmetrics


def test_gzip_follows_the_readings(server, backend):
    for backend.text in b"old 1\n", b"new 2\n":
        response = get(server, headers={"Accept-Encoding": "br, gzip"})
        assert response.headers["Content-Encoding"] == "gzip"
        assert gzip.decompress(response.body) == backend.text
    assert get(server, headers={"Accept-Encoding": "gzip;q=0"}).body == backend.text


def test_probes_tell_a_live_loop_from_fresh_readings(server, backend):
    def codes():
        return [get(server, path).status for path in ("/healthz", "/health", "/readyz")]

    assert codes() == [200, 200, 200]
    backend.is_ready = False
    assert codes() == [200, 200, 503]
    backend.is_alive = False
    assert codes() == [503, 503, 503]


def test_one_connection_serves_many_requests(server, backend):
    with contextlib.closing(client(server)) as connection:
        head = ask(connection, method="HEAD")
        first_socket = connection.sock
        assert int(head.headers["Content-Length"]) == len(backend.text)
        assert json.loads(ask(connection, "/api/v1/status?x=1").body) == backend.json
        assert b"<html" in ask(connection, "/").body
        assert ask(connection, "/static/../routes.py").status == 404
        assert connection.sock is first_socket


@pytest.mark.parametrize(
    ("sent", "codes"),
    [
        (b"GET /health HTTP/1.0\n\n", [b"200"]),
        (b"GET /nope HTTP/1.1\r\n\r\nGET /health HTTP/1.0\r\n\r\n", [b"404", b"200"]),
        (b"POST / HTTP/1.1\r\nContent-Length: 18\r\n\r\nGET / HTTP/1.1\r\n\r\n", [b"405"]),
        (b"\r\nGET http://node/health HTTP/1.1\r\nConnection: close\r\n\r\n", [b"200"]),
        (b"GET / HTTP/2.0\r\n\r\n", [b"400"]),
        (b"\r\n" * 9000, [b"431"]),
        (b"hello\r\n\r\n", [b"400"]),
        (b"GET / HTTP/1.1\r\nno colon\r\n\r\n", [b"400"]),
        (b"GET / HTTP/1.1\r\nCookie: " + b"x" * 50000, [b"431"]),
    ],
    ids=[
        "bare newlines",
        "pipelined",
        "body",
        "full URL",
        "HTTP/2",
        "blank",
        "not http",
        "bad header",
        "too long",
    ],
)
def test_raw_requests(server, sent, codes):
    with connect(server) as sock:
        sock.sendall(sent)
        assert [part[:3] for part in read_all(sock).split(b"HTTP/1.1 ")[1:]] == codes


def test_a_failing_backend_costs_one_answer(server, backend):
    backend.json = object()
    with capture_logs() as logs:
        assert get(server, "/api/v1/status").status == 500
    assert [entry["event"] for entry in logs] == ["a request failed"]
    assert get(server).status == 200


@pytest.mark.parametrize(
    "sent",
    [b"", b"GET /met", b"GET /metrics HTTP/1.1\r\n\r\n" * 50],
    ids=["silent", "slow", "never reads"],
)
def test_stalled_clients_beyond_the_cap_make_way(server, backend, stack, monkeypatch, sent):
    monkeypatch.setattr(listener, "POOL_SIZE", 8)
    monkeypatch.setattr(http_server, "REQUEST_SECONDS", 600)
    stalled = [stack.enter_context(connect(server)) for _ in range(30)]
    for sock in stalled:
        with contextlib.suppress(ConnectionError):
            sock.sendall(sent)
    assert get(server).body == backend.text
    with contextlib.suppress(ConnectionResetError):
        assert len(read_all(stalled[0])) < 50 * len(backend.text)


def test_new_connections_evict_neither_a_scraper_nor_another_host(server, stack, monkeypatch):
    monkeypatch.setattr(listener, "POOL_SIZE", 8)
    scraper = stack.enter_context(contextlib.closing(client(server)))
    ask(scraper)
    distant = stack.enter_context(connect(server, source="127.0.0.2"))
    silent = [stack.enter_context(connect(server)) for _ in range(30)]
    assert read_all(silent[20]) == b""
    assert ask(scraper).status == 200
    distant.sendall(b"GET /health HTTP/1.0\r\n\r\n")
    assert read_all(distant).endswith(b"OK")


@pytest.mark.slow
def test_idle_clients_that_use_up_the_descriptors_do_not_shut_out_a_scrape(tmp_path, stack):
    command = ["prlimit", "--nofile=64", *GPUMOND]
    daemon = stack.enter_context(Daemon(tmp_path, "--demo", "healthy", command=command))
    assert get(daemon).status == 200
    for _ in range(200):
        stack.enter_context(connect(daemon))
    assert get(daemon).status == 200


def test_a_request_that_never_ends_is_dropped(server, monkeypatch):
    monkeypatch.setattr(http_server, "REQUEST_SECONDS", 0.05)
    with connect(server) as sock, contextlib.suppress(ConnectionResetError):
        sock.sendall(b"GET /met")
        assert read_all(sock) == b""


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
def test_ipv6():
    with serving(address="[::1]:0") as server:
        assert server.url.startswith("http://[::1]:")
        assert get(server).status == 200


def test_a_port_is_taken_until_its_server_closes(backend):
    with serving() as first:
        get(first)
        with pytest.raises(UserError, match="already in use; stop what listens there"):
            Server(first.address, None, backend)
    Server(first.address, None, backend).close()


@pytest.mark.parametrize("text", ["9466", "host", "::1:9466", "h:65536", "http://h:1", "h:-1"])
def test_bad_addresses(text):
    with pytest.raises(ValueError, match="expected an address"):
        split_address(text)


def test_a_plain_server_loads_nothing_of_the_web_config():
    script = (
        "import sys; from gpumond.export.server import Server;"
        "Server('127.0.0.1:0', None, None).close(); print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not loaded & {"yaml", "bcrypt", "msgspec", "webencodings"}


@given(
    st.sampled_from(["", "gpu-01.a_b", "127.0.0.1", "[::]", "[fe80::1%ib0]"]), st.integers(0, 65535)
)
def test_addresses_come_apart(host, port):
    assert split_address(f"{host}:{port}") == (host.strip("[]"), port)


@given(st.sampled_from([b"", b"GET /", b"GET / HTTP/1.1\r\nAccept:gzip;q="]), st.binary())
def test_any_bytes_are_a_request_or_refused(start, rest):
    try:
        parsed = parse_request(start + rest + b"\r\n\r\n")
    except HttpError as error:
        assert error.response.status == 400
    else:
        assert parsed or not (start + rest).strip()
        request = parsed[0] if parsed else Request("GET", "/", {}, False)
        assert request.path.startswith("/")
        assert 0 <= quality(request.headers.get("accept", ""), "gzip") <= 1
