import asyncio
import base64
import contextlib
import shutil
import ssl
import threading

import bcrypt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from structlog.testing import capture_logs

from gpumond.export import server as http_server
from gpumond.export.web import listener
from gpumond.export.web.config import WebConfig, parse
from gpumond.export.web.passwords import Passwords
from gpumond.model.errors import UserError
from tests.support.web import FakeBackend, ask, certify, client, connect, get, serving, trusting

HASH = bcrypt.hashpw(b"right", bcrypt.gensalt(4)).decode().replace("$2b$", "$2y$")  # as htpasswd
USERS = f"basic_auth_users:\n  prom: {HASH}\n"
TLS = "tls_server_config:\n  cert_file: server.crt\n  key_file: server.key\n"
MUTUAL = TLS + "  client_auth_type: RequireAndVerifyClientCert\n  client_ca_file: clients.crt\n"


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    for name in "server", "scraper", "other":
        certify(folder, name)
    both = (folder / "scraper.crt").read_text() + (folder / "other.crt").read_text()
    (folder / "clients.crt").write_text(both)
    return folder


@pytest.fixture
def config(certificates, tmp_path, monkeypatch):
    monkeypatch.setattr(http_server, "REFUSAL_SECONDS", 0)
    shutil.copytree(certificates, tmp_path, dirs_exist_ok=True)

    def write(text):
        (tmp_path / "web.yml").write_text(text)
        return tmp_path / "web.yml"

    return write


def basic(credentials):
    return "Basic " + base64.b64encode(credentials).decode()


def status_with(server, credentials):
    return get(server, headers={"Authorization": basic(credentials)}).status


def test_tls_serves_past_half_finished_handshakes(config, certificates, monkeypatch):
    monkeypatch.setattr(listener, "POOL_SIZE", 8)
    with serving(web_config=config(TLS)) as server, contextlib.ExitStack() as stack:
        for _ in range(30):
            stack.enter_context(connect(server)).sendall(b"\x16\x03\x01")
        assert server.url.startswith("https://")
        for headers in {}, {"Connection": "close"}:
            assert (
                get(server, headers=headers, tls=trusting(certificates)).body == FakeBackend().text
            )
        assert get(server).body == b"this port speaks HTTPS\n"


def test_client_certificates(config, certificates):
    with serving(web_config=config(MUTUAL + "  client_allowed_sans: [scraper.test]\n")) as server:
        assert get(server, tls=trusting(certificates, identity="scraper")).status == 200
        for identity in None, "server", "other":  # none, from no known CA, of another name
            with pytest.raises(OSError):
                get(server, tls=trusting(certificates, identity=identity))


def test_versions_and_ciphers(config, certificates):
    old = trusting(certificates)
    old.maximum_version = ssl.TLSVersion.TLSv1_2
    path = config(TLS + "  cipher_suites: [TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256]\n")
    with serving(web_config=path) as server, contextlib.closing(client(server, old)) as connection:
        ask(connection)
        assert connection.sock.cipher()[0] == "ECDHE-ECDSA-AES128-GCM-SHA256"
        config(TLS + "  min_version: TLS13\n")
        with pytest.raises(OSError):
            get(server, tls=old)
        with pytest.raises(OSError):  # nor does the old connection live on
            ask(connection)


def test_certificates_rotate_without_a_restart(config, tmp_path):
    with serving(web_config=config(TLS)) as server:
        for suffix in "crt", "key":
            shutil.copy(tmp_path / f"other.{suffix}", tmp_path / f"server.{suffix}")
        assert get(server, tls=trusting(tmp_path, "other")).status == 200


def test_basic_auth_guards_every_route(config):
    headers = "http_server_config: {http2: false, headers: {X-Frame-Options: deny}}\n"
    with serving(web_config=config(USERS + headers)) as server:
        for path in "/", "/metrics", "/healthz", "/api/v1/status":
            response = get(server, path)
            assert (response.status, response.headers["X-Frame-Options"]) == (401, "deny")
            assert response.headers["WWW-Authenticate"].startswith("Basic")
        for _ in "before the password is known", "and after":
            for wrong in b"prom:wrong", b"nobody:right", b"prom:" + b"x" * 99, b"prom:right\0":
                assert status_with(server, wrong) == 401
            assert status_with(server, b"prom:right") == 200


@pytest.mark.parametrize("broken", ["", "basic_auth_users: [", "rate_limit: {}\n" + USERS])
def test_a_bad_edit_keeps_basic_auth_on(config, broken):
    with serving(web_config=config(USERS)) as server, capture_logs() as logs:
        config(broken)
        assert (get(server).status, status_with(server, b"prom:right")) == (401, 200)
    assert [entry["event"] for entry in logs] == ["kept the old web config"]


@pytest.mark.parametrize(("open_probes", "of_probes"), [(False, 401), (True, 200)])
def test_only_the_probes_can_do_without_a_password(config, open_probes, of_probes):
    with serving(web_config=config(USERS), open_probes=open_probes) as server:
        for path in "/healthz", "/health", "/readyz":
            assert get(server, path).status == of_probes
        for path in "/", "/metrics", "/api/v1/status":
            assert get(server, path).status == 401


def test_a_changed_password_ends_the_old_one(config):
    with serving(web_config=config(USERS)) as server:
        assert status_with(server, b"prom:right") == 200
        config(f"basic_auth_users: {{prom: {bcrypt.hashpw(b'new', bcrypt.gensalt(4)).decode()}}}")
        assert (status_with(server, b"prom:right"), status_with(server, b"prom:new")) == (401, 200)


