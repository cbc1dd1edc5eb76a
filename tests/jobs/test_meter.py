"""Each job's CPU time and memory, from made-up cgroups and processes to its account."""

import os
import shutil

import pytest

from gpumond.host.procfs import Procfs
from gpumond.jobs.ledger import Ledger
from gpumond.jobs.meter import Meter
from gpumond.model.finding import Verdict
from gpumond.model.snapshot import Frame
from tests.support.slurm_node import ALICE, BATCH, LAYOUTS, write

GIB, TICKS = 2**30, os.sysconf("SC_CLK_TCK")
NAMES = "cpu_seconds", "cpus", *(f"host_memory_{n}_bytes" for n in ("used", "peak", "limit"))


@pytest.fixture
def figures(bare):
    meter, ledger = Meter(Procfs(str(bare.proc))), Ledger()

    def figures():
        allocation = bare.settle(10)
        usage = meter.read(allocation, bare.now)
        frame = Frame(bare.now, tuple(bare.gpus), allocation, host_usage=usage)
        (account,) = ledger.update(frame, Verdict())
        return tuple(account.figures()[name] for name in NAMES)

    return figures


def fill_cgroup(node, seconds, anonymous, cpus="0-3,8", limit=64 * GIB):
    """With 1 GiB of shared memory, and 40 of page cache."""
    path = node.cgroups / LAYOUTS[node.layout][0].format(job=7, uid=ALICE)
    if node.layout.startswith("v1"):
        inner = "/".join(path.parts[-3:])
        stat = f"rss 0\ntotal_cache {41 * GIB}\ntotal_rss_huge 9\ntotal_rss {anonymous}\n"
        write(node.cgroups / "cpuacct" / inner / "cpuacct.usage", f"{seconds * 10**9}\n")
        write(node.cgroups / "cpuset" / inner / "cpuset.cpus", f"{cpus}\n")
        write(node.cgroups / "memory" / inner / "memory.stat", f"{stat}total_shmem {GIB}\n")
        limit = limit or 2**63 - 4096
        write(node.cgroups / "memory" / inner / "memory.limit_in_bytes", f"{limit}\n")
    else:
        stat = f"anon {anonymous}\nfile {41 * GIB}\nshmem {GIB}\nanon_thp 9\n"
        write(path / "cpu.stat", f"usage_usec {seconds * 10**6}\nuser_usec 1\n")
        write(path / "cpuset.cpus", f"{cpus}\n")
        write(path / "memory.stat", stat)
        write(path / "memory.max", f"{limit or 'max'}\n")
    return path


def use(node, pid, seconds, gib=0, reaped=0, forked=False, started=1):
    task = Procfs(str(node.proc)).task(pid)
    times = f"{seconds * TICKS} 0 0 {reaped * TICKS}"
    stat = f"{pid} ({task.name}) S {task.parent} 1 1 0 -1 {64 * forked} 0 0 0 0 {times} 20 0 1 0"
    write(node.proc / f"{pid}/stat", f"{stat} {started} 0 0\n")
    status = node.proc / f"{pid}/status"
    sizes = f"RssAnon:\t{gib * 2**20} kB\nRssFile:\t 999999 kB\nRssShmem:\t{2**20} kB\n"
    write(status, status.read_text().partition("RssAnon")[0] + sizes)


@pytest.mark.parametrize("layout", ["v1", "v1-by-node", "v2", "sluid"])
def test_a_cgroup_gives_all_five_without_the_page_cache_and_the_totals_stay(node, figures, layout):
    node.layout = layout
    node.start(7, "gpu:1(IDX:0)")
    fill_cgroup(node, 100, 9 * GIB)
    assert figures() == (100, 5, 10 * GIB, 10 * GIB, 64 * GIB)
    fill_cgroup(node, 150, 2 * GIB)
    assert figures() == (150, 5, 3 * GIB, 10 * GIB, 64 * GIB)
    node.end(7)
    assert figures() == (150, 5, None, 10 * GIB, 64 * GIB)


@pytest.mark.parametrize("layout", ["v1", "v2"])
def test_what_is_unreadable_or_unlimited_is_absent(node, figures, layout):
    node.layout = layout
    node.start(7, "gpu:1(IDX:0)")
    assert figures() == (None, 1, None, None, None)  # scontrol lists one CPU
    fill_cgroup(node, 100, GIB, cpus="", limit=None)
    assert figures() == (100, 1, 2 * GIB, 2 * GIB, None)


def test_a_cgroup_that_goes_away_or_starts_anew_neither_doubles_nor_loses_time(node, figures):
    stepd = node.start(7, "gpu:1(IDX:0)") - 1
    use(node, stepd, 90, gib=50)
    path = fill_cgroup(node, 100, GIB)
    assert figures()[0] == 100
    for name in "cpu.stat", "memory.stat":
        (path / name).unlink()
    assert figures()[:4] == (100, 5, None, 2 * GIB)
    fill_cgroup(node, 5, GIB)
    assert figures()[0] == 105


def test_a_launchers_processes_are_summed_and_a_forked_heap_counts_once(bare, figures):
    launcher, other = bare.process("torchrun"), bare.process("python")
    rank = bare.use(0, bare.process("a) S 1 (b", parent=launcher))
    loader, orphan = (bare.process("pt_data_worker", parent=rank) for _ in range(2))
    for pid, seconds, gib in (launcher, 1, 1), (other, 500, 500), (rank, 20, 8):
        use(bare, pid, seconds, gib)
    use(bare, loader, 10, gib=9, forked=True)
    use(bare, orphan, 4, gib=8, forked=True)
    assert figures() == (35, None, 11 * GIB, 11 * GIB, None)
    shutil.rmtree(bare.proc / str(loader))
    use(bare, rank, 30, gib=8, reaped=12)
    bare.process("pt_data_worker", pid=orphan)
    use(bare, orphan, 6)
    assert figures() == (49, None, 10 * GIB, 11 * GIB, None)
    use(bare, orphan, 700, gib=700, started=2)  # another process has its pid
    use(bare, rank, 31, gib=8, reaped=12)
    assert figures() == (50, None, 10 * GIB, 11 * GIB, None)


def test_without_cgroups_a_finished_step_keeps_its_time(node, figures):
    node.layout = "none"
    batch, task = node.start(7, "gpu:1(IDX:0)", BATCH), node.start(7, step=0)
    forged = node.process("slurmstepd", title="slurmstepd: [7.1]")
    for pid, seconds in (batch - 1, 0), (batch, 1), (task - 1, 2), (task, 40), (forged, 900):
        use(node, pid, seconds)
    assert figures()[0] == 43
    for pid in task - 1, task:
        shutil.rmtree(node.proc / str(pid))
    use(node, batch, 3)
    assert figures()[0] == 45
