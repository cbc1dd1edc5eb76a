"""Every kind of finding through a pause, a reload and a restart, on made-up readings."""

import json
from dataclasses import replace

import pytest

from gpumond.daemon.accounts import Accounting
from gpumond.daemon.state import State, from_json, to_json
from gpumond.detect.thresholds import Thresholds
from gpumond.model.finding import Unchecked
from gpumond.model.gpu import Card, Gpu, Link, Process
from gpumond.model.job import Allocation, Hold, Job, Owner
from gpumond.model.snapshot import Frame
from gpumond.wording.evidence import describe

T0 = 1.8e9
THRESHOLDS = Thresholds(hang_after=120, idle_after=200, error_memory=200)
CARDS = [Card(i, f"GPU-{i}", "H100 NVL", pci_bus_id=f"0000:0{i}:00.0") for i in range(2)]
JOB = Job("7", tuple(Hold(card.key) for card in CARDS), source="scontrol")
OWNERS = {1: Owner("python", "ada", "7"), 2: Owner("miner", "bob")}
WORKING = {
    "utilization_ratio": 0.98,
    "memory_activity_ratio": 0.5,
    "power_watts": 600,
    "power_limit_watts": 700,
    "memory_used_bytes": 2**35,
    "row_remap_pending": 0,
    "ecc_corrected_errors_total": 0,
    "fabric_state": 3,
    "pcie_link_generation": 5,
    "pcie_link_lanes": 16,
    "pcie_link_max_lanes": 16,
}
SPINNING = {"utilization_ratio": 1, "memory_activity_ratio": 0, "power_watts": 130}
EMPTY = SPINNING | {"utilization_ratio": 0, "power_watts": 75, "memory_used_bytes": 0}
HALF = {"utilization_ratio": 1, "memory_activity_ratio": 0.25, "power_watts": 365}
MEASURED = HALF | {
    "sampled_power_watts": 365,
    "sampled_peak_watts": 600,
    "trough_power_watts": 130,
    "plateau_power_watts": 600,
    "peak_power_watts": 600,
    "sm_activity_ratio": 0.5,
    "step_seconds": 0.5,
}


def values(gpu, **more):
    return gpu._replace(values=gpu.values | more)


def on_1(**more):
    return lambda gpu: values(gpu, **more) if gpu.card.index else gpu


def link_down(gpu):
    return gpu._replace(links=(gpu.links[0], Link(1, "down")))


def link_errors(gpu):
    return gpu._replace(links=(gpu.links[0]._replace(errors={"crc": gpu.read_at}), gpu.links[1]))


def flood(gpu):
    return on_1(ecc_corrected_errors_total=1000 * (gpu.read_at - T0))(gpu)


def stall(gpu):
    return values(gpu, **HALF | {"utilization_ratio": 0.5 if gpu.card.index else 1})


def stray(gpu):
    return gpu._replace(processes=(Process(1), Process(2))) if gpu.card.index else gpu


# By kind or cause: the fault, and the seconds of healthy readings within which it must end.
CASES = {
    "thermal": (on_1(clock_reasons=0x20), 30),
    "remap_pending": (on_1(row_remap_pending=1), 2),
    "fabric_down": (on_1(fabric_state=1), 2),
    "pcie_link": (on_1(pcie_link_lanes=4), 2),
    "ecc_rate": (flood, 2),
    "lost": (lambda gpu: Gpu(gpu.card, fault="lost") if gpu.card.index else gpu, 2),
    "link_down": (link_down, 2),
    "link_errors": (link_errors, 220),
    "impossible_value": (lambda gpu: gpu._replace(rejected=("x",) * gpu.card.index), 30),
    "stray_process": (stray, 2),
    "hang": (lambda gpu: values(gpu, **SPINNING), 12),
    "idle_allocation": (on_1(**EMPTY), 12),
    "power_util_mismatch": (stall, 70),
    "waiting": (lambda gpu: values(gpu, **MEASURED), 70),
}


