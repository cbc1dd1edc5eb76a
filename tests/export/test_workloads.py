"""What a node shows of Kubernetes workloads, and to whom."""

import base64
import json
import re

import pytest

from gpumond.daemon import state_file
from gpumond.daemon.config import Config
from gpumond.export.names import ALL_NAMES, NO_NAMES, View
from gpumond.export.text.node import overview
from gpumond.jobs.settings import KubernetesSettings
from gpumond.model.port import PortFault, PortStatus
from gpumond.model.stop import Stop
from gpumond.sources.demo.node import DemoNode
from tests.support.daemon import samples
from tests.support.pipeline import Rig, Store
from tests.support.workloads import as_workloads

JOB = "pid-language/train"
NAMES = re.compile("language|vision|biology|train\\b|train[0-9]")


@pytest.fixture(scope="module")
def rig():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DemoNode, "__init__", as_workloads)
        return Rig(Config(demo="shared", node_name="n1", compat=frozenset({"dcgm", "jobstats"})))


def series(store, name, *labels, view=ALL_NAMES):
    found = samples(store.metrics(False, view).decode(), name)
    return [tuple(one.labels.get(label, "") for label in labels) for one in found]


def test_each_holder_has_a_series_and_dcgm_has_one_for_a_free_gpu_too(rig):
    held = [
        *((str(n), "", "pid-language", f"train-n1-{n}", "main") for n in range(4)),
        ("4", "", "pid-biology", "train-n1-4", "main"),
        ("4", "", "pid-vision", "train-n1-4", "main"),
        ("7", "1", "pid-vision", "train-n1-7", "main"),
        ("7", "2", "pid-biology", "train-n1-7", "main"),
    ]
    pod = "namespace", "pod", "container"
    assert sorted(series(rig.store, "gpumond_gpu_pod_info", "gpu", "gpu_instance", *pod)) == held
    dcgm = series(rig.store, "DCGM_FI_DEV_POWER_USAGE", "gpu", "GPU_I_ID", *pod)
    assert sorted(dcgm) == sorted([*held, ("5", "", "", "", ""), ("6", "", "", "", "")])
    assert "hpc_job" not in rig.text()


def test_a_finding_names_the_suspects_pod_even_after_a_restart(rig, tmp_path):
    status = rig.store.status()
    [finding] = status["findings"]
    assert (finding["suspects"], finding["pods"]) == ([2], ["pid-language/train-n1-2"])
    assert "suspect GPU 2, pod pid-language/train-n1-2, for" in overview(status)
    state_file.write(tmp_path, rig.pipeline.state(), rig.pipeline.clock)
    [saved] = state_file.read(tmp_path, rig.pipeline.clock).findings
    assert saved.finding.pods == ("pid-language/train-n1-2",)
    stored = next(tmp_path.glob("*.json")).read_text()
    assert not NAMES.search(str(re.findall('"(?:evidence|advice)": ?"(.*?)"', stored)))


@pytest.mark.parametrize("whose", ["nobody", "the pod's uid"])
def test_no_name_is_left_and_the_series_stay_distinct(rig, whose):
    snapshot = rig.store.snapshot
    port = PortStatus("mlx5_0", False, None, 1, 0, "port_down", {JOB: PortFault("mlx5_0", "x")})
    frame = snapshot.frame._replace(stops={(JOB, ""): Stop(1, 2, 1)})
    store = Store(snapshot._replace(frame=frame, ports=(port,)), rig.store.config, lambda: 0)
    view = NO_NAMES if whose == "nobody" else View(uid=frame.allocation.jobs[0].uid, user="demo1")
    text = store.metrics(False, view).decode()
    assert not NAMES.search(text + json.dumps(store.status(view)))
    lines = [line.rpartition(" ")[0] for line in text.splitlines() if not line.startswith("#")]
    assert len(lines) == len(set(lines))
    ids = set(re.findall('job_id="(.*?)"', text))
    assert len(ids) == 5 and ids == {job["job_id"] for job in store.status(view)["jobs"]}
    assert series(store, "gpumond_job_port_downs", "job_id", view=view) == series(
        store, "gpumond_job_stop_timestamp_seconds", "job_id", view=view
    )


def test_nodes_of_one_service_account_agree_on_a_hidden_id(rig, tmp_path):
    def hidden(uid, pod):
        claims = {"kubernetes.io": {"serviceaccount": {"uid": uid}, "pod": {"name": pod}}}
        middle = base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=")
        (tmp_path / "token").write_text(f"head.{middle}.signature" if uid else "no claims")
        settings = KubernetesSettings(socket=tmp_path / "absent", service_account=tmp_path)
        store = Store(rig.store.snapshot, Config(kubernetes=settings), lambda: 0)
        return store.status(NO_NAMES)["findings"][0]["job_id"]

    assert hidden("a", "one") == hidden("a", "two") != hidden("b", "one")
    assert hidden("", "one") != hidden("", "one")


@pytest.mark.parametrize(("part", "word"), [("kubelet", "kubelet"), ("api_server", "API server")])
def test_a_part_that_fails_is_exported_and_leaves_the_node_unjudged(rig, monkeypatch, part, word):
    node = rig.pipeline._tracker
    services = {"kubelet": "", "api_server": "", part: "no answer"}
    monkeypatch.setattr(node, "_allocation", node._allocation._replace(services=services))
    rig.advance(20)
    up = {one.labels["part"]: one.value for one in rig.samples("gpumond_scheduler_up")}
    assert up == {"kubelet": 1, "api_server": 1, part: 0}
    [line] = (text for text in rig.store.status()["unchecked"] if "no answer" in text)
    assert line.startswith(f"The {word} does not say")
