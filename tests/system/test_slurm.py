"""The real daemon, unprivileged, beside real Slurm."""

import contextlib
import json
import os
import shutil
import sys

import pytest

from gpumond.daemon.client import ask_daemon
from gpumond.model.text import energy
from tests.support.daemon import GPUMOND, wait_for
from tests.support.slurm import NOBODY, ROOT, Cluster
from tests.support.standin import DRIVER, GPU_LOST, VERSION_MISMATCH, StandIn

pytestmark = pytest.mark.system

SERVICE, OTHER_USER = 1, 2  # the uids of daemon and bin
CONTAIN = "PrologFlags=Contain"
CALLS_A_LOOKUP = 3  # scontrol asks for the federation, the job and the nodes
FORGERY = (
    "x\n   UserId=root(0) GroupId=root(0)\n   SubmitTime=1\n   JOB_GRES=gpu:4\n"
    "     Nodes=gpu001 CPU_IDs=0 Mem=0 GRES=gpu:4(IDX:0-3)\n   MinCPUsNode=1\n\nJobId={} JobName=y"
)


class Watcher:
    """A daemon in the cluster, on four stand-in GPUs."""

    def __init__(self, cluster, *flags, name="gpumond", env=None):
        self.cluster, self.name, self.folder = cluster, name, cluster.home / name
        (cluster.dir / name).mkdir()
        self.nvml = StandIn(cluster.dir / name, gpus=4, links=0)
        self.env = self.nvml.variables | {"GPUMOND_STATE_DIR": str(self.folder)} | (env or {})
        cluster.start(
            name,
            *GPUMOND,
            "run",
            "--web.listen-address=127.0.0.1:0",
            *flags,
            uid=SERVICE,
            env=self.env,
        )
        wait_for(lambda: (status := self.status()) and len(status["gpus"]) == 4)

    def status(self):
        return ask_daemon(str(self.folder), "status")

    def holders(self):
        return [" ".join(sorted(gpu["job_ids"])) for gpu in self.status()["gpus"]]

    def await_holders(self, *expected):
        with contextlib.suppress(AssertionError):
            wait_for(lambda: self.holders() == list(expected))
        assert self.holders() == list(expected)

    def job(self, job_id):
        return next((job for job in self.status()["jobs"] if job["job_id"] == job_id), None)

    def free(self):
        return [gpu["index"] for gpu in self.status()["gpus"] if gpu["free"]]

    def let_pass(self, seconds):
        end = self.status()["time"] + seconds
        wait_for(lambda: self.status()["time"] > end)

    def command(self, *words, uid=SERVICE):
        return self.cluster.attempt(*GPUMOND, *words, uid=uid, env=self.env)

    def doctor(self):
        return " ".join(self.command("doctor").stdout.split())

    def submit_user_of(self, index, *options):
        """A job whose process opens a GPU."""
        job = self.cluster.submit(*options, script="echo $$ >pid-$SLURM_JOB_ID; exec sleep 600")
        path = self.cluster.home / f"pid-{job}"
        self.nvml.set(index, pids=[int(wait_for(lambda: path.exists() and path.read_text()))])
        return job


def test_the_life_of_a_job_costs_one_lookup():
    with Cluster(CONTAIN, minors=(2, 3, 0, 1)) as cluster:
        watcher = Watcher(cluster, "--idle-interval=4s")  # before Slurm
        cluster.boot()
        job = cluster.submit("--gres=gpu:2", "--account=physics")
        cpu_job = watcher.submit_user_of(0, "--job-name=GRES=gpu:4(IDX:0-3)")
        watcher.await_holders("", "", job, job)
        wait_for(lambda: watcher.free() == [1])
        assert [p["job_id"] for p in watcher.status()["gpus"][0]["processes"]] == [cpu_job]
        facts = [watcher.job(job)[key] for key in ("user", "account", "partition", "attributed_by")]
        assert facts == ["nobody", "physics", "gpu", "scontrol"]

        cluster.run("scontrol", "suspend", job)
        wait_for(lambda: watcher.job(job)["suspended"])
        cluster.run("scontrol", "resume", job)
        wait_for(lambda: not watcher.job(job)["suspended"])
        assert watcher.command("check").returncode in (0, 1)
        cluster.run("scancel", job)
        watcher.await_holders("", "", "", "")
        assert watcher.job(job)["energy_joules"] > 0
        assert cluster.calls_by(SERVICE) == 2 * CALLS_A_LOOKUP

        said = watcher.doctor()
        assert "Slurm's 0, 1, ... are NVML's 2 3 0 1" in said
        mismatch = f"job {cpu_job} opened GPU 0, but is listed with no GPU"
        assert mismatch in said
        assert (cluster.dir / "gpumond.log").read_text().count(mismatch) == 1
        assert "ok controller" in said


