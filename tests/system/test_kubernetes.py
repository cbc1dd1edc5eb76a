"""The chart and the Dockerfile's image on a real kubelet. NVIDIA's parts are stand-ins.

The tests share one cluster, and are the steps of one story, in their order.
"""

import base64
import copy
import json
from typing import NamedTuple

import pytest
import yaml

from tests.support.daemon import GPUMOND, samples
from tests.support.kube.cluster import HERE, IMAGE, NODE, running, stage
from tests.support.prometheus import DEPLOY, load
from tests.support.standin import uuid

pytestmark = [pytest.mark.system, pytest.mark.alone]

CHART = DEPLOY / "helm/gpumond"
# Under emulation everything takes many times the CPU.
VALUES = f"--set=image={IMAGE},resources.requests.cpu=1,resources.limits.cpu=2"
SOONER = "--set=settings.detect.pause=20s"  # so that the straggler is found in under a minute
RELEASE = "gpumond", CHART, "--namespace=monitoring", VALUES, SOONER
JOB = "vision/train"
WORKING = "utilization=100 memory_activity=55 sm_activity=88 power_mw=571500"
WAITING = "utilization=100 memory_activity=1 sm_activity=12 power_mw=125000"
UNCONTAINED_ECC = 95  # an XID that calls for a reset


class Rank(NamedTuple):
    pod: str
    pid: int
    gpu: int


class Monitor:
    """Our pod, as a client on the node sees it."""

    def __init__(self, cluster):
        self._cluster, self.login = cluster, None

    def pods(self):
        return self._cluster.get("pods", "--namespace=monitoring")["items"]

    def await_pod(self, but=None):
        def ready():
            return [
                pod
                for pod in self.pods()
                if pod["metadata"]["uid"] != but
                and any(one["ready"] for one in pod["status"].get("containerStatuses", ()))
            ]

        [self.pod] = self._cluster.until(ready)

    def secret(self):
        data = self._cluster.get("secret/gpumond", "--namespace=monitoring")["data"]
        return ":".join(base64.b64decode(data[key]).decode() for key in ("username", "password"))

    def curl(self, path, options):
        return self._cluster.node.wait(
            f"curl -s {options} {self.pod['status']['podIP']}:9466{path}"
        )

    def status(self):
        return json.loads(self.curl("/api/v1/status", f"--fail --user {self.login}"))

    def samples(self, name):
        return samples(self.curl("/metrics", f"--fail --user {self.login}"), name)

    def job(self):
        return next((job for job in self.status()["jobs"] if job["job_id"] == JOB), {})

    def holders(self, name="gpumond_gpu_pod_info"):
        labels = [one.labels for one in self.samples(name) if one.labels.get("pod")]
        return {(int(one["gpu"]), one["namespace"], one["pod"], one["container"]) for one in labels}


def holders(ranks):
    return {(rank.gpu, "vision", rank.pod, "worker") for rank in ranks}


@pytest.fixture(scope="module")
def cluster():
    with running() as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def logs(cluster):
    yield  # pytest shows them if the test has failed
    print(cluster.logs())


@pytest.fixture(scope="module")
def installed(cluster):
    """While the node has no label that says it has GPUs."""
    cluster.run("helm", "install", *RELEASE, "--create-namespace")

    def status():
        return cluster.get("daemonset/gpumond", "--namespace=monitoring")["status"]

    cluster.until(lambda: status().get("observedGeneration"))
    return status()


@pytest.fixture(scope="module")
def monitor(cluster, installed):
    monitor = Monitor(cluster)
    with stage("our pod"):
        cluster.kubectl("taint", "node", NODE, "nvidia.com/gpu=present:NoSchedule")
        cluster.kubectl("label", "node", NODE, "nvidia.com/gpu.present=true")
        monitor.await_pod()
        cluster.kubectl("taint", "node", NODE, "nvidia.com/gpu-")
    monitor.login = monitor.secret()
    return monitor


@pytest.fixture(scope="module")
def ranks(cluster, monitor):
    """The first waits for the second. Each is known by its environment, and not through gpumond."""

    def start(pod, load):
        script = f"""
            pid=$(for pid in $(pgrep -f '^python /app/train.py'); do
                grep -q '/{pod["uid"]}/' /proc/$pid/mountinfo && echo $pid; done | grep .)
            gpu=$(grep -z ^NVIDIA_VISIBLE_DEVICES= /proc/$pid/environ | tr -d '\\0' | tail -c1)
            gpuset $gpu {load} memory_mib=40960 pids=$pid
            echo $pid $gpu"""
        return Rank(pod["name"], *map(int, cluster.node.wait(script).split()))

    with stage("the job's pods"):
        cluster.kubectl("apply", "--filename", HERE / "job.yaml")
        cluster.until(lambda: cluster.get("job/train", "-n", "vision")["status"].get("ready") == 2)
        pods = [pod["metadata"] for pod in cluster.get("pods", "-n", "vision")["items"]]
        first, second = sorted(pods, key=lambda pod: pod["name"])  # train-INDEX-SUFFIX
        return start(first, WAITING), start(second, WORKING)


