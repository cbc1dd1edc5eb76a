"""Ranks and samples, from a made-up /proc."""

import shutil

import pytest

from gpumond.host.procfs import Procfs
from gpumond.host.programs import program_of
from gpumond.host.rank_numbers import rank_of
from gpumond.host.ranks import own_jobs, ranks_under
from gpumond.host.sampler import SEARCH_SWEEPS, RankSampler

SPAWNED = "python -c from multiprocessing.spawn import spawn_main"
SERVER = "python -c from multiprocessing.forkserver import main"
TRACKER = "python -c from multiprocessing.resource_tracker import main"
COMPILER = "python /v/site-packages/torch/_inductor/compile_worker/__main__.py"
TASK = "0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_5"


class Proc(Procfs):
    def __init__(self, folder):
        super().__init__(str(folder))
        self.folder = folder

    def add(self, pid, parent=1, command="python train.py", env="", name=None, **more):
        name, state = name or command.split()[0], more.get("state", "S")
        stat = f"{pid} ({name}) {state} {parent} {'0 ' * 17}{more.get('start', 9)} 0"
        files = {
            f"task/{pid}/stat": stat,
            f"task/{pid}/comm": more.get("thread", name),
            "status": f"Name:\t{name}\nState:\t{state}\nPPid:\t{parent}\nUid:\t1000\n",
            "cmdline": command.replace(" ", "\0"),
            "environ": env.replace(" ", "\0"),
            "schedstat": "2000000000 500000000 7",
            "wchan": more.get("wchan", "0"),
            "maps": more.get("maps", ""),
            "cgroup": more.get("cgroup", "0::/"),
        }
        for folder in (pid, parent):
            (self.folder / f"{folder}/task/{folder}").mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            (self.folder / str(pid) / file).write_text(text)
        with (self.folder / f"{parent}/task/{parent}/children").open("a") as children:
            children.write(f"{pid} ")
        return self


def number(proc, pid):
    return rank_of(proc, pid, program_of(proc, pid))


@pytest.fixture
def proc(tmp_path):
    return Proc(tmp_path)


@pytest.mark.parametrize(
    ("env", "rank"),
    [
        ("SLURM_PROCID=1 LOCAL_RANK=2 RANK=10", 10),
        ("SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=0", 0),
        ("SLURM_JOB_ID=7 SLURM_PROCID=0", None),  # a batch script's
        ("SLURM_PROCID=1 OMPI_COMM_WORLD_RANK=6", 6),
        ("PMI_RANK=3", 3),
        ("PMI_ID=4", 4),
        ("LOCAL_RANK=2 NODE_RANK=1 RANK=-1", None),
        ("RANK=² X=RANK=1", None),
    ],
)
def test_the_innermost_launcher_gives_the_rank(proc, env, rank):
    assert number(proc.add(10, env=env), 10) == rank


@pytest.mark.parametrize(
    ("titles", "ranks"),
    [
        ("TP0 TP1", [0, 1]),
        ("PP0_TP0 PP0_TP1 PP1_TP0 PP1_TP1", [0, 1, 2, 3]),
        ("PP1_TP0 PP1_TP1", [None, None]),  # a stage may go on, on another node
        ("DP1_TP0_EP2 DP1_TP1_EP3", [2, 3]),
    ],
)
def test_vllm_has_its_ranks_in_titles(proc, titles, ranks):
    proc.add(9, command="VLLM::EngineCore")
    pids = list(range(10, 10 + len(ranks)))
    for pid, title in zip(pids, titles.split(), strict=True):
        proc.add(pid, 9, f"VLLM::Worker_{title}")
    assert [number(proc, pid) for pid in pids] == ranks
    assert ranks_under(proc, 9) == pids