def test_types_are_numbered_in_the_order_of_gres_in_slurm_conf():
    with Cluster(CONTAIN, types={"v100": (1, 3), "a100": (0, 2)}) as cluster:
        watcher = Watcher(cluster.boot())
        old = cluster.submit("--gres=gpu:v100:2")
        new = cluster.submit("--gres=gpu:a100:1")
        watcher.await_holders(new, old, "", old)
        assert "are NVML's 1 3 0 2" in watcher.doctor()


def test_names_forge_nothing_even_in_an_array():
    with Cluster(CONTAIN) as cluster:
        watcher = Watcher(cluster.boot())
        single = cluster.submit("--gres=gpu:1", f"--job-name={FORGERY.format(99)}")
        cluster.run("scontrol", "update", f"job={single}", f"comment={FORGERY.format(single)}")
        array = str(int(single) + 1)
        cluster.submit("--gres=gpu:1", "--array=0-1", f"--job-name={FORGERY.format(array)}")
        watcher.await_holders(single, str(int(array) + 1), array, "")
        assert {job["user"] for job in watcher.status()["jobs"]} == {"nobody"}


def test_a_requeued_job_moves_and_a_crashed_one_goes():
    with Cluster(CONTAIN, shards=8) as cluster:
        watcher = Watcher(cluster.boot())
        job = cluster.submit("--gres=gpu:1")
        watcher.await_holders(job, "", "", "")
        cluster.run("scontrol", "requeuehold", job)
        watcher.await_holders("", "", "", "")
        other = cluster.submit("--gres=gpu:1")
        watcher.await_holders(other, "", "", "")
        cluster.run("scontrol", "update", f"job={job}", "starttime=now")
        cluster.run("scontrol", "release", job)
        watcher.await_holders(other, job, "", "")
        sharers = " ".join(cluster.submit("--gres=shard:1") for _ in range(2))
        watcher.await_holders(other, job, sharers, "")

        rows = cluster.run("ps", "-eo", "pid,args").splitlines()
        stepds = [row.split()[0] for row in rows if f"slurmstepd: [{job}." in row]
        cluster.run("bash", "-c", f"kill -KILL {' '.join(stepds)}")
        watcher.await_holders(other, "", sharers, "")
        assert list(cluster.dir.glob(f"spool-gpu001/gpu001_{job}.*"))


def test_each_node_has_its_own_part_of_wide_and_heterogeneous_jobs():
    with Cluster(CONTAIN, nodes=("gpu001", "gpu002")) as cluster:
        watcher = Watcher(cluster.boot(), "--node-name=gpu002")
        cluster.submit("--gres=gpu:1", "--nodelist=gpu001")
        wide = cluster.submit("--gres=gpu:2", "--nodes=2")
        parts = "--gres=gpu:1", "--nodelist=gpu001", ":", "--gres=gpu:1", "--nodelist=gpu002"
        script = cluster.home / "script"
        script.write_text("#!/bin/sh\nsleep 600\n")
        first = cluster.run("sbatch", "--parsable", *parts, script, uid=NOBODY)
        watcher.await_holders(wide, wide, str(int(first) + 1), "")


def test_under_private_data_a_job_gets_the_gpus_it_has_open():
    with Cluster("PrivateData=jobs") as cluster:
        watcher = Watcher(cluster.boot())
        first = watcher.submit_user_of(0, "--gres=gpu:2")
        watcher.await_holders(first, "", "", "")
        calls = cluster.calls_by(SERVICE)
        second = watcher.submit_user_of(2, "--gres=gpu:1")
        watcher.await_holders(first, "", second, "")
        watcher.let_pass(5)
        assert 0 < calls == cluster.calls_by(SERVICE)
        assert (watcher.free(), watcher.job(first)["user"]) == ([], "nobody")
        said = watcher.doctor()
        assert "PrivateData=jobs" in said
        assert "PrologFlags=Contain" in said


def test_a_frozen_controller_stops_no_reading():
    with Cluster() as cluster:
        job = cluster.boot().submit("--gres=gpu:2")
        wait_for((cluster.home / f"slurm-{job}.out").exists)
        cluster.signal("STOP", "slurmctld.pid")
        watcher = Watcher(cluster)
        reads = set()
        wait_for(lambda: reads.add(watcher.status()["gpus"][3]["read_at"]) or len(reads) > 5)
        assert (watcher.holders(), watcher.free()) == ([""] * 4, [])
        cluster.signal("CONT", "slurmctld.pid")
        watcher.await_holders(job, job, "", "")


