"""Who sees the names of users, accounts and processes."""

import contextlib
import gzip
import json
import os
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
import structlog
from structlog.testing import capture_logs

from gpumond.daemon import access as access_module
from gpumond.daemon import state_dir
from gpumond.daemon.access import MAX_LOGGED, Access
from gpumond.daemon.config import Config
from gpumond.export.names import ALL_NAMES, NO_NAMES, View
from gpumond.export.settings import MetricsSettings, WebSettings, networks
from gpumond.health.doctor.names import examine_names
from gpumond.health.node_status import NodeStatus
from gpumond.host.sockets import peer_uid
from gpumond.model.evidence import StrayProcess, Strays
from gpumond.model.finding import Finding
from tests.support.daemon import GPUMOND, Daemon, wait_for
from tests.support.pipeline import Rig, Store
from tests.support.slurm_node import ALICE, BOB, Node
from tests.support.web import get, read_all, serving

COMPAT = frozenset({"dcgm", "jobstats"})
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it changes user, or makes a network")


@pytest.fixture
def node(tmp_path, monkeypatch):
    with contextlib.closing(Node(tmp_path, monkeypatch)) as node:
        yield node


def access_on(node, trusted=""):
    config = Config(web=WebSettings(trusted_clients=networks(trusted)), slurm=node.settings())
    return Access(lambda: config, structlog.get_logger())


@pytest.mark.parametrize(
    ("trusted", "peer", "sees"),
    [
        ("", "127.0.0.1", True),
        ("", "::1", True),
        ("", "::ffff:127.0.0.9", True),
        ("", "192.0.2.7", False),
        ("", "::127.0.0.1", False),
        ("", "fe80::1%eth0", False),
        ("192.0.2.7", "::ffff:192.0.2.7", True),
        ("192.0.2.7", "192.0.2.70", False),
        ("::ffff:192.0.2.7", "192.0.2.7", True),
        ("::ffff:192.0.2.0/120", "192.0.2.255", True),
        ("::ffff:192.0.2.0/120", "192.0.3.0", False),
        ("192.0.2.0/24, 2001:db8::/64", "2001:db8::5", True),
        ("192.0.2.0/24, 2001:db8::/64", "2001:db8:1::5", False),
        ("0.0.0.0/0", "::5", False),
    ],
)
def test_names_go_to_loopback_and_to_trusted_or_authenticated_clients(node, trusted, peer, sees):
    access = access_on(node, trusted)
    assert access.over_http(None, peer, False) == (ALL_NAMES if sees else NO_NAMES)
    assert access.over_http(None, peer, True) == ALL_NAMES


@pytest.mark.parametrize(
    "entry", ["prom.example.org", "192.0.2.7:9090", "192.0.2.7/24", "::/129", "fe80::1%eth0", "*"]
)
def test_a_bad_entry_is_named(entry):
    with pytest.raises(ValueError, match="expected") as error:
        networks(f"198.51.100.1,{entry}")
    assert entry.removesuffix("/24") in str(error.value)


def test_the_log_tells_of_each_client_once_and_of_a_few_at_most(node):
    with capture_logs() as logs:
        access = access_on(node)
        for host in 1, 1, 1, *range(100):
            access.over_http(None, f"192.0.2.{host}", False)
    assert len({entry["client"] for entry in logs}) == len(logs) == MAX_LOGGED
    assert "web.trusted-clients" in logs[0]["fix"]


@pytest.mark.parametrize(
    ("conf", "private"),
    [("", False), ("PrivateData=usage", False), ("privatedata=Usage,Jobs", True), (None, True)],
)
def test_private_data_is_known_before_the_first_poll_and_assumed_if_unread(node, conf, private):
    node.install_slurm(conf or "").start(7, "gpu:1(IDX:0)")
    if conf is None:
        (node.root / "slurm.conf").unlink()
    assert access_on(node).jobs_are_private is node.settle().private is private


def test_a_local_client_of_an_unknown_user_gets_no_names(node, monkeypatch):
    access = access_on(node.install_slurm("PrivateData=jobs"))
    monkeypatch.setattr(access_module, "peer_uid", lambda sock: None)
    assert access.over_http(None, "127.0.0.1", False) == NO_NAMES


