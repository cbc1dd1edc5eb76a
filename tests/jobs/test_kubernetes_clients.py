"""The clients of the kubelet and the API server, and the daemon on top of them."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpumond.daemon.config import Config
from gpumond.daemon.kept import State
from gpumond.daemon.pipeline import Pipeline
from gpumond.jobs.kubernetes import Kubernetes, kubelet, services
from gpumond.jobs.kubernetes.api import Api, ApiError
from gpumond.jobs.kubernetes.devices import claimable
from gpumond.jobs.kubernetes.pods import watch_pods
from gpumond.jobs.settings import JobSettings, KubernetesSettings
from gpumond.model.job import Hold, PodHold
from tests.support import kube_mocks as mocks
from tests.support.kube_mocks import field, listed, pod, until

DATA = Path(__file__).parents[1] / "data/kubernetes"


@pytest.fixture
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kube")  # a socket's path must be short
    with (
        mocks.kubelet(folder / "sock", listed("ml/a-0", "GPU-0")) as node,
        mocks.api_server(folder, [pod("ml/a-0", ("batch/v1", "Job", "a"))]) as server,
    ):
        settings = KubernetesSettings(folder / "sock", server.url, folder)
        yield SimpleNamespace(kubelet=node, server=server, settings=settings, api=Api(settings))
        server.events.put(None)


def ids(cluster):
    listing = kubelet.list_pods(cluster.settings.socket)
    return {
        name.name: sorted(d.id for d in devices) for name, devices in listing.items() if devices
    }


def test_a_real_kubelets_replies(cluster):
    uuid = "GPU-00000000-0000-0000-0000-00000000000"
    cluster.kubelet.reply = (DATA / "running.bin").read_bytes()
    assert ids(cluster) == {
        "two-gpus": [f"{uuid}0", f"{uuid}3"],
        "indexed-0-9d6sk": [f"{uuid}1"],
        "indexed-1-4htsl": [f"{uuid}2"],
    }
    cluster.kubelet.reply = (DATA / "time-sliced.bin").read_bytes()
    assert ids(cluster)["sliced-ktpt5"] == [f"{uuid}3::0", f"{uuid}3::1"]


def test_a_reply_may_exceed_4_mib_but_not_the_limit(cluster, monkeypatch):
    cluster.kubelet.reply = field(9, bytes(5 * 2**20)) + cluster.kubelet.reply
    assert ids(cluster) == {"a-0": ["GPU-0"]}
    monkeypatch.setattr(kubelet, "MOST_BYTES", 2**20)
    with pytest.raises(kubelet.KubeletError, match="over 1 MiB"):
        ids(cluster)


@pytest.mark.parametrize(
    ("reply", "status", "said"),
    [
        (None, "0", "timed out"),
        (b"", "8", "gRPC status '8'"),
        (listed("ml/a", "GPU-0")[:-3], "0", "cut short"),
        (b"\xff" * 20, "0", "too long"),
        (b"\x0a", "0", "cannot read"),
    ],
)
def test_a_kubelet_that_fails(cluster, monkeypatch, reply, status, said):
    monkeypatch.setattr(kubelet, "SECONDS", 0.05 if reply is None else 30)
    cluster.kubelet.reply, cluster.kubelet.status = reply, status
    with pytest.raises(kubelet.KubeletError, match=said):
        ids(cluster)


def test_a_watch_resumes_with_the_new_token_and_ends_when_its_version_is_gone(cluster):
    server, watch = cluster.server, watch_pods(cluster.api, "gpu001")
    assert [name.name for name in next(watch)] == ["a-0"]
    (cluster.settings.service_account / "token").write_text("second")
    for event in (
        ("ADDED", pod("ml/b", resourceVersion="2")),
        ("DELETED", pod("ml/a-0", resourceVersion="3")),
        ("BOOKMARK", {"metadata": {"resourceVersion": "7"}}),
        None,
        ("ERROR", {"kind": "Status", "status": "Failure", "code": 410}),
    ):
        server.events.put(event)
    assert [[name.name for name in pods] for pods in watch] == [["a-0", "b"], *[["b"]] * 3]
    assert {query["fieldSelector"] for _, query, _ in server.requests} == {"spec.nodeName=gpu001"}
    asked = [(query["resourceVersion"], token) for _, query, token in server.requests]
    assert asked == [("0", "Bearer first"), ("1", "Bearer first"), ("7", "Bearer second")]


def test_a_server_with_another_certificate_gets_no_token(cluster):
    mocks.certify(cluster.settings.service_account, "ca")
    with pytest.raises(ApiError, match="CERTIFICATE_VERIFY_FAILED"):
        next(watch_pods(cluster.api, "gpu001"))
    assert not cluster.server.requests


def test_retries_slow_down(monkeypatch):
    waits = []

    def refuse():
        raise ApiError("refused")

    closed = SimpleNamespace(wait=lambda seconds: waits.append(seconds) or len(waits) == 8)
    monkeypatch.setattr(services.random, "uniform", max)
    monkeypatch.setattr(services, "CPU_SHARE", 1e9)
    asking = services.Follower(refuse, 0.5, closed, True)
    until(lambda: len(waits) == 8)
    assert (waits, asking.latest) == ([1, 2, 4, 8, 16, 30, 30, 30], (None, "refused"))


def test_the_kubelet_is_asked_less_often_while_no_pod_changes(cluster, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(services, "time", clock)
    monkeypatch.setattr(services, "Follower", lambda ask, *_: SimpleNamespace(ask=ask))
    both, asked = services.Services(cluster.api, "gpu001", cluster.settings.socket), []
    for now in range(0, 60, 2):
        clock.monotonic = lambda now=now: now
        both._pods.latest = {"pod": "Pending" if now < 54 else "Running"}, ""
        asked += [now for _ in both._kubelet.ask()]
    assert asked == [*range(0, 30, 2), 38, 48, 54, 56, 58]


@pytest.mark.parametrize("version", ["v1", "v1beta1"])
def test_resource_slices_give_uuids(cluster, version):
    about = {"attributes": {"uuid": {"string": "GPU-2"}, "index": {"int": 0}}}
    devices = [{"name": "gpu-0", **(about if version == "v1" else {"basic": about})}, {"name": "x"}]
    path = f"/apis/resource.k8s.io/{version}/resourceslices"
    cluster.server.items[path] = [{"spec": {"devices": devices}}]
    assert claimable(cluster.api, "gpu001") == {"gpu-0": "GPU-2"}


def test_doctor(cluster):
    def lines():
        found = Kubernetes(JobSettings("gpu001", kubernetes=cluster.settings)).examine([], [])
        return {line.topic: (line.level, line.text) for line in found}

    well = lines()
    assert well["kubelet"] == ("ok", "pods with GPUs: 1 of 1")
    assert well["API server"] == ("ok", "pods on gpu001: 1")
    assert well["cgroups"][0] == "limit"
    cluster.server.items["/api/v1/pods"] = []
    assert lines()["API server"] == ("FAIL", "it has no pod on a node 'gpu001'")
    cluster.server.status = 403
    cluster.settings.socket.unlink()
    assert [level for level, _ in lines().values()] == ["FAIL", "FAIL"]
    assert "answers 403" in lines()["API server"][1]


def test_the_daemon_goes_on_while_both_fail(cluster, start):
    cluster.kubelet.reply = listed("ml/a-0", "GPU-00000000-0000-0000-0000-000000000000")
    rig = start(Config(node_name="gpu001", kubernetes=cluster.settings))
    assert [(job["job_id"], job["account"]) for job in rig.store.status()["jobs"]] == [
        ("ml/a", "ml")
    ]
    cluster.kubelet.status, cluster.server.status = "14", 403
    cluster.server.events.put(None)
    rig.until(lambda: all(rig.store.snapshot.frame.allocation.services.values()), 600)
    assert [job.id for job in rig.store.snapshot.frame.allocation.jobs] == ["ml/a"]
    assert rig.samples("gpumond_gpu_power_watts")


def test_a_new_daemon_keeps_the_saved_pods_while_both_fail(cluster):
    cluster.kubelet.status, cluster.server.status = "14", 403
    pods = (PodHold(Hold("GPU-0"), "ml/a", "ml", "a-0", "main", mocks.uid_of("ml/a-0"), "run"),)
    with closing(Pipeline(Config(node_name="gpu001", kubernetes=cluster.settings))) as pipeline:
        pipeline.restore(State(pods=pods, paused_until=pipeline.clock() + 600))
        allocation = pipeline.tick().frame.allocation
    assert (allocation.scheduler, allocation.pods) == ("kubernetes", pods)


@pytest.mark.slow
def test_a_node_without_kubernetes_imports_none_of_it(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    code = """
import sys
from gpumond.daemon import config, service
from gpumond.jobs.scheduler import AutoTracker
AutoTracker(lambda: config.Config().jobs).update([], 0)
print([name for name in sys.modules if name == "h2" or "jobs.kubernetes" in name])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