def test_squeue_finds_an_allocation_with_no_step():
    with Cluster() as cluster:
        cluster.boot().run("salloc", "--no-shell", "--gres=gpu:1", uid=NOBODY)
        watcher = Watcher(cluster, "--slurm.sweep-interval=10s")
        watcher.await_holders("1", "", "", "")
        cluster.run("scancel", "1")
        watcher.await_holders("", "", "", "")


def test_inside_a_job_only_its_gpus_are_read_and_run_ends_with_it():
    with Cluster() as cluster:
        nvml = StandIn(cluster.boot().dir, gpus=4, links=0)
        cluster.submit("--gres=gpu:1")
        # The daemon leaves Slurm's reach, so that it has to end by itself.
        script = (
            "gpumond status --json >status-$SLURM_JOB_ID; "
            "setsid --fork sh -c 'gpumond run --state-dir run-$SLURM_JOB_ID; echo $? >ended-$0' "
            "$SLURM_JOB_ID; sleep 600"
        )
        jobs = {
            index: cluster.submit("--gres=gpu:1", script=script, uid=uid, env=nvml.variables)
            for index, uid in ((1, NOBODY), (2, OTHER_USER))
        }
        for index, job in jobs.items():
            folder = str(cluster.home / f"run-{job}")

            def read(folder=folder):
                status = ask_daemon(folder, "status")
                return status and [gpu["index"] for gpu in status["gpus"] if gpu["up"]]

            assert wait_for(read) == [index]
            direct = json.loads((cluster.home / f"status-{job}").read_text())
            assert [(gpu["index"], gpu["job_ids"]) for gpu in direct["gpus"]] == [(index, [job])]
        assert [nvml.get(index, "polls") > 0 for index in range(4)] == [False, True, True, False]
        cluster.run("scancel", jobs[1])
        ended = cluster.home / f"ended-{jobs[1]}"
        assert wait_for(lambda: ended.exists() and ended.read_text()) == "0\n"
        assert not (cluster.home / f"ended-{jobs[2]}").exists()


def install(cluster, script, **variables):
    """One of deploy/slurm/, with the variables that a site would keep in /etc/default."""
    copy = shutil.copy(ROOT / "deploy/slurm" / script, cluster.dir / f"{script}.real")
    variables |= cluster.env
    exports = "".join(f"export {name}='{value}'\n" for name, value in variables.items())
    (cluster.dir / script).write_text(f"#!/bin/sh\n{exports}exec {copy}\n")
    (cluster.dir / script).chmod(0o755)


def test_draining():
    def reason():
        return cluster.run("sinfo", "-h", "-o", "%t %E").strip()

    def check(*flags, uid=0):
        return watcher.command("check", "--drain", "--expect-gpus=4", *flags, uid=uid)

    health = "HealthCheckProgram={dir}/gpumond-healthcheck\nHealthCheckInterval=1"
    with Cluster(health) as cluster:
        watcher = Watcher(cluster, "--idle-interval=1s")
        install(cluster, "gpumond-healthcheck", **watcher.env)
        cluster.boot()
        assert check().returncode == 0
        watcher.nvml.set(DRIVER, error=VERSION_MISMATCH)
        wait_for(lambda: not watcher.status()["nvml"]["up"])
        assert watcher.command("check", "--drain", uid=0).returncode == 3  # no GPU is expected
        watcher.nvml.set(DRIVER, error=0)
        watcher.nvml.set(2, error=GPU_LOST)
        wait_for(lambda: watcher.command("check").returncode == 2)
        assert cluster.attempt(cluster.dir / "gpumond-healthcheck").returncode == 2
        assert "not drained" in check(uid=SERVICE).stdout
        assert reason() == "idle none"

        cluster.run("scontrol", "update", "node=gpu001", "state=drain", "reason=new fans")
        assert "left as it is" in check().stdout
        assert reason() == "drain new fans"

        install(cluster, "gpumond-healthcheck", GPUMOND_DRAIN="true", **watcher.env)
        cluster.run("scontrol", "update", "node=gpu001", "state=resume")
        wait_for(lambda: reason().startswith("drain gpumond: GPU 2 lost"))
        watcher.nvml.set(2, error=0)
        wait_for(lambda: check().returncode == 0, 90)
        assert reason().startswith("drain gpumond: GPU 2 lost")


