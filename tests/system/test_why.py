"""`gpumond why` as an ordinary user, on real torchrun and across two real Slurm nodes."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import GPUMOND, wait_for
from tests.support.slurm import NOBODY, Cluster
from tests.support.standin import StandIn
from tests.support.torchjob import SUSPECT, TorchJob, location

pytestmark = [pytest.mark.system, pytest.mark.alone]

OTHER_USER, THIRD_USER = 2, 1
PROGRAM = """\
import os, pathlib, time
rank = os.environ["SLURM_PROCID"]
pathlib.Path(f"pid{rank}").write_text(str(os.getpid()))
def save():
    time.sleep(600)
if rank == "3":
    save()
time.sleep(600)
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster(nodes=("gpu001", "gpu002")) as cluster:
        yield cluster.boot()


def why(cluster, *words, uid=NOBODY, env=None):
    began = time.monotonic()
    done = cluster.attempt(*GPUMOND, "why", *words, uid=uid, env=env)
    assert time.monotonic() - began < 15
    return done


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


def refusal(done):
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done
    return done.stderr


def test_torchrun_healthy_and_then_in_a_mismatched_collective(cluster):
    assert "no running Slurm job and no launcher" in refusal(why(cluster))
    with TorchJob(cluster.home / "torch") as job:
        job.folder.chmod(0o777)
        job.start(*cluster.inside((), NOBODY), env={"HOME": str(job.folder), "USER": "nobody"})
        launcher = cluster.run("ps", "-o", "ppid=", "-p", job.pids[0]).strip()
        try:
            healthy = json.loads(why(cluster, "--json").stdout)
            assert healthy["job_id"] == f"pid-{launcher}"
            assert healthy["verdict"].startswith("No odd rank"), healthy["verdict"]
            assert [(p["pid"], p["suspect"], p["cause"]) for p in healthy["processes"]] == [
                (pid, False, None) for pid in job.pids
            ]

            nvml = StandIn(cluster.dir, gpus=4, links=0)
            for index, pid in enumerate(job.pids):
                nvml.set(index, pids=[pid])
            job.plant("mismatch")
            time.sleep(1)
            mine, theirs = together(
                lambda: why(cluster, "--pid", launcher, env=nvml.variables),
                lambda: why(cluster, "--pid", launcher, "--json", uid=OTHER_USER),
            )
        finally:
            cluster.run("kill", "-KILL", *job.pids)
            job.pids = [0]  # they were the cluster's numbers, which mean others out here

    odd, usual = (location(name).rpartition("/")[2] for name in ("mismatch", "waiting"))
    pid = healthy["processes"][SUSPECT]["pid"]
    assert mine.returncode == 0 and mine.stdout.startswith(f"Rank 2 (GPU 2, pid {pid}) on ")
    first, second, *_ = mine.stdout.partition(" s:\n")[2].splitlines()
    assert first.startswith(f"  rank 2: barrier, {odd}  <- odd")
    assert second == f"  ranks 0, 1, 3: all_reduce, {usual}"
    assert "4 workers of ranks 0-3: idle" in mine.stdout

    stranger = json.loads(theirs.stdout)
    assert {p["refusal"] for p in stranger["processes"]} == {"permission"}
    assert "torchjob_train" not in theirs.stdout and "owner or root" in stranger["unchecked"][0]


def test_a_job_on_two_nodes(cluster):
    (cluster.home / "train.py").write_text(PROGRAM)
    whole = "--nodes=2", "--ntasks-per-node=2", "--gres=gpu:2", "--mem=1G"
    job = cluster.submit(*whole, script=f"srun {sys.executable} train.py")
    files = [cluster.home / f"pid{rank}" for rank in range(4)]
    wait_for(lambda: all(file.exists() and file.read_text() for file in files))
    pids = [int(file.read_text()) for file in files]
    array = cluster.submit("--array=0-1", "--mem=1G", script="srun sleep 600", uid=OTHER_USER)
    parts = "--mem=1G", "-w", "gpu001", ":", "--mem=1G", "-w", "gpu002"
    cluster.run("sbatch", *parts, "--wrap=srun sleep 600 : sleep 600", uid=THIRD_USER)
    wait_for(lambda: cluster.run("ps", "-e", "-o", "comm=").split().count("sleep") == 4)

    confusing = {"SLURM_NTASKS": "64", "SLURM_CPUS_PER_TASK": "99", "SRUN_CPUS_PER_TASK": "99"}
    inside = "srun", f"--jobid={job}", "--overlap", "-N1", "-n1"
    by_name, from_inside, sleeper, mixed = together(
        lambda: why(cluster, job, "--json", env=confusing),
        lambda: cluster.run(*inside, *GPUMOND, "why", uid=NOBODY),
        lambda: why(cluster, f"{array}_1", uid=OTHER_USER),
        lambda: why(cluster, "--json", uid=THIRD_USER),
    )
    found = json.loads(by_name.stdout)
    script = cluster.home / "train.py"
    assert [(p["rank"], p["pid"], p["node"], p["location"]) for p in found["processes"]] == [
        (0, pids[0], "gpu001", f"{script}:8"),
        (1, pids[1], "gpu001", f"{script}:8"),
        (2, pids[2], "gpu002", f"{script}:8"),
        (3, pids[3], "gpu002", f"{script}:5"),
    ]
    assert [(g["ranks"], g["suspect"]) for g in found["groups"]] == [
        ([3], True),
        ([0, 1, 2], False),
    ]
    assert (by_name.returncode, found["unchecked"]) == (0, [])
    assert from_inside.startswith(f"Rank 3 (pid {pids[3]}) on gpu002 is the odd one of 4.")
    assert "rank 0: asleep, 0% of a CPU" in sleeper.stdout and "not a Python" in sleeper.stdout

    found = json.loads(mixed.stdout)["processes"]
    assert [(p["rank"], p["node"]) for p in found] == [(0, "gpu001"), (1, "gpu002")]

    held = cluster.run("sbatch", "--parsable", "--hold", "--wrap=true", uid=NOBODY).strip()
    assert "pending" in refusal(why(cluster, held))
    cluster.run("scancel", held)
    assert "cancelled" in refusal(why(cluster, held))
    assert "knows no job 999" in refusal(why(cluster, "999"))
    assert "belongs to nobody" in refusal(why(cluster, job, uid=OTHER_USER))
    for words in [array], []:
        choices = refusal(why(cluster, *words, uid=OTHER_USER))
        assert f"{array}_0" in choices and f"{array}_1" in choices

    cluster.signal("STOP", "slurmd-gpu002.pid")
    partial = why(cluster)
    assert partial.returncode == 1 and "Nothing from node gpu002" in partial.stdout
    assert "ranks 0, 1: <module>, train.py:8" in partial.stdout
    assert "could not be read in full" in partial.stdout
    assert cluster.run("ps", "-o", "pid=", *pids).split() == [str(pid) for pid in sorted(pids)]
