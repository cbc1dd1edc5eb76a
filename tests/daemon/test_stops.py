"""What a node says of a job whose GPUs have stopped, from a made-up /proc and cgroups."""

import os
import time

import pytest

from gpumond.daemon import host, state_dir
from gpumond.jobs.settings import SlurmSettings
from gpumond.model.finding import Finding, Verdict
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation, Hold, Job
from gpumond.model.snapshot import Frame
from tests.support.slurm_node import write

MIB = 2**20
CARDS = Card(0, "GPU-0"), Card(1, "GPU-1")
JOB = Job("7", tuple(Hold(card.key) for card in CARDS), source="scontrol")
V1, V2 = "freezer/slurm/uid_1/job_7", "slurmstepd.scope/job_7"


class Node:
    def __init__(self, root, cgroup):
        self.proc, self.root, self.cgroup, self.now = root / "proc", root, root / cgroup, 1000
        self.watch = host.HostWatch(SlurmSettings(procfs=str(self.proc)))
        write(self.cgroup / "step_0/user/task_0/cgroup.procs", "50\n")
        self.show()

    def show(self, thread="S", dirty=4096, writeback=0, cache=0, written=0, sent=0, looped=0):
        for tid, state in (50, "R"), (51, thread):
            write(self.proc / f"50/task/{tid}/stat", f"{tid} (a) D) {state} {'1 ' * 30}")
        rows = (f"{name}: {'5 ' * 8}{n} 0 0\n" for name, n in (("lo", looped), ("eth0", sent)))
        write(self.proc / "net/dev", "".join(rows))
        write(self.cgroup / "io.stat", f"8:0 rbytes=5 wbytes={written} rios=1\n")
        if str(self.cgroup).endswith(V1):
            path = self.root / V1.replace("freezer", "memory")
            names = "total_dirty", "total_writeback", "total_cache", "total_rss"
        else:
            path, names = self.cgroup, ("file_dirty", "file_writeback", "file", "anon")
        sizes = zip(names, (dirty, writeback, cache, MIB), strict=True)
        self.memory = write(path / "memory.stat", "".join(f"{k} {v}\n" for k, v in sizes))

    def tick(self, seconds=10, states=("waiting", "idle"), kind="hang", job=JOB, read=True):
        self.now += seconds
        gpus = Gpu(CARDS[0], read_at=self.now), Gpu(CARDS[1], read_at=self.now if read else None)
        finding = Finding(kind, "critical", CARDS, CARDS, 0, 900, None, job_id="7")
        by_key = dict(zip((card.key for card in CARDS), states, strict=True))
        verdict = Verdict(by_key, findings=(finding,) if kind else (), buckets=(None,))
        frame = Frame(self.now, gpus, Allocation((job,), cgroups={"7": (str(self.cgroup),)}))
        return next(iter(self.watch.add_to(frame, verdict).stops.values()), None)


@pytest.fixture(params=[V1, V2])
def node(tmp_path, monkeypatch, request):
    monkeypatch.setattr(host, "WAIT_SECONDS", 30)
    monkeypatch.setattr(state_dir, "STACKS", tmp_path / "stacks")
    node = Node(tmp_path, request.param)
    assert node.tick() == (1010, 1010, 1010, None, None)
    return node


@pytest.mark.parametrize(
    ("shown", "sign"),
    [
        ({"thread": "D"}, "disk_sleep"),
        ({"dirty": 2 * MIB}, "dirty_pages"),
        ({"writeback": 2 * MIB}, "dirty_pages"),
        ({"written": 20 * MIB}, "disk_writes"),
        ({"cache": 20 * MIB}, "memory_growth"),
        ({"sent": 20 * MIB}, "network"),
        ({"written": MIB, "cache": MIB, "sent": MIB, "looped": 99 * MIB}, None),
    ],
)
def test_each_sign_of_writing_ends_the_quiet_and_logging_does_not(node, shown, sign):
    node.show(**shown)
    assert node.tick()[:4] == (1010, 1020, 1020 if sign else 1010, sign)
    node.show()
    assert node.tick()[:4] == (1010, 1030, 1020 if sign else 1010, sign)


@pytest.mark.parametrize("hidden", ["50", "net"])
def test_what_cannot_be_read_is_not_quiet(node, hidden):
    (node.proc / hidden).rename(node.root / "hidden")
    assert node.tick()[2:4] == (1020, "unknown")


def test_without_a_memory_cgroup_the_nodes_dirty_pages_count(node):
    node.memory.unlink()
    assert node.tick().sign == "unknown"
    write(node.proc / "meminfo", "Dirty:      24 kB\nWriteback:   1000 kB\n")
    assert node.tick().sign == "dirty_pages"


@pytest.mark.parametrize(
    "doubt",
    [
        {"states": ("waiting", "working")},
        {"states": ("waiting", "unknown")},
        {"kind": "waiting"},
        {"read": False},
        {"job": JOB._replace(suspended=True)},
        {"job": JOB._replace(source="launcher")},
    ],
)
def test_work_or_doubt_starts_the_stop_again(node, doubt):
    assert node.tick(**doubt) is None
    assert node.tick().since == 1030


def test_so_do_a_gap_and_a_requeue(node):
    assert node.tick(60).since == 1070
    assert node.tick(job=JOB._replace(run="2")).since == 1080


def test_idle_gpus_have_stopped_and_mig_instances_only_by_their_finding(node):
    assert node.tick(states=("idle", "idle"), kind="throttled").since == 1010
    split = JOB._replace(holds=tuple(Hold(card.key, f"MIG-{card.index}") for card in CARDS))
    facts = {"states": ("unknown", "unknown"), "kind": "idle_allocation"}
    assert node.tick(job=split, **facts)
    assert not node.tick(job=split, states=("idle", "idle"), kind="throttled")
    assert not node.tick(job=split._replace(holds=(*split.holds, Hold("GPU-0", "MIG-9"))), **facts)


def test_a_brief_rest_costs_no_reads(node):
    node.tick(states=("working", "working"))
    stops = [node.tick(30, states=("idle", "idle"), kind=None) for _ in range(3)]
    assert stops == [None, None, (1050, 1110, 1110, None, None)]


def test_stacks_are_pending_until_the_unit_has_a_file_of_this_hang(node):
    state_dir.STACKS.mkdir()
    assert node.tick().stacks == "pending"
    (file := write(state_dir.STACKS / "7.json")).chmod(0o640)
    assert node.tick().stacks == "saved"
    file.chmod(0o644)
    assert node.tick().stacks == "failed"
    os.utime(file, (0, time.time() - 500))
    assert node.tick().stacks == "pending"
