"""InfiniBand and RoCE ports, from a made-up sysfs to findings, metrics and the state file."""

import json
import threading

import pytest

from gpumond.daemon.config import Config, HostSettings
from gpumond.daemon.network import Network
from gpumond.daemon.state import State, from_json, to_json
from gpumond.detect.hardware.settings import Expectations
from gpumond.detect.thresholds import Thresholds
from gpumond.host import ports as reader
from gpumond.model.evidence import Load, SharedWait
from gpumond.model.finding import Finding, Verdict
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation, Hold, Job, Usage
from gpumond.model.snapshot import Frame
from gpumond.wording.evidence import describe
from gpumond.wording.next_steps import next_step
from gpumond.wording.unchecked import sentence
from tests.support.daemon import Daemon, gpumond, wait_for
from tests.support.standin import StandIn
from tests.support.sysfs import DOWN, UP, Sysfs, link, write

GPUS = tuple(Gpu(Card(n, f"GPU-{n}", pci_bus_id=f"00000000:{0x1A + n:02X}:00.0")) for n in range(4))


class Node(Sysfs):
    def __init__(self, root):
        super().__init__(root)
        self.network, self.now, self.uptime, self.expected, self.usage = Network(()), 0, 1e6, 0, []

    def look(self, seconds=10, stuck=0):
        """Each finding's port, or None, with its cause."""
        self.now += seconds
        host, expect = HostSettings(str(self.root)), Expectations(ports=self.expected)
        jobs = Allocation(tuple(one.job for one in self.usage))
        frame = Frame(self.now, GPUS, jobs, uptime=self.uptime)
        config = Config(host=host, expect=expect, detect=Thresholds())
        self.network.update(frame, config, self.usage)
        wait_for(lambda: sum(one.name == "ports" for one in threading.enumerate()) <= stuck)
        self.network.update(frame, config, self.usage)
        assert not self.network.failures
        self.verdict = self.network.check.add_to(Verdict())
        return {getattr(f.evidence, "port", None): f.cause for f in self.verdict.findings}

    def said(self):
        return " ".join(map(describe, self.verdict.findings))

    def restart(self):
        saved = to_json(State(ports=tuple(self.network.check.known.values())))
        self.network = Network(from_json(json.loads(json.dumps(saved)), 0).ports)

    def run(self, job, gpu, spans_nodes):
        self.usage.append(Usage(Job(job, (Hold(f"GPU-{gpu}"),), spans_nodes=spans_nodes), self.now))

    def waiting(self, job):
        evidence = SharedWait(90, Load(1, 200))
        own = Finding("waiting", "warning", (GPUS[0].card,), (), 0, 0, evidence, None, job, 0.6)
        return self.network.check.add_to(Verdict(findings=(own,))).findings[0]


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path / "sys")


def test_a_healthy_node_with_every_oddity_is_quiet(node):
    node.add("spare", 0, DOWN, 10)
    node.add("storage", 1, gbps=200, board="MT_0000000892")
    node.add("same_card_far_away", 9, gbps=100)
    node.add("management", 2, gbps=25, layer="Ethernet")
    node.add("virtual", 3, gbps=100)
    link(node.adapter("virtual") / "device/physfn", node.root)
    node.count("mlx5_0", link_downed=17, symbol_error=9000, port_xmit_data=10**12)
    node.count("mlx5_1", link_downed="N/A (no PMA)", symbol_error="N/A (no PMA)")
    assert node.look() == {}
    node.count("mlx5_0", link_downed=2, symbol_error=400)  # a reset
    node.count("mlx5_2", symbol_error=3, port_xmit_discards=5000, port_xmit_wait=10**9)
    node.count("spare", link_downed=9, symbol_error=900)
    node.set("virtual", state=DOWN)
    assert node.look() == {}
    assert [one.detail for one in node.verdict.unchecked] == ["link_downed of mlx5_1"]


@pytest.mark.parametrize("first", ["state", "counter"])
def test_one_fall_counts_once_whichever_shows_it_first(node, first):
    steps = [lambda: node.set("mlx5_0", state=DOWN), lambda: node.count("mlx5_0", link_downed=1)]
    for step in steps if first == "state" else reversed(steps):
        node.look()
        step()
    node.look()
    node.set("mlx5_0", state=UP)
    assert node.look() == {"mlx5_0": "port_bounced"}