def test_a_slurm_cgroup_numbers_only_the_task_itself(proc):
    proc.add(9, command="slurmstepd").add(10, 9, cgroup=TASK).add(11, 10, cgroup=TASK)
    proc.add(12, 9, "bash run.sh", cgroup=TASK).add(13, 12, cgroup=TASK)
    v1 = "/slurm/uid_1000/job_7/step_0/task_"
    proc.add(14, 9, cgroup=f"4:memory:{v1}1\n2:cpu,cpuacct:{v1}5")
    proc.add(15, 9, cgroup=f"4:memory:{v1}1")
    assert [number(proc, pid) for pid in (10, 11, 13, 14, 15)] == [5, None, 5, 5, None]


def test_ranks_under_wrappers_and_beside_helpers(proc):
    task = "SLURM_PROCID=0"
    proc.add(8, command="bash job.sh", env=task).add(7, 8, "tee log", task)
    proc.add(6, 8, "python watch.py").add(9, 8, "python -m torch.distributed.run", task)
    proc.add(10, 9, env=f"{task} RANK=0").add(20, 10, env=f"{task} RANK=0")
    proc.add(12, 9, "bash rank.sh", f"{task} RANK=1").add(11, 12, env=f"{task} RANK=1")
    proc.add(21, 11, SPAWNED, f"{task} RANK=1").add(22, 11, SPAWNED, f"{task} RANK=1")
    assert ranks_under(proc, 8) == [10, 11]
    assert ranks_under(proc, 11) == [11]


def test_the_children_of_mp_spawn_do_not_inherit_a_number(proc):
    task = "SLURM_PROCID=1"
    proc.add(9, env=task).add(8, 9, TRACKER, task).add(10, 9, SPAWNED, task).add(
        11, 9, SPAWNED, task
    )
    assert ranks_under(proc, 9) == [10, 11]
    assert number(proc, 10) is None


def test_a_rank_may_start_the_others(proc):
    proc.add(9, thread="pt_nccl_watchdg").add(10, 9, env="LOCAL_RANK=1", thread="pt_nccl_watchdg")
    assert ranks_under(proc, 9) == [9, 10]


def lightning(proc, node, world, others, inherited=""):
    proc.add(10, env=inherited)
    for local in others:
        env = f"{inherited} NODE_RANK={node} WORLD_SIZE={world} LOCAL_RANK={local}"
        proc.add(10 + local, 10, "python /home/train.py", env)
    return [10, *(10 + local for local in others)]


@pytest.mark.parametrize("inherited", ["", "SLURM_PROCID=0", "RANK=1"])
@pytest.mark.parametrize(
    ("node", "world", "others", "ranks"),
    [
        (0, 4, [1, 2, 3], [0, 1, 2, 3]),
        (0, 8, [2], [0, 2]),
        (1, 16, [1, 2, 3], [4, 5, 6, 7]),
        (1, 16, [1, 3], [4, 5, 7]),
        (1, 16, [1, 2], [None] * 3),  # the last has exited
        (1, 12, [1, 2], [None] * 3),  # four nodes of three, or three of four
    ],
)
def test_lightnings_ranks(proc, inherited, node, world, others, ranks):
    pids = lightning(proc, node, world, others, inherited)
    proc.add(30, 10, SPAWNED, f"{inherited} NODE_RANK={node} WORLD_SIZE={world} LOCAL_RANK=0")
    assert ranks_under(proc, 10) == pids
    assert [number(proc, pid) for pid in pids] == ranks


def test_lightnings_first_rank_is_numbered_once_it_starts_the_others(proc):
    sampler = RankSampler(proc.add(10))
    assert sampler.sample({10: ()})[0].rank is None
    lightning(proc, 0, 2, [1])
    assert sampler.sample({10: ()})[0].rank == 0