@pytest.mark.parametrize("scraper", ["the same host", "another host"])
def test_wrong_passwords_do_not_queue_before_the_right_one(monkeypatch, scraper):
    checked, started, go = [], threading.Event(), threading.Event()

    def check(password, _):
        checked.append(password)
        started.set()
        go.wait(20)
        return password == b"right"

    monkeypatch.setattr(bcrypt, "checkpw", check)
    passwords = Passwords({"prom": HASH})

    def verify(credentials, host="the same host"):
        return asyncio.create_task(passwords.verify(basic(credentials), host, 20))

    async def flood():
        wrong = [verify(b"prom:first")]
        await asyncio.to_thread(started.wait, 20)
        wrong += [verify(b"prom:%d" % n) for n in range(200)]
        right = verify(b"prom:right", scraper)
        if scraper == "another host":
            wrong.append(verify(b"prom:later"))
        await asyncio.sleep(0)
        go.set()
        return await right, set(await asyncio.gather(*wrong))

    assert asyncio.run(flood()) == (True, {False})
    assert checked == [b"first", b"right"]


def test_a_password_that_waits_too_long_gets_a_503(config, monkeypatch):
    go = threading.Event()
    monkeypatch.setattr(bcrypt, "checkpw", lambda *_: go.wait(20))
    monkeypatch.setattr(http_server, "REQUEST_SECONDS", 0.3)
    with serving(web_config=config(USERS)) as server:
        assert status_with(server, b"prom:right") == 503
        go.set()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("rate_limit: {burst: 1}", "rate_limit is not supported"),
        ("http_server_config: {http2: true}", "http2 is not supported"),
        ("http_server_config: {headers: {Server: x}}", "headers.Server is not supported"),
        ('http_server_config: {headers: {X-Frame-Options: "a\\nb: c"}}', "one line of text"),
        (TLS + "  curve_preferences: [X25519]", "curve_preferences is not supported"),
        (TLS + "  min_version: TLS10", "TLS10 is not supported"),
        (TLS + "  min_version: TLS13\n  max_version: TLS12", "above max_version"),
        (TLS + "  cipher_suites: x", "must be a list"),
        (TLS + "  client_auth_type: RequireAnyClientCert", "RequireAnyClientCert is not supp"),
        (TLS + "  client_ca_file: clients.crt", "need each other"),
        (TLS + "  client_allowed_sans: [a]", "needs client_auth_type"),
        (MUTUAL.replace("clients.crt", "web.yml"), "holds no PEM certificate"),
        (TLS.replace("server.key", "other.key"), "not a PEM certificate and its key"),
        (TLS.replace("server.key", "gone.key"), "cannot read .*gone.key"),
        ("tls_server_config: {cert_file: server.crt}", "needs cert_file and key_file"),
        ("tls_server_config: {cert_file: '', key_file: }", "needs cert_file and key_file"),
        ("basic_auth_users: {prom: secret}", "prom is not a bcrypt hash"),
        ("basic_auth_users: {prom: }", "prom is not a bcrypt hash"),
        (USERS + USERS, "given twice"),
        ("a:\n\tb: secret", "line 2 is not valid YAML"),
        ("- a", "must hold keys and values"),
        pytest.param("#" * 70000, "64 KiB at most", id="large"),
        pytest.param("- " * 3000, "not YAML", id="deep"),
    ],
)
def test_a_bad_or_unsupported_config_is_refused(config, text, complaint):
    with pytest.raises(UserError, match=complaint) as error:
        WebConfig(config(text))
    assert "\n" not in str(error.value) and "secret" not in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(encoding):
    text = TLS + USERS
    assert parse(text.replace("\n", "\r\n").encode(encoding)) == parse(text.encode())


WORDS = ["basic_auth_users", "tls_server_config", "cert_file", "cipher_suites", "a", "~", "\xff"]
MARKS = [": ", ":\n  ", "\n", "- ", "[", "]", "{", "}", "&x ", "*x", "!!", "? ", '"\\U', "<<"]


@given(st.lists(st.sampled_from(WORDS + MARKS), max_size=12))
def test_any_text_is_a_config_or_one_line_of_complaint(words):
    try:
        sections = parse("".join(words).encode())
    except ValueError as error:
        assert "\n" not in str(error)
    else:
        assert sections.keys() <= {"basic_auth_users", "tls_server_config"}


@given(st.text() | st.binary().map(basic))
def test_no_stray_header_is_a_password(header):
    assert asyncio.run(Passwords({"prom": HASH}).verify(header, "host", 20)) is False


@pytest.mark.parametrize(
    ("text", "identity", "authenticated"),
    [
        (TLS, "scraper", False),
        (TLS + USERS, None, True),
        (MUTUAL, "scraper", True),
        (MUTUAL.replace("RequireAndVerifyClientCert", "VerifyClientCertIfGiven"), "scraper", True),
        (MUTUAL.replace("RequireAndVerifyClientCert", "VerifyClientCertIfGiven"), None, False),
    ],
    ids=["tls", "password", "required", "optional", "not-given"],
)
def test_only_a_checked_password_or_certificate_authenticates(
    config, certificates, text, identity, authenticated
):
    seen, headers = [], {"Authorization": basic(b"prom:right")}
    with serving(web_config=config(text), view_of=lambda *client: seen.append(client[2])) as server:
        assert (
            get(server, headers=headers, tls=trusting(certificates, identity=identity)).status
            == 200
        )
    assert seen == [authenticated]
