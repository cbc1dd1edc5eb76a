"""`gpumond reclaim` with real Slurm, Prometheus and Alertmanager, and stand-in GPUs."""

import contextlib
import json
import os
import sys

import pytest

from gpumond.jobs.scheduler import local_scheduler
from gpumond.model.errors import UserError
from tests.support.daemon import GPUMOND, free_port, wait_for
from tests.support.mail import mail_server
from tests.support.prometheus import ROOT, prometheus
from tests.support.slurm import NOBODY, Cluster
from tests.support.standin import StandIn
from tests.system.test_fleet import alertmanager, webhook

pytestmark = pytest.mark.system

NODES = "gpu001", "gpu002"
SERVICE = 1  # the uid of daemon
SPINNING = {"utilization": 100, "memory_activity": 0, "sm_activity": 0, "power_mw": 130_000}
POLICY = """
quiet = "10s"
[mail]
sender = "reclaim@example.org"
domain = "example.org"
host = "127.0.0.1"
port = {port}
[exempt]
accounts = ["bench"]
[[rule]]
partitions = ["gpu"]
hang = {{ warn_after = "10s", end_after = "20s", action = "requeue" }}
"""
# As on storage that is very slow: the kernel holds it in disk sleep until its child opens the FIFO.
CHECKPOINT = """
import os
os.mkfifo("checkpoint")
opening = os.POSIX_SPAWN_OPEN, 3, "checkpoint", os.O_WRONLY, 0
os.posix_spawn("/bin/true", ["true"], {}, file_actions=[opening])
"""


def start_daemon(cluster, node):
    (folder := cluster.dir / node).mkdir()
    nvml, address = StandIn(folder, gpus=3, links=0), f"127.0.0.1:{free_port()}"
    flags = f"--node-name={node}", f"--slurm.node-name={node}", "--slurm.jitter=0"
    flags += f"--web.listen-address={address}", f"--state-dir={cluster.home / node}"
    flags += "--detect.hang-after=10s", "--interval=500ms"
    cluster.start(f"gpumond-{node}", *GPUMOND, "run", *flags, uid=SERVICE, env=nvml.variables)
    return nvml, address