def test_an_xid_drains_under_a_second_user_and_the_reason_follows_the_gravest_fault():
    def checked():
        env = watcher.env | {"GPUMOND_DETECT_BOOT_GRACE": "0"}
        cluster.attempt(*GPUMOND, "check", "--drain", "--drain-on=gpu_fault,typo", env=env)
        return cluster.run("sinfo", "-h", "-o", "%E").strip()

    with Cluster(CONTAIN) as cluster:
        watcher = Watcher(cluster, "--idle-interval=1s", "--slurm.jitter=0", "--expect.gpus=4")
        cluster.boot()
        for times, uid in enumerate((NOBODY, NOBODY, OTHER_USER), 1):
            job = cluster.submit("--gres=gpu:4", "--output=/dev/null", uid=uid)
            watcher.await_holders(job, job, job, job)
            watcher.nvml.set(1, xid=109, xids=1)
            wait_for(lambda n=times: watcher.status()["gpus"][1]["xids"].get("109") == n)
            assert checked().startswith("gpumond: GPU 1 xid_reset" if times == 3 else "none")
            cluster.run("scancel", job)
            watcher.await_holders("", "", "", "")
        watcher.nvml.set(DRIVER, error=VERSION_MISMATCH)
        wait_for(lambda: not watcher.status()["nvml"]["up"])
        assert checked().startswith("gpumond: NVIDIA driver: NVML library and driver version")


def test_the_epilog_writes_as_the_user_and_never_fails():
    with Cluster("Epilog={dir}/gpumond-epilog") as cluster:
        watcher = Watcher(cluster)
        install(cluster, "gpumond-epilog", **watcher.env)
        cluster.boot()
        secret = cluster.home / "roots-file"
        secret.write_text("untouched")
        options = "--gres=gpu:2", "--output=out %j-%N", "--array=3"
        honest = cluster.submit(*options, script="echo own output; exec sleep 600")
        swap = f"ln -sf {secret} slurm-$SLURM_JOB_ID.out; exec sleep 600"
        swapper = cluster.submit("--gres=gpu:1", script=swap)
        wait_for(
            lambda: all((watcher.job(j) or {}).get("working_seconds") for j in (honest, swapper))
        )
        cluster.run("scancel", honest, swapper)

        [output] = cluster.home.glob(f"out {honest}-*")
        wait_for(lambda: "Energy:" in output.read_text())
        wait_for(lambda: "gpumond epilog" not in cluster.run("ps", "-eww", "-o", "args"))
        print(output.read_text(), file=sys.stderr)
        assert output.read_text().startswith("own output\n")
        assert f"gpumond: job {honest} on " in output.read_text()
        assert f"Energy: {energy(watcher.job(honest)['energy_joules'])}" in output.read_text()
        assert secret.read_text() == "untouched"

        install(cluster, "gpumond-epilog", GPUMOND_STATE_DIR="/nowhere")
        cluster.run("srun", "--gres=gpu:1", "true", uid=NOBODY)
        wait_for(lambda: cluster.run("sinfo", "-h", "-o", "%t").strip() == "idle")


def test_the_epilog_finds_every_output_and_a_slurm_that_is_not_on_its_path():
    name = "100%j %% $(touch pwned)\n'é'"
    host = os.uname().nodename.partition(".")[0]
    cases = {
        "{0:05}.out": ["--output=%5j.out"],
        "50%-%j-{0}": ["--output=50%%-%%j-%J"],
        name + "-{0:010}": ["--output=%x-%12j", f"--job-name={name}"],
        "{0:03}_07": ["--output=%3A_%2a", "--array=7"],
        "slurm-{0}_3.out": ["--array=3"],
        f"nobody-{host}-00-0-batch-4294967294-%z": ["--output=%u-%3N-%2n-%t-%s-%a-%z"],
        "raw-%j": ["--output={home}/raw-\\%j"],
        "d%j/slurm-{0}.out": ["--chdir={home}/d%j"],
    }
    with Cluster("Epilog={dir}/gpumond-epilog", shards=8) as cluster:
        watcher = Watcher(cluster)
        install(cluster, "gpumond-epilog", **watcher.env)
        cluster.boot()
        cluster.run("mkdir", "d%j", uid=NOBODY)
        outputs = {}
        for path, options in cases.items():
            words = [option.format(home=cluster.home) for option in options]
            job = cluster.submit("--gres=shard:1", *words)
            outputs[job] = cluster.home / path.format(int(job))
        wait_for(lambda: all((watcher.job(job) or {}).get("allocated_seconds") for job in outputs))
        assert [path for path in outputs.values() if not path.exists()] == []

        # In the cluster's own mounts, Slurm's commands now work only under /opt/slurm.
        moved = cluster.dir / "opt/slurm/bin"
        moved.mkdir(parents=True)
        for program in "squeue", "scontrol":
            shutil.copy(shutil.which(program), moved)
            cluster.run("mount", "--bind", cluster.dir / "gres.conf", shutil.which(program))
        cluster.run(
            "mount", "-t", "overlay", "-o", f"lowerdir={cluster.dir}/opt:/opt", "opt", "/opt"
        )
        cluster.run("scancel", *outputs)
        for job, path in outputs.items():
            wait_for(lambda job=job, path=path: f"gpumond: job {job} on " in path.read_text(), 60)
        assert not list(cluster.home.rglob("pwned"))