def render(cluster, *options):
    text = cluster.run("helm", "template", *RELEASE, *options)
    return {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(text) if one}


def test_the_optional_objects_are_the_projects_own_files(cluster):
    optional = [f"--set={name}.enabled=true" for name in ("serviceMonitor", "rules", "dashboards")]
    cluster.run("helm", "lint", "--strict", *RELEASE[1:], *optional)
    objects = render(cluster, *optional)
    assert len(objects) == len(render(cluster)) + 3
    groups = load("prometheus/recording.yml")["groups"] + load("prometheus/alerts.yml")["groups"]
    assert objects["PrometheusRule", "gpumond"]["spec"] == {"groups": groups}
    dashboards = (DEPLOY / "grafana/dashboards").iterdir()
    files = {f"gpumond-{path.name}": path.read_text() for path in dashboards}
    assert objects["ConfigMap", "gpumond-dashboards"]["data"] == files

    scrape, service = objects["ServiceMonitor", "gpumond"]["spec"], objects["Service", "gpumond"]
    assert scrape["selector"]["matchLabels"] == service["metadata"]["labels"]
    [endpoint], [port] = scrape["endpoints"], service["spec"]["ports"]
    assert endpoint["port"] == port["name"]
    for source in endpoint["basicAuth"].values():
        assert source["key"] in objects["Secret", source["name"]]["data"]


def test_no_pod_runs_on_a_node_without_gpus(installed):
    assert installed["desiredNumberScheduled"] == 0


def test_the_pod_sees_every_gpu_and_holds_none(cluster, monitor):
    status = monitor.status()
    assert (status["node"], status["source"]) == (NODE, "nvml")
    assert [(gpu["uuid"], gpu["up"]) for gpu in status["gpus"]] == [
        (uuid(index), True) for index in range(4)
    ]
    cluster.until(lambda: all(gpu["free"] for gpu in monitor.status()["gpus"]))
    process = cluster.node.run("cat /proc/$(pgrep -of 'bin/gpumond run$')/status")
    for line in "CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2":
        assert line in process


def test_each_gpu_gets_its_pod_and_both_one_job(cluster, monitor, ranks):
    cluster.until(lambda: monitor.holders() == holders(ranks))
    job = cluster.until(monitor.job)
    assert (job["gpus"], job["account"]) == (sorted(rank.gpu for rank in ranks), "vision")

    def processes():
        of_gpus = enumerate(gpu["processes"] or () for gpu in monitor.status()["gpus"])
        return {(gpu, one["pid"], one["job_id"]) for gpu, found in of_gpus for one in found}

    cluster.until(lambda: processes() == {(rank.gpu, rank.pid, JOB) for rank in ranks})
    cluster.until(lambda: monitor.job()["host_memory_source"] == "cgroup")


def test_names_need_the_password(monitor, ranks):
    for path in "/metrics", "/api/v1/status":
        assert "vision" in monitor.curl(path, f"--user {monitor.login}")
        for options in "", "--user prometheus:wrong":
            assert monitor.curl(path, options) == "a password is needed"


def test_the_straggler_is_found(cluster, monitor, ranks):
    [finding] = cluster.until(lambda: monitor.status()["findings"])
    assert (finding["kind"], finding["job_id"]) == ("straggler", JOB)
    assert finding["suspects"] == [ranks[1].gpu]


def assert_same_account(cluster, monitor, ranks, before):
    cluster.until(lambda: monitor.holders() == holders(ranks))
    cluster.until(lambda: monitor.job().get("gpus"))
    [after] = (job for job in monitor.status()["jobs"] if job["account"] == "vision")
    assert (after["job_id"], after["gpus"], after["end"]) == (JOB, before["gpus"], None)
    assert after["start"] == pytest.approx(before["start"], abs=2)
    for name in "energy_joules", "waiting_seconds":
        assert after[name] >= before[name] > 0


def test_the_account_outlasts_the_kubelet(cluster, monitor, ranks):
    def heartbeat():
        conditions = cluster.get("node", NODE)["status"]["conditions"]
        return next(one["lastHeartbeatTime"] for one in conditions if one["type"] == "Ready")

    before, last = monitor.job(), heartbeat()
    with stage("restart of the kubelet"):
        cluster.node.run("systemctl restart kubelet")
        cluster.until(lambda: heartbeat() != last and cluster.offers_gpus())
        # A new pod's GPU shows only once gpumond has had a whole answer from the new kubelet.
        cluster.kubectl("apply", "--filename", HERE / "idle-pod.yaml")
        cluster.until(lambda: any(pod == "idle" for _, _, pod, _ in monitor.holders()))
        cluster.kubectl("delete", "--filename", HERE / "idle-pod.yaml")
    assert_same_account(cluster, monitor, ranks, before)


def marks(cluster):
    node = cluster.get("node", NODE)
    conditions = (one["type"] for one in node["status"]["conditions"] if one["status"] == "True")
    return {*conditions, *(one["key"] for one in node["spec"].get("taints", ()))} - {"Ready"}