def test_a_hung_job_is_warned_and_requeued_and_a_checkpoint_and_an_exempt_job_are_not(tmp_path):
    mails = []
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(Cluster("PrologFlags=Contain", NODES, minors=range(3)))
        stack.enter_context(cluster.network())
        # With no cgroups the whole machine's dirty pages would count, and other tests make some.
        (meminfo := cluster.dir / "meminfo").write_text("Dirty:  12 kB\nWriteback:  0 kB\n")
        cluster.boot().run("mount", "--bind", meminfo, "/proc/meminfo")
        (cluster.home / "save.py").write_text(CHECKPOINT)
        hung = cluster.submit("--nodes=2", "--gres=gpu:1", "--job-name=x\nBcc: eve@example.org")
        saving = cluster.submit("--nodes=2", "--gres=gpu:1", script=f"{sys.executable} save.py")
        exempt = cluster.submit("--nodes=2", "--gres=gpu:1", "--account=bench")
        drivers, targets = zip(*(start_daemon(cluster, node) for node in NODES), strict=True)
        for nvml in drivers:
            for index in range(3):
                nvml.set(index, **SPINNING)
        hook, relay = map(stack.enter_context, (webhook([]), mail_server(mails)))
        manager = stack.enter_context(alertmanager(tmp_path, hook, relay))
        groups = [{"targets": list(targets), "labels": {"cluster": "sandbox"}}]
        server = stack.enter_context(prometheus(tmp_path, groups, manager))
        (policy := tmp_path / "policy.toml").write_text(POLICY.format(port=relay.split(":")[1]))

        def reclaim(*flags, policy=policy):
            given = f"--policy={policy}", f"--records={tmp_path}/records"
            said = cluster.run(
                *GPUMOND, "reclaim", f"--prometheus.url={server.url}", *given, *flags
            )
            print(said)
            return {line.split()[1]: line for line in said.splitlines()}

        def letters():
            return [(to, m["Subject"]) for to, m in mails if m["From"] == "reclaim@example.org"]

        def await_quiet(seconds):
            checked, quiet = (f"gpumond_job_{n}_timestamp_seconds" for n in ("stop_check", "quiet"))
            lasted = f"{checked}{{job_id='{hung}'}} - on (instance, job_id) {quiet} >= {seconds}"
            wait_for(lambda: len(server.query(lasted)) == len(NODES), 120)

        await_quiet(10)
        wait_for(lambda: reclaim()[hung].endswith("would warn its owner"), 60)
        assert "left alone" in reclaim(policy=ROOT / "systemd/reclaim.toml")[hung]
        assert not letters()
        wait_for(lambda: reclaim("--apply")[hung].endswith("warned its owner"), 60)
        await_quiet(20)
        said = wait_for(lambda: "requeued it" in (s := reclaim("--apply"))[hung] and s, 90)

        assert "writing a checkpoint on gpu001" in said[saving]
        assert said[saving].endswith("(a thread waited for storage)")
        assert said[exempt].endswith("it is exempt")
        rows = cluster.run("squeue", "-h", "-O", "JobID,RestartCnt,State").splitlines()
        jobs = {
            job: (restarts, state == "RUNNING") for job, restarts, state in map(str.split, rows)
        }
        assert jobs == {hung: ("1", False), saving: ("0", True), exempt: ("0", True)}
        assert letters() == [
            (["nobody@example.org"], f"Job {hung} is hung, and will be requeued"),
            (["nobody@example.org"], f"Job {hung} was requeued, as it was hung"),
        ]
        print(*(mail.get_content() for _, mail in mails if "requeued" in mail["Subject"]), sep="\n")
        entry = json.loads((tmp_path / "records/actions.jsonl").read_text().splitlines()[-1])
        assert (entry["action"], entry["outcome"], *entry["nodes"]) == ("requeue", "done", *NODES)
        wait_for(lambda: any(m["Subject"].startswith(f"Job {hung} hangs") for _, m in mails))
        assert server.query(f'ALERTS{{alertname="GpuJobHung",job_id="{exempt}",partition="gpu"}}')


def test_slurm_ends_one_task_of_an_array_all_of_a_heterogeneous_job_and_no_more(monkeypatch):
    with Cluster(nodes=NODES) as cluster, cluster.boot().network():
        monkeypatch.setenv("SLURM_CONF", cluster.env["SLURM_CONF"])
        monkeypatch.setenv("SCANCEL_PARTITION", "other")
        slurm = local_scheduler()

        def running():
            return set(cluster.run("squeue", "-h", "-t", "R", "-o", "%i").split())

        array = cluster.submit("--array=0-1", "--account=physics")
        fixed = cluster.submit("--no-requeue")
        (script := cluster.home / "parts").write_text("#!/bin/sh\nexec sleep 600\n")
        parts = "-w", NODES[0], ":", "-w", NODES[1], script
        mixed = cluster.run("sbatch", "--parsable", *parts, uid=NOBODY).strip()
        wait_for(lambda: len(running()) == 5)

        task = slurm.describe(array)  # the last task has the array's number
        assert (task.name, task.user, task.uid) == (f"{array}_1", "nobody", NOBODY)
        assert task.requeueable and task.parts[0][2:] == ("gpu", "", "physics")
        assert abs(task.start - os.path.getmtime(script)) < 60  # noqa: PTH204
        whole = slurm.describe(str(int(mixed) + 1))
        assert whole == slurm.describe(mixed)
        assert [part.nodes for part in whole.parts] == [(node,) for node in NODES]
        assert not slurm.describe(fixed).requeueable
        with pytest.raises(UserError, match="still runs"):
            slurm.end(slurm.describe(fixed), "requeue")
        slurm.end(task, "cancel")
        slurm.end(whole, "requeue")
        assert running() == {f"{array}_0", fixed}
        cluster.run("scontrol", "suspend", fixed)
        assert slurm.describe(fixed).state == "suspended"
        assert slurm.describe("999") is None and slurm.describe("--me") is None