@contextlib.contextmanager
def acting_as(uid):
    before = os.geteuid()
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(before)


@pytest.mark.parametrize(
    ("listen", "connect"),
    [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("::ffff:127.0.0.1", "127.0.0.1")],
)
def test_the_kernel_names_a_peers_user_until_it_closes(listen, connect):
    def family(host):
        return socket.AF_INET6 if ":" in host else socket.AF_INET

    uid = os.geteuid() or ALICE
    with acting_as(uid):
        client = socket.socket(family(connect))
    with socket.create_server(
        (listen, 0), family=family(listen), dualstack_ipv6=":" in listen
    ) as s:
        client.connect((connect, s.getsockname()[1]))
        with s.accept()[0] as accepted:
            assert peer_uid(accepted) == uid
            client.close()
            assert peer_uid(accepted) is None


def store_of(snapshot, hide_users=False):
    config = Config(compat=COMPAT, metrics=MetricsSettings(hide_users=hide_users))
    return Store(snapshot, config, lambda: snapshot.frame.time)


@pytest.fixture(scope="module")
def shared():
    return Rig(Config(demo="shared")).store.snapshot


@pytest.mark.parametrize("path", ["/metrics", "/api/v1/status"])
@pytest.mark.parametrize(
    "headers", [{}, {"Accept-Encoding": "gzip"}, {"Accept": "application/openmetrics-text"}]
)
def test_clients_in_turn_get_all_names_or_just_what_hide_users_gives(shared, path, headers):
    def body(server):
        data = get(server, path, headers).body
        return gzip.decompress(data) if "Accept-Encoding" in headers else data

    views = iter([ALL_NAMES, NO_NAMES] * 2)
    with serving(store_of(shared), view_of=lambda *_: next(views)) as server:
        bodies = [body(server) for _ in range(4)]
    with serving(store_of(shared, hide_users=True), view_of=lambda *_: ALL_NAMES) as server:
        assert bodies[1] == bodies[3] == body(server)
    assert bodies[0] == bodies[2] and b"demo1" in bodies[0] and b"demo1" not in bodies[1]


def test_a_user_sees_the_evidence_on_their_own_processes_alone(shared):
    cards = (shared.frame.gpus[0].card,)
    strays = tuple(
        Finding("stray_process", "warning", cards, cards, 0, 0, Strays(processes), "no_job")
        for processes in [
            (StrayProcess(77, "mine.py", "demo1"),),
            (StrayProcess(78, "too.py", "demo1"), StrayProcess(79, "secret.py", "demo9")),
        ]
    )
    store = store_of(shared._replace(verdict=shared.verdict._replace(findings=strays)))
    text = store.local_status(View(uid=ALICE, user="demo1")).decode()
    assert "mine.py" in text and "secret" not in text and "demo9" not in text


def test_only_a_jobs_owner_sees_its_ranks():
    snapshot = Rig(Config(demo="hang")).store.snapshot
    job, store = snapshot.usage[0].job, store_of(snapshot)
    assert store.status(View(uid=job.uid, user=job.user))["findings"][0]["processes"]
    assert not store.status(View(uid=BOB, user="bob"))["findings"][0]["processes"]


@pytest.mark.parametrize(
    ("web", "level"),
    [
        (WebSettings(), "ok"),
        (WebSettings(":9466"), "limit"),
        (WebSettings(":9466", trusted_clients=networks("192.0.2.7")), "ok"),
    ],
)
def test_doctor_says_when_no_other_host_gets_names(node, web, level):
    [result] = examine_names(NodeStatus(None, "driver"), Config(web=web, slurm=node.settings()))
    assert result.level == level and "web.trusted-clients" in result.text


@pytest.mark.parametrize(
    ("web_config", "levels"),
    [
        (f"basic_auth_users: {{prometheus: $2b$04${'.' * 53}}}", ["ok", "ok"]),
        ("http_server_config: {http2: false}", ["limit", "limit"]),
        ("no such key: 1", ["limit"]),
    ],
)
def test_doctor_sees_no_limit_on_private_names_once_there_is_a_password(node, web_config, levels):
    node.install_slurm("PrivateData=jobs")
    (path := node.root / "web.yml").write_text(web_config)
    config = Config(web=WebSettings(":9466", path), slurm=node.settings())
    assert [one.level for one in examine_names(NodeStatus(None, "driver"), config)] == levels