class Node:
    def __init__(self, name):
        self.accounting, self.now, self.name = Accounting(THRESHOLDS), T0, name
        self.allocation = Allocation((JOB,), OWNERS, "slurm", complete=True)
        self.ended = []
        self.run(80)
        self.finding = self.run(240, CASES[name][0])[-1]
        assert self.finding

    def run(self, seconds, fault=lambda gpu: gpu, unread=None):
        """Returns the finding, or None, at each poll."""
        found = []
        for _ in range(seconds // 2):
            self.now += 2
            gpus = tuple(Gpu(card) if unread else fault(self.gpu(card)) for card in CARDS)
            verdict, _ = self.accounting.step(Frame(self.now, gpus, self.allocation), unread)
            assert not any(verdict.failures.values()), verdict.unchecked
            own = [one for one in verdict.findings if self.name in (one.kind, one.cause)]
            assert len(own) <= 1
            found.append(own[0] if own else None)
            self.verdict = verdict
            self.ended += [one for one in verdict.ended if self.name in (one.kind, one.cause)]
        return found

    def gpu(self, card):
        far = CARDS[1 - card.index].pci_bus_id
        links = tuple(Link(number, "up", remote_bus_id=far) for number in range(2))
        return Gpu(card, WORKING, self.now, processes=(Process(1),), links=links)

    def pause(self):
        return self.run(300, unread=Unchecked("paused"))

    def reload(self):
        self.accounting.set_thresholds(replace(THRESHOLDS, boot_grace=0))
        return []

    def restart(self):
        text = json.dumps(to_json(State(findings=self.accounting.detector.sightings())))
        self.accounting, self.now = Accounting(THRESHOLDS), self.now + 30
        self.accounting.carry(from_json(json.loads(text), 0).findings)
        return self.run(4, unread=Unchecked("no_driver"))

    def restart_in_a_pause(self):
        return self.pause() + self.restart()


BREAKS = Node.pause, Node.reload, Node.restart, Node.restart_in_a_pause


def identity(finding):
    return finding and (finding.start, finding.raised, finding.suspects, finding.severity)


@pytest.mark.slow
@pytest.mark.parametrize("interrupt", BREAKS)
@pytest.mark.parametrize("name", CASES)
def test_a_finding_that_still_holds_never_leaves_and_ends_once(name, interrupt):
    node = Node(name)
    kinds = {one.kind for one in node.verdict.findings}
    seen = interrupt(node)
    for _ in range(26):
        seen += node.run(10, CASES[name][0])
        assert {one.kind for one in node.verdict.findings} == kinds
    assert set(map(identity, seen)) == {identity(node.finding)}
    assert not node.ended
    assert node.run(300)[-1] is None
    assert list(map(identity, node.ended)) == [identity(node.finding)]


@pytest.mark.parametrize("interrupt", [Node.pause, Node.restart])
@pytest.mark.parametrize("name", CASES)
def test_a_finding_that_is_over_ends_promptly(name, interrupt):
    node = Node(name)
    assert all(interrupt(node))
    assert node.run(CASES[name][1])[-1] is None
    assert list(map(identity, node.ended)) == [identity(node.finding)]


def test_a_hang_says_how_long_it_has_lasted_in_all():
    node = Node("hang")
    node.pause()
    for seconds in 20, 200:  # before and after it is proven again
        hang = node.run(seconds, CASES["hang"][0])[-1]
        assert hang.evidence.seconds == pytest.approx(node.now - hang.start, abs=12), describe(hang)
        assert not {one.reason for one in node.verdict.unchecked} & {"spinning"}


@pytest.mark.parametrize("jobs", [(), (JOB._replace(run="2"),)], ids=["ended", "requeued"])
def test_a_jobs_finding_ends_with_the_job_even_in_a_pause(jobs):
    node = Node("hang")
    node.pause()
    node.allocation = node.allocation._replace(jobs=jobs)
    assert node.run(2, unread=Unchecked("paused")) == [None]


def test_gpus_that_fell_idle_at_different_times_keep_their_own_starts():
    def idle():
        return {(one.gpus, one.start) for one in node.verdict.findings}

    node = Node("idle_allocation")
    node.name = "both"
    node.run(240, lambda gpu: values(gpu, **EMPTY))
    before = idle()
    node.restart()
    node.run(240, lambda gpu: values(gpu, **EMPTY))
    assert len(before) == 2 and idle() == before


def test_a_reload_that_asks_for_longer_ends_a_hang():
    node = Node("hang")
    node.accounting.set_thresholds(replace(THRESHOLDS, hang_after=3600))
    assert node.run(2, CASES["hang"][0]) == [None]
    assert len(node.ended) == 1


def test_a_file_that_has_only_accounts_gives_their_lasting_findings():
    node = Node("hang")
    data = to_json(State(accounts=node.accounting.ledger.accounts()))
    del data["findings"], data["jobs"][0]["findings"][0]["facts"]
    node.accounting = Accounting(THRESHOLDS)
    node.accounting.carry(from_json(data, 0).findings)
    assert set(map(identity, node.run(200, CASES["hang"][0]))) == {identity(node.finding)}
