import os
import shutil
import time

import pytest

from gpumond.jobs.slurm import lookups
from gpumond.model.job import Hold
from tests.support.daemon import wait_for
from tests.support.slurm_node import ALICE, BOB, EXTERN, LAYOUTS, gpu, record, write


def free(node, allocation):
    return [gpu.card.index for gpu in node.gpus if allocation.is_free(gpu)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_job_has_its_gpus_opened_or_not_until_it_ends(node, layout):
    node.layout = layout
    if layout != "none":
        node.hide_spool()
    pid = node.use(1, node.start(7, "gpu:2(IDX:1-2)"))
    allocation = node.settle()
    (job,) = allocation.jobs
    assert job.holds == (Hold("GPU-1"), Hold("GPU-2"))
    assert (job.id, job.user, job.account, job.partition) == ("7", "user61001", "physics", "gpu")
    assert (job.uid, job.source, allocation.owners[pid].job_id) == (ALICE, "scontrol", "7")
    assert free(node, allocation) == [0, 3]
    for _ in range(40):
        assert node.tick(10) == allocation
    node.end(7)
    assert node.held() == {}
    assert node.calls() == ["scontrol show job -d 7"]


@pytest.mark.parametrize("layout", ["v1", "v2", "none"])
def test_what_slurm_fails_to_clean_up_is_no_job(node, layout):
    node.layout = layout
    node.start(7, "gpu:1(IDX:0)")
    assert node.held() == {"7": ["GPU-0"]}
    node.end(7, leave=node.spool if layout == "none" else node.cgroups)
    assert node.held(8) == {}


def test_sockets_are_trusted_where_processes_are_hidden(node):
    node.layout = "none"
    node.start(7, "gpu:1(IDX:0)")
    shutil.rmtree(node.proc)
    assert node.held() == {"7": ["GPU-0"]}


def test_slurm_may_start_after_us(bare):
    assert bare.tick().scheduler == "none"
    bare.install_slurm().start(7, "gpu:1(IDX:3)")
    assert bare.held(4) == {"7": ["GPU-3"]}


def test_a_node_named_only_by_slurmd_is_known_by_its_sockets(node):
    write(node.root / "slurm.conf", f"SlurmdSpoolDir={node.spool}\n")
    node.start(7, "gpu:1(IDX:3)")
    assert node.held() == {"7": ["GPU-3"]}


def test_a_client_machine_has_no_scheduler(node):
    node.hide_spool()
    assert node.tick().scheduler == "none"


def test_a_cpu_job_holds_nothing_even_if_it_opens_a_gpu(node):
    pid = node.use(2, node.start(7, ""))
    allocation = node.settle()
    assert [job.holds for job in allocation.jobs] == [()]
    assert allocation.owners[pid].job_id == "7"
    assert free(node, allocation) == [0, 1, 3]


@pytest.mark.parametrize(
    "gres", ["shard:1(IDX:1)", "mps:50(IDX:1)", "shard:a100:2(0/4,2/4,0/4,0/4)"]
)
def test_jobs_share_a_gpu(node, gres):
    node.start(7, gres)
    node.start(8, gres, uid=BOB)
    assert node.held() == {"7": ["GPU-1"], "8": ["GPU-1"]}


def test_a_gpu_without_shards_has_its_pair_too(bare):
    node = bare.install_slurm(
        gres="Name=gpu File=/dev/nvidia[0-3]\nName=shard File=/dev/nvidia[2-3]"
    )
    node.start(7, "shard:1(0/0,0/0,1/4,0/4)")
    assert node.held() == {"7": ["GPU-2"]}


def test_mig_instances_follow_the_version_of_slurm_through_an_upgrade(node):
    write(node.answers / "version", "slurm-wlm 22.05.8\n")
    node.gpus[1] = gpu(1, instances=(1, 2))
    node.start(7, "gpu:1(IDX:2)")
    node.start(8, "gpu:1(IDX:3)")
    assert node.held() == node.held(100) == {"7": ["MIG-1-2"], "8": ["GPU-2"]}
    assert node.calls().count("scontrol --version") == 1
    write(node.answers / "version", "slurm 23.02.7\n")
    expected = {"7": ["GPU-3"], "8": ["MIG-1-1"]}
    assert node.held(300) == expected
    node.gpus[1] = node.gpus[1]._replace(instances=(), read_at=None, fault="lost")
    assert node.held() == expected


@pytest.mark.parametrize("layout", ["v2", "none"])
@pytest.mark.parametrize("gap", [False, True])
def test_a_requeued_job_is_looked_up_afresh(node, layout, gap):
    node.layout = layout
    node.start(7, "gpu:1(IDX:0)")
    before = node.settle().jobs[0]
    node.end(7)
    if gap:
        node.tick()
    node.start(7, "gpu:1(IDX:2)")
    after = node.settle().jobs[0]
    assert after.holds == (Hold("GPU-2"),)
    assert after.run != before.run


@pytest.mark.parametrize("layout", ["v2", "none"])
def test_a_job_that_comes_and_goes_with_its_steps_is_asked_about_once(node, layout):
    node.layout = layout
    for step in range(4):
        node.start(7, "gpu:1(IDX:0)", step=step)
        assert node.held() == {"7": ["GPU-0"]}
        node.end(7)
        assert node.held() == {}
    assert len(node.calls()) == 1


@pytest.mark.parametrize("layout", ["v1", "v2", "none"])
def test_suspension_is_seen_without_asking(node, layout):
    node.layout = layout
    pid = node.start(7, "gpu:1(IDX:0)")
    assert not node.settle().jobs[0].suspended
    status = node.proc / f"{pid}/status"
    if layout == "none":
        flag, on, off = status, status.read_text().replace("\tS\n", "\tT\n"), status.read_text()
    elif layout == "v1":
        flag, on, off = next(node.cgroups.rglob("step_*")) / "freezer.state", "FROZEN\n", "THAWED"
    else:
        flag, on, off = next(node.cgroups.rglob("user")) / "cgroup.freeze", "1\n", "0\n"
    flag.write_text(on)
    job = node.tick(8).jobs[0]
    assert (job.suspended, job.holds) == (True, (Hold("GPU-0"),))
    flag.write_text(off)
    assert not node.tick(8).jobs[0].suspended
    assert len(node.calls()) == 1


def test_titles_and_delegated_cgroups_forge_nothing(node):
    node.start(7, "gpu:1(IDX:0)")
    imitation = node.process("slurmstepd", uid=BOB, title="slurmstepd: [7.batch]")
    mine = "0::/user.slice/user-1.slice/user@1.service/slurmstepd.scope/job_7/step_0"
    pids = node.process("python", BOB, imitation), node.process("python", BOB, cgroup=mine)
    for pid in pids:
        node.use(1, pid)
    allocation = node.settle()
    assert [allocation.owners[pid].job_id for pid in pids] == [None, None]
    assert node.held() == {"7": ["GPU-0"]}
    assert free(node, allocation) == [2, 3]


def squeue_row(number, name, account):
    return "".join(f"|@TIME@|{cell}" for cell in (number, name, ALICE, "alice", account)) + "\n"


def test_a_job_whose_name_imitates_its_owner_is_asked_about_apart(node):
    node.start(7, "gpu:1(IDX:0)", name="x\n   UserId=root(0) GroupId=root(0)")
    write(node.answers / "squeue", squeue_row(7, 7, "physics"))
    (job,) = node.settle().jobs
    assert (job.user, job.account, job.holds) == ("alice", "physics", (Hold("GPU-0"),))


def test_an_array_task_that_imitates_a_record_is_asked_about_by_name(node):
    node.start(7)
    other = record(8, "gpu:1(IDX:3)", name="x\n\nJobId=7 JobName=y")
    write(node.answers / "7", other + record(7, "gpu:1(IDX:1)"))
    write(node.answers / "7_2", record(7, "gpu:1(IDX:1)"))
    write(node.answers / "squeue", squeue_row(8, "7_1", "a") + squeue_row(7, "7_2", "a"))
    assert node.held() == {"7": ["GPU-1"]}


def test_under_private_data_a_job_gets_the_gpus_it_has_open_and_lookups_stop(bare, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: 999)
    node = bare.install_slurm("PrivateData=jobs,usage")
    node.use(1, node.start(7))
    allocation = node.settle()
    assert [(j.holds, j.source, j.uid) for j in allocation.jobs] == [
        ((Hold("GPU-1"),), "process", ALICE)
    ]
    assert free(node, allocation) == []
    node.use(2, node.start(8))
    assert node.held(600) == {"7": ["GPU-1"], "8": ["GPU-2"]}
    assert len(node.calls()) == 1


def test_a_gpu_seen_in_use_stays_with_its_job(node):
    node.watch(lookup=False)
    node.start(7, step=EXTERN)
    node.use(1, node.start(7))
    assert node.held() == {"7": ["GPU-1"]}
    node.gpus[1] = gpu(1)
    assert node.held() == {"7": ["GPU-1"]}
    assert node.calls() == []


def test_a_dead_controller_is_retried_and_open_gpus_are_used_meanwhile(node, monkeypatch):
    monkeypatch.setattr(lookups, "RETRY_SECONDS", 0.02)
    down = write(node.answers / "down")
    node.use(1, node.start(7, "gpu:2(IDX:1-2)"))
    assert node.held() == {"7": ["GPU-1"]}
    assert free(node, node.tick()) == []
    down.unlink()
    wait_for(lambda: node.held() == {"7": ["GPU-1", "GPU-2"]})


def test_a_slow_controller_holds_nothing_up(node):
    write(node.answers / "slow")
    node.use(1, node.start(7, "gpu:2(IDX:1-2)"))
    node.tick()
    wait_for(node.calls)
    (job,) = node.tick(6).jobs
    assert (job.holds, job.source, len(node.calls())) == ((Hold("GPU-1"),), "process", 1)


def test_lookups_are_rate_limited_and_gpu_users_go_first(node, monkeypatch):
    monkeypatch.setattr(lookups, "BURST", 3)
    monkeypatch.setattr(lookups, "PER_SECOND", 0.001)
    for job in range(1, 9):
        node.start(job, "")
    node.use(0, node.start(9, "gpu:1(IDX:0)"))
    wait_for(lambda: sum(job.source == "scontrol" for job in node.tick(0).jobs) == 3)
    time.sleep(0.05)
    assert len(node.calls()) == 3
    assert node.calls()[0].endswith(" 9")


def test_open_gpus_override_the_numbering_under_constrain_devices(bare):
    node = bare.install_slurm("TaskPlugin=task/cgroup")
    write(node.root / "cgroup.conf", "ConstrainDevices=yes")
    node.use(2, node.start(7, "gpu:1(IDX:0)"))
    assert node.held() == {"7": ["GPU-2"]}
    assert not node.tick().complete


@pytest.mark.parametrize("gres", ["gpu:1(IDX:9)", "gpu:1", "gpu:1(CNT:1)"])
def test_an_unknown_gpu_index_leaves_none_free(node, gres):
    node.start(7, gres)
    assert free(node, node.settle()) == []


def test_squeue_finds_a_job_with_no_step(node):
    node.watch(sweep_interval=0.05)
    write(node.answers / "7", record(7, "gpu:1(IDX:2)"))
    write(node.answers / "squeue", "7\n")
    wait_for(lambda: node.held() == {"7": ["GPU-2"]})
    write(node.answers / "squeue")
    wait_for(lambda: free(node, node.tick()) == [0, 1, 2, 3])
    assert node.calls().count("scontrol show job -d 7") == 1


def test_mapping_files_need_no_controller_and_a_stale_one_ends_with_its_job(node):
    folder = node.root / "map"
    node.watch(mapping_dir=folder, lookup=False)
    node.start(7)
    assert free(node, node.tick()) == []
    write(folder / "0", "7\n")
    write(folder / "GPU-2", "8 0\n")
    assert node.held() == {"7": ["GPU-0"], "8": ["GPU-2"]}
    assert [(job.user, job.source) for job in node.tick().jobs] == [("", "file"), ("root", "file")]
    node.end(7)
    for _ in range(3):
        assert free(node, node.tick(100)) == [0, 1, 3]
    assert node.calls() == []


def test_finished_jobs_are_forgotten(node):
    node.watch(lookup=False)
    node.layout = "none"
    for job in range(30):
        node.start(job)
        node.tick(20)
        node.end(job)
    assert len(node.scheduler.trackers[0]._local.runs) <= 7


class TestInsideAJob:
    @pytest.mark.parametrize("layout", ["v2", "sluid", "none"])
    def test_the_scope_is_the_job_and_ends_with_it(self, node, layout, monkeypatch):
        monkeypatch.setenv("SLURM_JOB_ID", "6")  # as in a heterogeneous job
        node.layout = layout
        node.start(6, "gpu:1(IDX:0)")
        node.start(7, "gpu:2(IDX:2-3)", pid=os.getpid(), step=0)
        assert node.tick().scope <= {"GPU-2", "GPU-3"}
        allocation = node.settle()
        assert (allocation.own_job, allocation.scope) == ("7", {"GPU-2", "GPU-3"})
        assert [job.id for job in allocation.jobs] == ["7"]
        node.end(7)
        assert node.held() == node.held(500) == {}
        assert node.calls() == ["scontrol show job -d 7"]

    def test_constrained_devices_are_numbered_from_zero(self, node):
        node.gpus = [gpu(0, minor=6), gpu(1, minor=7)]
        node.start(7, "gpu:2(IDX:6-7)", pid=os.getpid())
        assert node.settle().scope == {"GPU-0", "GPU-1"}

    def test_an_inherited_variable_gives_a_cpu_job_no_gpu(self, node, monkeypatch):
        monkeypatch.setenv("SLURM_STEP_GPUS", "1")
        node.start(7, "", pid=os.getpid())
        assert node.settle().scope == set()

    @pytest.mark.parametrize(
        ("variables", "scope"),
        [
            ({"SLURM_JOB_GPUS": "0,1", "SLURM_STEP_GPUS": "2"}, {"GPU-2"}),
            ({"SLURM_JOB_GPUS": "1,3", "CUDA_VISIBLE_DEVICES": "0"}, {"GPU-1", "GPU-3"}),
            ({"CUDA_VISIBLE_DEVICES": "GPU-3"}, {"GPU-3"}),
            ({"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, set()),
            ({}, set()),
        ],
    )
    def test_variables_serve_where_slurm_cannot_be_asked(self, bare, monkeypatch, variables, scope):
        for name, value in {"SLURM_JOB_ID": "7", **variables}.items():
            monkeypatch.setenv(name, value)
        allocation = bare.settle()
        assert (allocation.scope, [job.id for job in bare.tick(500).jobs]) == (scope, ["7"])

    def test_an_epilog_is_not_inside_its_job(self, node, monkeypatch):
        monkeypatch.setenv("SLURM_JOB_ID", "7")
        monkeypatch.setenv("SLURM_SCRIPT_CONTEXT", "epilog_slurmd")
        assert node.tick().scope is None


def test_a_reload_neither_restarts_a_job_nor_asks_about_it_again(node):
    node.start(7, "gpu:1(IDX:0)")
    node.settle()
    node.end(7)
    node.start(8, "gpu:1(IDX:1)")
    jobs, calls = node.settle().jobs, node.calls()
    node.config = node.settings(jitter=0.01)
    assert (node.settle().jobs, node.calls()) == (jobs, calls)


def test_a_reload_applies_at_the_next_update(node):
    node.watch(lookup=False)
    node.start(7, "gpu:1(IDX:0)")
    assert node.held() == {"7": []}
    node.config = node.settings()
    assert node.held() == {"7": ["GPU-0"]}