@as_root
@pytest.mark.system
def test_under_private_data_each_local_user_sees_their_own_names(node, shared):
    def over_socket(uid):
        with acting_as(uid), socket.socket(socket.AF_UNIX) as sock:
            with state_dir.socket_address(daemon.state_dir) as address:
                sock.connect(address)
            sock.sendall(b"status")
            return read_all(sock).decode()

    def users_seen_by(uid):
        with acting_as(uid):
            texts = [daemon.get(path)[1] for path in ("/metrics", "/api/v1/status")]
        return [{user for user in uids if user in text} for text in (*texts, over_socket(uid))]

    uids = {usage.job.user: usage.job.uid for usage in shared.usage}
    node.install_slurm("PrivateData=jobs")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        textfile = Path(folder, "gpumond.prom")
        with Daemon(
            folder, "--demo=shared", "--compat=dcgm,jobstats", "--textfile", textfile
        ) as daemon:
            assert len(uids) > 1 and users_seen_by(0) == [set(uids)] * 3
            for user, uid in uids.items():
                assert users_seen_by(uid) == [{user}] * 3
            assert users_seen_by(BOB) == [set()] * 3
            wait_for(textfile.exists)
            text = textfile.read_text()
            assert "gpumond_gpu_job_info" in text and not any(user in text for user in uids)
            assert "only their own names" in " ".join(daemon.command("doctor").stdout.split())


@pytest.fixture
def hosts():
    """The commands that enter two new network namespaces, which one cable joins."""
    with contextlib.ExitStack() as stack:
        pids = []
        for _ in range(2):
            command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = stack.enter_context(subprocess.Popen(command, **pipes))
            assert holder.stdout.readline()
            pids.append(holder.pid)
        enter = [["nsenter", f"--net=/proc/{pid}/ns/net"] for pid in pids]
        cable = f"ip link add cable type veth peer name cable netns {pids[1]}"
        subprocess.run([*enter[0], *cable.split()], check=True)
        for n, host in enumerate(enter, 1):
            script = f"""ip link set lo up; ip link set cable up
                ip address add 192.0.2.{n}/24 dev cable
                ip address add 2001:db8::{n}/64 dev cable nodad"""
            subprocess.run([*host, "sh", "-ec", script], check=True)
        yield enter


@as_root
@pytest.mark.system
def test_another_host_gets_names_once_a_reload_trusts_it(hosts, tmp_path):
    def sees_names(host, address):
        command = [*host, "curl", "-sSfg", "--noproxy", "*", "-H", "X-Forwarded-For: 127.0.0.1"]
        metrics, status = (
            subprocess.check_output([*command, f"http://{address}:9466{path}"], text=True)
            for path in ("/metrics", "/api/v1/status")
        )
        assert "gpumond_gpu_job_info" in metrics and json.loads(status)["jobs"]
        assert ("demo1" in metrics) == ("demo1" in status)
        return "demo1" in metrics

    def reload(trusted, event):
        before = len(daemon.log(event))
        config.write_text(f"web.trusted-clients = {trusted}")
        daemon.process.send_signal(signal.SIGHUP)
        wait_for(lambda: len(daemon.log(event)) > before)
        return sees_names(other, "192.0.2.1"), sees_names(other, "[2001:db8::1]")

    (config := tmp_path / "config.toml").touch()
    own, other = hosts
    flags = "--demo=shared", "--web.listen-address=:9466", "--config", config
    with Daemon(tmp_path, *flags, command=[*own, *GPUMOND]) as daemon:
        assert sees_names(own, "127.0.0.1") and not sees_names(other, "192.0.2.1")
        assert "hidden from 192.0.2.2" in " ".join(daemon.command("doctor").stdout.split())
        assert [entry["client"] for entry in daemon.log("names are hidden")] == ["192.0.2.2"]
        assert reload(["192.0.2.2"], "configuration reloaded") == (True, False)
        assert reload(["prometheus"], "kept the old configuration") == (True, False)
        assert reload(["2001:db8::/64"], "configuration reloaded") == (False, True)
        assert not daemon.log("these settings take a restart")