def test_the_account_an_xid_and_the_password_outlast_our_pod(cluster, monitor, ranks):
    def xids():
        found = monitor.samples("gpumond_gpu_xid_errors_total")
        return [(one.labels["uuid"], one.labels["xid"], one.value) for one in found if one.value]

    raised = [(uuid(ranks[0].gpu), str(UNCONTAINED_ECC), 1)]
    cluster.node.run(f"gpuset {ranks[0].gpu} xid={UNCONTAINED_ECC} xids=1")
    cluster.until(lambda: xids() == raised)
    before = monitor.job()
    assert not marks(cluster)  # they are off by default
    more = "--set=settings.compat=dcgm", "--set=onFault={condition,taint}"
    with stage("upgrade"):
        cluster.run("helm", "upgrade", *RELEASE, *more)
        monitor.await_pod(but=monitor.pod["metadata"]["uid"])
    assert monitor.secret() == monitor.login
    assert_same_account(cluster, monitor, ranks, before)
    assert xids() == raised


def test_dcgms_metrics_have_the_pods_labels(monitor, ranks):
    assert monitor.holders("DCGM_FI_DEV_GPU_UTIL") == holders(ranks)


def test_the_xid_marks_the_node(cluster, monitor):
    cluster.until(lambda: marks(cluster) == {"GpumondGpuFault", "gpumond/gpu-fault"})


def test_the_pod_may_change_no_other_node_and_no_label(cluster, monitor):
    other = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "gpu02"}}
    cluster.kubectl("create", "--filename=-", text=json.dumps(other))
    pod = "--bound-object-kind=Pod", f"--bound-object-name={monitor.pod['metadata']['name']}"
    token = cluster.kubectl("create", "token", "gpumond", "--namespace=monitoring", *pod).strip()
    cluster.kubectl("config", "set-credentials", "pod", f"--token={token}")

    def refusal(*change):
        return cluster.attempt("kubectl", "--user=pod", *change).stderr

    assert "only its own node" in refusal("taint", "node", "gpu02", "test=1:NoSchedule")
    assert "a node's labels" in refusal("label", "node", NODE, "test=1")


def test_why_names_the_late_pods_line(cluster, ranks):
    script = list(yaml.safe_load_all((HERE / "job.yaml").read_text()))[1]["data"]["train.py"]
    [line] = (n for n, text in enumerate(script.split("\n"), 1) if text.endswith("the late line"))

    def answer():
        """Under emulation py-spy can run out of time, so it may need another try."""
        done = cluster.attempt(*GPUMOND, "why", JOB, "--timeout=3m")
        print(done.stdout, done.stderr)
        return "all_reduce" in done.stdout and "augment" in done.stdout and done.stdout

    with stage("why"):
        headline = " ".join(cluster.until(answer).split("\n\n")[0].split())
    assert ranks[1].pod in headline and f"train.py:{line}" in headline
    assert ranks[0].pod not in headline


@pytest.fixture(scope="module")
def restart_with(cluster, monitor, ranks):
    """Starts our pod again as the chart made it, but for one change and with no state."""
    where = "daemonset/gpumond", "--namespace=monitoring"
    original = cluster.get(*where)["spec"]["template"]["spec"]

    def restart(change):
        spec = copy.deepcopy(original)
        [state] = (one for one in spec["volumes"] if one["name"] == "state")
        del state["hostPath"]
        state["emptyDir"] = {}
        change(spec, spec["containers"][0])
        patch = [{"op": "replace", "path": "/spec/template/spec", "value": spec}]
        with stage("a changed pod"):
            cluster.kubectl("patch", *where, "--type=json", f"--patch={json.dumps(patch)}")
            monitor.await_pod(but=monitor.pod["metadata"]["uid"])

    return restart


def test_it_needs_root_its_role_and_its_folder(cluster, monitor, restart_with):
    """Each loss shows by itself, so one pod does for all three."""

    def change(pod, container):
        container["securityContext"]["runAsUser"] = 9466
        pod["serviceAccountName"] = pod["serviceAccount"] = "default"

    def parts():
        return {one.labels["part"]: one.value for one in monitor.samples("gpumond_scheduler_up")}

    restart_with(change)
    cluster.until(lambda: parts() == {"kubelet": 0, "api_server": 0})
    assert not monitor.holders()
    assert not any(one.value for one in monitor.samples("gpumond_gpu_xid_errors_total"))


def test_it_needs_the_hosts_pids_and_cgroups(cluster, monitor, ranks, restart_with):
    def change(pod, container):
        pod["hostPID"] = False
        mounts = container["volumeMounts"]
        mounts[:] = [one for one in mounts if one["name"] != "cgroups"]

    restart_with(change)
    job = cluster.until(monitor.job)
    assert (job["cpu_seconds"], job["host_memory_used_bytes"]) == (None, None)
    [process] = cluster.until(lambda: monitor.status()["gpus"][ranks[0].gpu]["processes"])
    assert process["job_id"] is None
