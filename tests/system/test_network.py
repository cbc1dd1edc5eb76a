"""A flapping port under a two-node job, with real Slurm, Prometheus and Alertmanager."""

import contextlib
import json
import sys

import pytest

from tests.support.daemon import GPUMOND, Daemon, gpumond, wait_for
from tests.support.mail import mail_server
from tests.support.prometheus import prometheus
from tests.support.slurm import Cluster
from tests.support.standin import StandIn
from tests.support.sysfs import Sysfs
from tests.system.test_fleet import alertmanager, webhook

pytestmark = pytest.mark.system

# The daemon, with the detector's minutes as seconds.
HURRIED = """
from gpumond.detect import constants as c
from gpumond.model import port
c.WAITING_SECONDS, c.RECENT_SECONDS, c.BUCKET_SECONDS, port.PORT_SECONDS = 12, 8, 2, 4
import gpumond.__main__
"""
WAITING = {"utilization": 100, "graphics_activity": 100, "sm_activity": 43, "power_mw": 350_000}


def test_a_flapping_port_is_named_as_the_cause_of_a_two_node_jobs_waiting(tmp_path):
    notices, mails, nodes = [], [], {}
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(Cluster("PrologFlags=Contain", nodes=("n5", "n6"))).boot()
        stack.enter_context(cluster.network())
        for number, name in enumerate(cluster.nodes):
            (folder := tmp_path / name).mkdir()
            nvml = StandIn(folder, gpus=4, links=0, uuid_offset=4 * number, **WAITING)
            sysfs = Sysfs(folder / "sys")
            flags = "--node-name", name, "--host.sysfs", sysfs.root, "--interval", "200ms"
            flags += "--detect.boot-grace", "0", "--slurm.jitter", "0"
            command = cluster.inside([sys.executable, "-c", HURRIED], 0)
            env = cluster.env | nvml.variables
            nodes[name] = stack.enter_context(Daemon(folder, *flags, env=env, command=command))
        hook, smarthost = map(stack.enter_context, (webhook(notices), mail_server(mails)))
        manager = stack.enter_context(alertmanager(tmp_path, hook, smarthost))
        targets = [{"targets": [node.address for node in nodes.values()]}]
        server = stack.enter_context(prometheus(tmp_path, targets, manager))
        job = cluster.submit("--nodes=2", "--gres=gpu:4")
        n6 = nodes["n6"]
        wait_for(lambda: n6.samples("gpumond_job_info") and n6.samples("gpumond_port_up"))
        sysfs.count("mlx5_3", link_downed=4)

        def summaries(receiver):
            own = (notice for notice in notices if notice["receiver"] == receiver)
            return {alert["annotations"]["summary"] for one in own for alert in one["alerts"]}

        wait_for(lambda: mails and summaries("operators"), 120)
        recipients, mail = mails[0]
        assert recipients == ["nobody@example.org"]
        assert mail["Subject"] == f"Job {job} waits 60% of the time; mlx5_3 on n6 went down 4 times"
        assert summaries("operators") == {
            f"network_fault on mlx5_3 of n6: port_flapping, went down 4 times, in job {job}"
        }
        [waiting] = wait_for(lambda: [f for f in n6.status()["findings"] if f["kind"] == "waiting"])
        assert waiting["cause"] == "port" and "mlx5_3 went down 4 times" in waiting["evidence"]

        words = "job", job, "--prometheus.url", server.url
        report = json.loads(gpumond(*words, "--json").stdout)
        assert report["verdict"]["text"].endswith("of the time; mlx5_3 on n6 went down 4 times")
        assert {gpu["node"] for gpu in report["gpus"]} == {"n5", "n6"}
        assert "not your program" in report["advice"][0]["action"]

        drain = "check", "--state-dir", n6.state_dir, "--drain", "--drain-on", "network_fault"
        cluster.attempt(*GPUMOND, *drain, env={"GPUMOND_NODE_NAME": "n6"})
        assert "mlx5_3 went down 4 times" in cluster.run("sinfo", "-h", "-n", "n6", "-o", "%E")
