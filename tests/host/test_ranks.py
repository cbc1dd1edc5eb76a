"""Ranks and samples, from a made-up /proc."""

import shutil

import pytest

from gpumond.host.procfs import Procfs
from gpumond.host.programs import program_of
from gpumond.host.ranks import rank_of, ranks_under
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


def test_the_children_of_mp_spawn_are_ranks_with_no_number(proc):
    task = "SLURM_PROCID=1"
    proc.add(9, env=task).add(8, 9, TRACKER, task).add(10, 9, SPAWNED, task).add(
        11, 9, SPAWNED, task
    )
    assert ranks_under(proc, 9) == [10, 11]
    assert number(proc, 10) is None


def test_a_rank_may_start_the_others(proc):
    proc.add(9, thread="pt_nccl_watchdg").add(10, 9, env="LOCAL_RANK=1", thread="pt_nccl_watchdg")
    assert ranks_under(proc, 9) == [9, 10]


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