@pytest.mark.parametrize(
    ("pipes", "store", "ranks"),
    [
        ([7, 9, 11], 10, [0, 1, 2]),
        ([11, 7, 9], 11, [2, 0, 1]),  # the pids have wrapped around
        ([7, 9, 13], 10, [0, 1, None]),  # one has exited
        ([7, 9, 11], None, [None] * 3),  # a later node, or a store in a file
        ([7, 9, 11], 11, [None] * 3),  # the program has an order of its own
    ],
)
def test_mp_spawns_ranks_count_from_the_one_with_the_store(proc, pipes, store, ranks):
    task = "SLURM_PROCID=1"
    proc.add(9, env=task).add(8, 9, f"{SPAWNED} pipe_handle=5", task)
    for pid, pipe in enumerate(pipes, 10):
        proc.add(pid, 9, f"{SPAWNED} pipe_handle={pipe}", task, thread="pt_gloo_runloop")
    if store:
        (proc.folder / f"{store}/task/99").mkdir()
        (proc.folder / f"{store}/task/99/comm").write_text("pt_tcpstore_uv")
    assert [number(proc, pid) for pid in (8, 10, 11, 12)] == [None, *ranks]


def test_a_users_jobs_are_those_of_the_likeliest_kind(proc, monkeypatch):
    def jobs():
        return [task.pid for task in own_jobs(proc)]

    monkeypatch.setattr("os.getuid", lambda: 1000)
    torch, group = {"maps": "/v/torch/lib/libtorch_cpu.so"}, {"thread": "pt_nccl_watchdg"}
    proc.add(2, command="bash").add(3, 2, "python edit.py").add(4, 2, "tensorboard", **torch)
    assert jobs() == []
    proc.add(10, 2, **torch).add(11, 10, **torch)
    assert jobs() == [10]
    proc.add(20, 2, "lmp", thread="cuda-EvtHandlr")
    assert jobs() == [20]
    proc.add(30, 2, **torch).add(31, 30, SPAWNED, **group).add(32, 30, SPAWNED, **group)
    proc.add(40, 2, **group).add(41, 40, **group)
    proc.add(50, 10, "torchrun").add(51, 50, "bash").add(52, 51, env="RANK=0", **group)
    proc.add(60, 2, "bash").add(61, 60, env="RANK=0", **group).add(62, 60, env="RANK=1", **group)
    assert jobs() == [30, 40, 50, 60]


def test_programs_that_are_not_python_and_lone_ones(proc):
    proc.add(9, command="mpirun").add(10, 9, "lmp", "PMI_RANK=0").add(11, 9, "lmp", "PMI_RANK=1")
    proc.add(20).add(21, 20).add(22, 20).add(30, command="bash").add(31, 30, "sleep 9")
    proc.add(40, command="torchrun").add(41, 40, "sleep 9", "RANK=0")
    found = [ranks_under(proc, pid) for pid in (9, 20, 30, 31, 40, 99)]
    assert found == [[10, 11], [20], [], [31], [41], []]


def test_loaders_of_each_start_method_and_no_helpers(proc):
    proc.add(10).add(11, 10).add(12, 10, SPAWNED).add(13, 10, SERVER).add(14, 13, SERVER)
    proc.add(15, 10, TRACKER).add(16, 10, COMPILER).add(17, 16, COMPILER).add(18, 10, "wandb-core")
    sampler = RankSampler(proc)
    assert [task.pid for task in sampler.sample({10: ()})[0].loaders] == [11, 12, 14]
    proc.add(19, 10, name="pt_data_worker")
    assert [task.pid for task in sampler.sample({10: ()})[0].loaders] == [19]


@pytest.mark.parametrize(
    ("state", "wchan", "expected"),
    [
        ("S", "poll_schedule_timeout.constprop.0", ("sleeping", True, False)),
        ("S", "request_wait_answer", ("sleeping", False, True)),
        ("S", "hrtimer_nanosleep", ("sleeping", False, False)),
        ("S", "0", ("sleeping", None, None)),
        ("D", "os_acquire_rwlock_write", ("disk", True, False)),
        ("T", "do_signal_stop", ("stopped", None, None)),
    ],
)
def test_what_a_thread_sleeps_for(proc, state, wchan, expected):
    proc.add(10, name="a) R (b", state=state, wchan=wchan)
    main = RankSampler(proc).sample({10: ()})[0].main
    assert (main.state, main.polling, main.reading) == expected
    assert (main.cpu_seconds, main.queue_seconds) == (2, 0.5)