def test_a_port_that_cannot_be_read_is_not_called_missing(node):
    node.expected = 4
    node.set("mlx5_0", state="")
    assert node.look() == {"mlx5_0": "port_unreadable"}


def test_flaps_between_two_reads_are_counted_and_outlast_a_restart(node):
    node.look()
    node.count("mlx5_3", link_downed=1, symbol_error=5000)
    assert node.look() == {"mlx5_3": "port_bounced"}
    assert node.verdict.findings[0].severity == "info"
    node.count("mlx5_3", link_downed=4)
    node.look()
    node.restart()
    assert node.look() == {"mlx5_3": "port_flapping"}
    assert node.said() == "Port mlx5_3 went down 4 times within 15 min. It serves GPU 3."
    assert node.look(900) == {}


def test_a_port_that_is_down_is_known_until_it_is_cleared(node):
    node.look()
    node.count("mlx5_1", link_downed=1, port_xmit_data=10**12)
    node.set("mlx5_1", state=DOWN, rate="10 Gb/sec (4X SDR)")
    assert node.look() == {"mlx5_1": "port_down"}
    node.restart()
    assert node.look(3600) == {"mlx5_1": "port_down"}
    assert node.verdict.findings[0].start == 20
    assert "`gpumond clear -i mlx5_1`" in next_step(node.verdict.findings[0])
    node.network.check.clear("mlx5_1")
    node.restart()
    assert node.look() == {}


@pytest.mark.parametrize(
    ("counters", "said"),
    [
        ({"symbol_error": 150}, "150 errors"),
        ({"symbol_error": 65535}, "65535 errors"),
        ({"link_error_recovery": 3}, "3 link recovery events"),
    ],
)
def test_errors(node, counters, said):
    node.look()
    node.count("mlx5_0", **counters)
    assert node.look() == {"mlx5_0": "port_errors"} and said in node.said()


def test_a_port_is_slow_beside_its_peers_or_its_past(node):
    node.set("mlx5_2", rate="200 Gb/sec (2X NDR)")
    node.add("storage", 9, gbps=200, board="other")
    assert node.look() == {"mlx5_2": "port_slow"}
    assert node.said() == "Port mlx5_2 runs at 200 Gb/s, where 400 is expected. It serves GPU 2."
    node.set("mlx5_2", rate="400 Gb/sec (4X NDR)")
    node.set("storage", rate="2.5 Gb/sec (1X SDR)")
    assert node.look() == {"storage": "port_slow"} and not node.verdict.findings[0].gpus


def test_a_saturated_counter_is_told_and_the_carrier_stands_in(node):
    node.count("mlx5_0", link_downed=255)
    write(interface := node.adapter("mlx5_0") / "device/net/ib0", dev_port=0, carrier_changes=1)
    assert node.look() == {}
    assert "link_downed of mlx5_0" in sentence(node.verdict.unchecked[0])
    write(interface, carrier_changes=7)
    assert node.look() == {"mlx5_0": "port_flapping"} and "3 times" in node.said()


def test_the_members_of_a_roce_bond(node):
    node.add("mlx5_bond_0", 9, gbps=100, layer="Ethernet")
    write(node.adapter("mlx5_bond_0") / "ports/1/gid_attrs/ndevs", **{"0": "bond0"})
    net = node.root / "class/net"
    write(net / "bond0/bonding")
    write(net / "bond0", speed=200_000)
    for name in "eth0", "eth1":
        write(net / name, carrier_down_count=1)
        write(net / name / "statistics", rx_crc_errors=7)
        link(net / f"bond0/lower_{name}", net / name)
    assert node.look() == {}
    write(net / "eth0/statistics", rx_crc_errors=700)
    assert node.look() == {"mlx5_bond_0": "port_errors"}
    write(net / "bond0", speed=100_000)
    assert node.look() == {"mlx5_bond_0": "port_slow"}
    write(net / "eth1", carrier_down_count=3)
    assert node.look() == {"mlx5_bond_0": "port_flapping"}


def test_an_adapter_that_vanishes_is_down_unless_it_was_renamed(node):
    node.look()
    node.adapter("mlx5_0").rename(node.adapter("ibp64s0"))
    node.adapter("mlx5_1").unlink()
    assert node.look() == {"mlx5_1": "port_down"} and "no longer listed" in node.said()


def test_expected_ports_count_once_the_node_has_booted(node):
    node.set("mlx5_2", state="2: INIT")
    node.expected, node.uptime = 4, 30
    assert node.look() == {} and node.verdict.unchecked[0].reason == "ports_training"
    node.count("mlx5_0", link_downed=2)
    node.look()
    node.uptime = 1000
    assert node.look() == {None: "ports_missing"}
    assert "3 of the 4 expected; not active: mlx5_2." in node.said()
    node.set("mlx5_2", state=UP)
    assert node.look() == {}


def test_a_stuck_adapter_costs_one_thread_and_only_its_own_readings(node, monkeypatch):
    node.look()
    free, read, calls = threading.Event(), reader.read_line, []

    def stuck(path):
        if "mlx5_0" in path:
            calls.append(path)
            free.wait()
        return read(path)

    monkeypatch.setattr(reader, "read_line", stuck)
    node.set("mlx5_3", state=DOWN)
    try:
        node.look(stuck=1)
        wait_for(lambda: calls)
        for _ in range(4):
            found = node.look(stuck=1)
        assert found == {"mlx5_0": "port_unreadable", "mlx5_3": "port_down"} and len(calls) == 1
        assert [one.up for one in node.network.check.statuses] == [None, True, True, False]
    finally:
        free.set()
    node.look()
    assert node.look() == {"mlx5_3": "port_down"}


def test_only_a_job_that_depends_on_the_port_is_tied_to_it(node):
    node.look()
    for job in ("near", 3, True), ("far", 2, True), ("alone", 3, False), ("unknown", 3, None):
        node.run(*job)
    node.look()
    node.count("mlx5_3", link_downed=4)
    node.look()
    node.run("later", 3, True)
    node.look()

    def blamed():
        return {one.job.id for one in node.usage if node.waiting(one.job.id).cause == "port"}

    assert blamed() == {"near"}
    assert describe(node.waiting("near")).endswith("Port mlx5_3 went down 4 times.")
    assert "not your program" in next_step(node.waiting("near"), owner=True)
    node.count("mlx5_3", port_xmit_data=10**10)
    node.look()
    assert blamed() == {"near", "unknown"}
    last = node.waiting("near")._replace(ports=(), cause=None, end=node.now)
    node.usage.clear()
    node.now += 10
    node.network.update(Frame(node.now, GPUS), Config(host=HostSettings(str(node.root))), ())
    assert node.network.check.add_to(Verdict(ended=(last,))).ended[0].cause == "port"


@pytest.mark.slow
def test_check_and_clear_with_and_without_a_daemon(node, tmp_path):
    env = StandIn(tmp_path, gpus=4, links=0).env
    env |= {"GPUMOND_HOST_SYSFS": str(node.root), "GPUMOND_DETECT_BOOT_GRACE": "0"}
    with Daemon(tmp_path, env=env) as daemon:
        wait_for(lambda: daemon.value("gpumond_port_up", port="mlx5_1") == 1)
    node.set("mlx5_1", state=DOWN)
    done = daemon.command("check", env=env)
    assert done.returncode == 2 and "network_fault: Port mlx5_1 is down" in done.stdout
    with Daemon(tmp_path, env=env) as daemon:
        wait_for(lambda: daemon.value("gpumond_port_fault", port="mlx5_1", cause="port_down"))
        assert "Port mlx5_1" in daemon.command("clear", "-i", "mlx5_1").stdout
        assert daemon.status()["findings"] == []
    assert daemon.command("check", env=env).returncode == 0
    node.count("mlx5_1", link_downed=1, port_xmit_data=10**12)
    assert gpumond("check", "--state-dir", tmp_path / "none", env=env).returncode == 2
    done = gpumond("run", "--host.sysfs", tmp_path / "typo")
    assert done.returncode == 2 and "expected a folder" in done.stderr