@pytest.mark.parametrize(
    ("wchan", "file", "expected"),
    [
        ("locks_lock_inode_wait", None, "lock"),
        ("nfs4_retry_setlk", None, "lock"),
        ("sk_wait_data", None, "network"),
        ("wait_woken", "socket:[7]", "network"),
        ("wait_woken", "/dev/pts/0", "other"),
        ("wait_woken", None, "other"),
        ("pipe_read", "pipe:[7]", "other"),
        ("pipe_read", "/data/fifo", None),
        ("unix_stream_read_generic", None, "other"),
        ("do_wait", None, "other"),
        ("rpc_wait_bit_killable", None, None),
        ("hrtimer_nanosleep", None, None),
    ],
)
def test_sleeps_that_are_not_for_storage(proc, wchan, file, expected):
    proc.add(10, wchan=wchan)
    if file:
        (proc.folder / "10/syscall").write_text("0 0x1a 0x7f00 0x1000")
        (proc.folder / "10/fd").mkdir()
        (proc.folder / "10/fd/26").symlink_to(file)
    assert RankSampler(proc).sample({10: ()})[0].main.asleep_for == expected


@pytest.mark.parametrize(
    ("cgroup", "file", "text"),
    [
        ("0::/job/task", "job", "nr_throttled 9\nthrottled_usec 1500000"),
        ("3:cpuset:/x\n2:cpu,cpuacct:/job/task\n0::/", "cpu/job", "throttled_time 1500000000"),
    ],
)
def test_an_ancestors_quota_throttles(proc, tmp_path, cgroup, file, text):
    (tmp_path / file).mkdir(parents=True)
    (tmp_path / file / "cpu.stat").write_text(text)
    sampler = RankSampler(proc.add(10, cgroup=cgroup), str(tmp_path))
    assert sampler.sample({10: ()})[0].throttled_seconds == 1.5


def test_an_exit_is_told_once_and_a_reused_pid_is_another_process(proc):
    sampler = RankSampler(proc.add(10, env="RANK=2").add(11, env="RANK=3"))

    def sweep(*pids):
        samples = sampler.sample(dict.fromkeys(pids, ("GPU-a",)))
        return [(one.rank, one.main.state) for one in samples]

    assert sweep(10, 11, 12) == [(2, "sleeping"), (3, "sleeping")]  # 12 is hidden, not gone
    assert sweep(11) == [(3, "sleeping")]
    shutil.rmtree(proc.folder / "10")
    proc.add(11, env="RANK=7", start=99)
    assert sweep(11) == [(2, "gone"), (3, "gone")]
    assert sweep(11) == [(7, "sleeping")]


def test_a_process_that_did_not_answer_is_asked_again(proc):
    """During an exec, and under a held mmap lock, there is no command line or environment."""
    sampler = RankSampler(proc.add(10, command="", name="python").add(11, 10, SPAWNED))
    proc.add(12, 10, command="", name="python")
    (rank,) = sampler.sample({10: ()})
    assert (rank.rank, [task.pid for task in rank.loaders]) == (None, [11])
    proc.add(10, env="RANK=2").add(12, 10, env="RANK=2")
    (rank,) = sampler.sample({10: ()})
    assert (rank.rank, [task.pid for task in rank.loaders]) == (2, [11, 12])


@pytest.mark.parametrize(("command", "reads"), [("python train.py", 1), ("", 3)])
def test_a_process_with_no_rank_is_seldom_read(proc, monkeypatch, command, reads):
    """Each read of a stuck process holds one of a few threads."""
    asked = []
    monkeypatch.setattr(proc, "environment", lambda pid: asked.append(pid) or {})
    sampler = RankSampler(proc.add(10, command=command, name="python"))
    for _ in range(2 * SEARCH_SWEEPS):
        sampler.sample({10: ()})
    assert len(asked) == reads


def test_a_launcher_is_no_rank_before_it_has_started_any(proc):
    proc.add(10, command="python -u -m torch.distributed.run train.py")
    proc.add(11, command="python train.py --strategy deepspeed")
    assert [ranks_under(proc, pid) for pid in (10, 11)] == [[], [11]]
